"""The end of a tile: joining split keys, normalising, and storing."""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import FEW_ROWS, ROWS, Config, first_column
from tilewright._kernels.attention.pieces import Pieces
from tilewright._kernels.attention.work import Rows
from tilewright._kernels.common.epilogue import PANEL_BYTES, Epilogue
from tilewright._kernels.common.softmax import OnlineSoftmax

_WARPS = 4


class Results(NamedTuple):
    out: Any  # [batch, tokens, heads, value size]
    lse: Any  # [batch, heads, tokens], or empty
    empty_lse: Any
    sink: Any  # [heads], or empty


class Output:
    @T.macro
    def __init__(self, config: Config, results: Results, pieces: Pieces | None) -> None:
        self.config, self.results, self.pieces = config, results, pieces
        self.epilogue = None
        if not config.packs_heads and config.out_panels:
            self.epilogue = Epilogue(config.consumers, config.out_panels, config.out_dtype, by_warp=True)

    @T.macro
    def write(self, consumer: Any, rows: Rows, softmax: OnlineSoftmax, values: Any, factor: Any) -> None:
        """`values` are the sums that the settled `softmax` has weighted. `factor` scales the output."""
        T.anew()
        if self.pieces is None or self._complete(self.pieces, consumer, rows, softmax, values, factor):
            self.store(consumer, rows, softmax, values, factor)

    def finish(self) -> None:
        if self.epilogue is not None:
            self.epilogue.finish()

    @T.macro
    def _complete(
        self, pieces: Pieces, consumer: Any, rows: Rows, softmax: OnlineSoftmax, values: Any, factor: Any
    ) -> Any:
        """Deals with a tile that is only a part. Returns whether `values` are then whole, and still to be stored."""
        work, is_whole = rows.work, T.alloc_var(T.bool, True)
        pauses = self.config.is_narrow and T.uniform(work.pauses) != 0
        if self.config.is_narrow and T.uniform(work.resumes) != 0:
            pieces.absorb(consumer, pieces.own(), softmax, values)
            T.sync_threads()
        if pauses or T.uniform(work.pieces) > 1:
            is_whole = False
            pieces.set_aside(consumer, rows, pieces.own() if pauses else work.piece, softmax, values)
            if pauses:
                T.sync_threads()
            elif pieces.is_last(consumer, work):
                # In the order of the keys, whoever came last, so that the result's bits never vary.
                if self.config.packs_heads and T.uniform(rows.count()) <= FEW_ROWS:
                    self.join_by_rows(pieces, rows, softmax.scale, factor)
                    T.clear(values)  # so that their registers are free until here
                else:
                    softmax.clear()
                    T.clear(values)
                    for piece in T.serial(T.uniform(work.pieces), unroll=False):
                        T.anew()
                        pieces.absorb(consumer, work.first_piece + piece, softmax, values)
                    is_whole = True
        return is_whole

    @T.macro
    def join_by_rows(
        self, pieces: Pieces, rows: Rows, scale: Any, factor: Any, joiner: Any = 0, joiners: int = 1
    ) -> None:
        """Run by each of some warpgroups, which take the rows in turns."""
        shape = _WARPS, T.ceildiv(self.config.value_size, 128) * 128
        values = T.alloc_fragment(shape, T.float32, layout=T.row_layout(shape, row_threads=32, run=4))
        for row in T.serial(joiner * _WARPS, T.uniform(rows.count()), joiners * _WARPS, unroll=False):
            T.anew()
            row = T.assume_within(row, 0, (self.config.decoded_rows or FEW_ROWS) - _WARPS)
            softmax = OnlineSoftmax(scale, _WARPS, self.config.is_narrow)
            T.clear(values)
            pieces.absorb_many(row, rows.work.first_piece, T.uniform(rows.work.pieces), softmax, values)
            self.store(0, rows.moved(row), softmax, values, factor)

    @T.macro
    def store(self, consumer: Any, rows: Rows, softmax: OnlineSoftmax, values: Any, factor: Any) -> None:
        config, results, work = self.config, self.results, rows.work
        count, size = values.shape[0], config.value_size
        batch, start, end = work.q_batch, work.q_start, work.q_start + work.q_span
        factors, totals = T.alloc_fragment(count, T.float32), T.alloc_fragment(count, T.float32)
        tokens, heads = T.alloc_fragment(count, T.int32), T.alloc_fragment(count, T.int32)
        for i in T.Parallel(count):
            token, head = rows.token(i), rows.head(i)
            sink = None
            if results.sink is not None:
                sink = results.sink[head] if results.sink.shape[0] > 0 else -T.infinity(T.float32)
            normaliser, lse = softmax.normaliser(i, sink)
            counts = not config.general or token < work.q_length
            factors[i] = normaliser * factor if counts else 0.0
            totals[i] = lse if counts and lse != -T.infinity(T.float32) else results.empty_lse
            tokens[i], heads[i] = start + token, head
        if results.lse.shape[0] > 0 and first_column(config, size) == 0:
            lse_view = T.bounded(results.lse, 2, end)
            for i in T.Parallel(count):
                lse_view[batch, heads[i], tokens[i]] = totals[i]
        for i, j in T.Parallel(count, size):
            values[i, j] *= factors[i]

        out = T.bounded(results.out, 1, end) if config.general or config.packs_heads else results.out
        column = first_column(config, size)
        if self.epilogue is None:
            for i, j in T.Parallel(count, size):
                out[batch, tokens[i], heads[i], column + j] = values[i, j]
        else:
            first, panel = start + rows.token(0), PANEL_BYTES // T.dtype(config.out_dtype).bytes
            width = size if config.halves else T.ceildiv(size, panel) * panel
            self.epilogue.store(consumer, values, out[batch, first : first + ROWS, work.head, column : column + width])
