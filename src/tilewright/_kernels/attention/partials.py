"""Split-KV for tiles that the GPU has planned: partial results wait in global scratch for a second kernel.

One block would take longer to combine a tile's many splits than all took to make them.
"""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.integers import Size
from tilewright._kernels.common.softmax import OnlineSoftmax

ROW_MAX, ROW_SUM, SCALE_LOG2, OUT_SCALE = range(4)  # a partial row's statistics


def tile_scales(softmax: OnlineSoftmax, out_scale: T.Float) -> dict[int, T.Expr]:
    """The statistics that all of a tile's rows and splits share."""
    return {SCALE_LOG2: T.float32(softmax.scale_log2), OUT_SCALE: T.float32(out_scale * 2.0**-softmax.bias)}


class Partials(NamedTuple):
    """Empty if no tile is split.

    Each record has one owner, who writes it in every call: with zeros, or with a split's `Work`, which says where its
    sums lie.
    """

    partial_sums: T.GlobalTensor
    partial_stats: T.GlobalTensor
    records: T.GlobalTensor

    @staticmethod
    def shapes(count: Size, rows: Size, columns: int) -> tuple[tuple[Size | int, ...], ...]:
        return (count, rows, columns), (count, rows, OUT_SCALE + 1), (count, len(Work._fields))

    @staticmethod
    def parameters(columns: int) -> "Partials":
        shapes = Partials.shapes(T.dynamic("partial_count"), T.dynamic("partial_rows"), columns)
        return Partials._make(map(T.Tensor, shapes, (T.float32, T.float32, T.int32)))

    @T.macro
    def record(self, index: T.Int, words: T.Tile | None) -> None:
        """Run by a warp, with the words of a `Work` or with none."""
        field = T.thread_in_role() % 32
        if field < len(Work._fields):
            self.records[index, field] = 0 if words is None else words[field]

    @T.macro
    def store(
        self, config: Config, rows: Rows, softmax: OnlineSoftmax, acc_o: T.RegisterTile, out_scale: T.Float
    ) -> None:
        """A warpgroup's rows."""
        place, top, left = rows.work.partial, rows.offset, config.first_column(config.head_dim_v)
        sums, stats = [T.bounded(x, 1, top + rows.count()) for x in (self.partial_sums, self.partial_stats)]
        for i, j in T.Parallel(*acc_o.shape):
            sums[place, top + i, left + j] = acc_o[i, j]
        if left == 0:
            scales = tile_scales(softmax, out_scale)
            for i in T.Parallel(WARPGROUP_M):
                values = {ROW_MAX: softmax.row_max[i], ROW_SUM: softmax.row_sum[i] * 2.0**-softmax.bias}
                for field, value in (values | scales).items():
                    stats[place, top + i, field] = value
