"""From accumulators to the output, through an elementwise function that is fused on the way."""

from collections.abc import Callable

import tilewright.language as T
from tilewright._kernels.common.epilogue import Epilogue
from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.scheduler import Scheduler, WorkTile

# From a float32 sum and its tile, row and column in the output, to the value to store. It is also traced for places
# past the output's edges, where loads give zero.
Fused = Callable[[T.Expr, WorkTile, T.Int, T.Int], T.Expr]


def adding(config: Config, addend: T.GlobalTensor) -> Fused:
    def add(value: T.Expr, tile: WorkTile, row: T.Int, column: T.Int) -> T.Expr:
        if config.add == "out" and config.grouping.axis == "m":  # another tile may be storing the next group's rows
            row = T.if_then_else(row < tile.row_end, row, addend.shape[1])
        return value + addend[_out_matrix(config, tile), row, column]

    return add


def chained(first: Fused | None, second: Fused | None) -> Fused | None:
    if first is None or second is None:
        return first or second
    return lambda value, *place: second(first(value, *place), *place)


def _out_matrix(config: Config, tile: WorkTile) -> T.Int:
    return tile.group if config.grouping.out_per_group else 0


@T.macro
def _column(config: Config, tile: WorkTile, within: T.Int) -> T.Int:
    """Where a column of the tile lies in the output."""
    return tile.column + within + (tile.gap if config.body_n < config.tiling.block_n and within >= config.body_n else 0)


class TmaEpilogue:
    """Each consumer's whole sums leave through shared memory and TMA."""

    def __init__(self, config: Config, out: T.GlobalTensor, fused: Fused | None) -> None:
        self.config, self.out, self.fused = config, out, fused
        self.staging = Epilogue(config.tiling.consumers, config.staged_panels, config.out_dtype)

    @T.macro
    def store(self, consumer: T.Int, tile: WorkTile, first_row: T.Int, acc: T.RegisterTile) -> None:
        grouping, (rows, columns), row = self.config.grouping, acc.shape, tile.row + first_row
        matrix = _out_matrix(self.config, tile)
        out = T.bounded(self.out, 1, tile.row_end) if grouping.axis == "m" else self.out
        chunk = self.config.body_n if self.fused is None else 64  # what a function loads for a whole tile would not fit
        for top in T.static_range(0, rows, 64):
            for left in T.static_range(0, columns, chunk):
                width, y, x = min(chunk, columns - left), row + top, _column(self.config, tile, left)
                if self.fused is not None:
                    for i, j in T.Parallel(64, width):
                        acc[top + i, left + j] = self.fused(acc[top + i, left + j], tile, y + i, x + j)
                if self.config.add == "out":  # TMA overwrites what those loads have read
                    T.fence_proxy_async(global_memory=True)
                values, target = acc[top : top + 64, left : left + width], out[matrix, y : y + 64, x : x + width]
                self.staging.store(consumer, values, target, add=self.config.add == "in place")

    def consumer_tail(self) -> None:
        self.staging.finish()

    def block_tail(self, scheduler: Scheduler) -> None:
        """The consumers have stored everything."""


class SplitKEpilogue:
    """The blocks of a cluster hold one split of k each. Each owns some columns, and adds their splits in order."""

    @T.macro
    def __init__(self, config: Config, out: T.GlobalTensor, fused: Fused | None) -> None:
        self.config, self.out = config, out
        self.fused = chained(fused, adding(config, out) if config.add == "in place" else None)
        self.owners = config.tiling.block_n // config.partials_shape[2]
        self.partials = T.alloc_shared(config.partials_shape, "float32")

    @T.macro
    def store(self, consumer: T.Int, tile: WorkTile, first_row: T.Int, acc: T.RegisterTile) -> None:
        rows, width = min(acc.shape[0], self.partials.shape[1]), self.partials.shape[2]
        for owner in T.static_range(self.owners):
            remote = T.remote(self.partials, owner)[T.block_rank_in_cluster(), first_row : first_row + rows, :]
            T.copy(acc[:rows, owner * width : (owner + 1) * width], remote)

    def consumer_tail(self) -> None:
        """Nothing is in flight."""

    @T.macro
    def block_tail(self, scheduler: Scheduler) -> None:
        T.cluster_sync()
        for tile in scheduler.tiles():  # a cluster has only one
            self._reduce(tile)

    @T.macro
    def _reduce(self, tile: WorkTile) -> None:
        splits, rows, width = self.partials.shape
        rank = T.block_rank_in_cluster()
        if rank < self.owners:
            for i, j in T.Parallel(rows, width):
                total = self.partials[0, i, j]
                for split in T.static_range(1, splits):
                    total += self.partials[split, i, j]
                row, column = tile.row + i, _column(self.config, tile, rank * width + j)
                self.out[0, row, column] = total if self.fused is None else self.fused(total, tile, row, column)


def make_epilogue(config: Config, out: T.GlobalTensor, fused: Fused | None) -> TmaEpilogue | SplitKEpilogue:
    return (SplitKEpilogue if config.tiling.cluster_split_k else TmaEpilogue)(config, out, fused)
