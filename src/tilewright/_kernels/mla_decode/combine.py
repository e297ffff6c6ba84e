"""Combines the partial results of split tiles, always in the same order.

The blocks of all a tile's partials share its output, so each reads about as much as one partial holds, however many
splits there are. A thread owns 8 columns of a row. Where splits are many, several lanes divide them.
"""

import math
from functools import reduce

import tilewright.language as T
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla.sm90_sparse import HALF
from tilewright._kernels.mla.softmax import LOWEST
from tilewright._kernels.mla_decode.arguments import Grid, Results
from tilewright._kernels.mla_decode.epilogue import finalize_row, scale_log2
from tilewright._kernels.mla_decode.lanes import thread_rows
from tilewright._kernels.mla_decode.work import (
    OFFSET,
    PEAK,
    RANK,
    ROW_MAX,
    ROW_SUM,
    SPLITS,
    TILE,
    Partials,
    Tile,
    partial_of,
)

_THREADS, _COLUMNS = 256, 8
_VECTORS = HEAD_DIM_V // _COLUMNS  # in a row
_AT_ONCE = 4  # partials that a thread loads together
_MOST_WAYS_LOG2 = 4  # two lanes still read a whole sector


def combine_kernel(dtype: str, descales: bool) -> T.Program:
    @T.prim_func
    def flash_fwd_mla_combine(
        grid: Grid.parameters(),
        results: Results.parameters(dtype, descales),
        partials: Partials.parameters(),
        blocks: T.int32,
    ) -> None:
        with T.Kernel(2 * grid.shares * grid.team, blocks, threads=_THREADS) as (partial, block):
            T.annotate_min_blocks_per_sm(4)
            records = partials.records
            record = [records[partial, field] for field in T.static_range(records.shape[1])]
            splits, rank, tile = record[SPLITS], record[RANK], Tile(*record[TILE:])
            ways_log2 = sum(T.int32(splits > _AT_ONCE << n) for n in T.static_range(_MOST_WAYS_LOG2))
            end = tile.rows * _VECTORS << ways_log2  # 0 for a partial that is not in use
            for first in T.serial((rank * blocks + block) * _THREADS, end, T.max(splits, 1) * blocks * _THREADS):
                index = first + T.get_thread_binding()
                vector, way = T.assume_within(index >> ways_log2, 0), index & (1 << ways_log2) - 1
                row, column, total = vector // _VECTORS, vector % _VECTORS * _COLUMNS, Sum(scale_log2(results))
                for done in T.serial(0, splits, _AT_ONCE << ways_log2, unroll=False):
                    ranks = [done + way + (n << ways_log2) for n in T.static_range(_AT_ONCE)]
                    places = [partial_of(partial // 2 + (own - rank) * grid.team, own) for own in ranks]
                    live = [(own < splits) & (index < end) for own in ranks]
                    total.add(
                        partials, [at if test else -1 for at, test in zip(places, live, strict=True)], row, column
                    )
                for level in T.serial(ways_log2, unroll=False):
                    total.add_lane(1 << level)
                query = tile.batch, *tile.query(row, grid.by_group)
                total.store(results, query, column, (way == 0) & (index < end))

    return flash_fwd_mla_combine


class Sum:
    """Some columns of a row, summed over some partials under one `offset`."""

    @T.macro
    def __init__(self, scale_log2: T.Expr) -> None:
        self.scale_log2, self.acc = scale_log2, thread_rows(_COLUMNS, T.float32, _THREADS)
        self.row_max, self.offset = T.alloc_var(T.float32, -math.inf), T.alloc_var(T.float32, LOWEST)
        self.row_sum = T.alloc_var(T.float32)
        T.clear(self.acc)

    @T.macro
    def rescale(self, offset: T.Expr) -> None:
        alpha = T.exp2((self.offset - offset) * self.scale_log2)
        self.offset, self.row_sum = offset, self.row_sum * alpha
        for thread, n in T.Parallel(*self.acc.shape):
            self.acc[thread, n] *= alpha

    @T.macro
    def add(self, partials: Partials, sources: list[T.Int], row: T.Expr, column: T.Expr) -> None:
        """A source of -1 adds nothing."""
        stats, sums = partials.partial_stats, [thread_rows(_COLUMNS, T.float16, _THREADS) for _ in sources]
        for source, loaded in zip(sources, sums, strict=True):
            for thread, n in T.Parallel(*loaded.shape):
                loaded[thread, n] = partials.partial_sums[source, row, column + n]
        offsets = [stats[source, row, OFFSET] if source >= 0 else LOWEST for source in sources]
        self.rescale(reduce(T.max, offsets, self.offset))
        for source, loaded, offset in zip(sources, sums, offsets, strict=True):
            alpha = T.exp2((offset - self.offset) * self.scale_log2)
            self.row_max = T.max(self.row_max, stats[source, row, ROW_MAX] if source >= 0 else -math.inf)
            self.row_sum += alpha * stats[source, row, ROW_SUM]
            weight = alpha * stats[source, row, PEAK + column // HALF]
            for thread, n in T.Parallel(*self.acc.shape):
                self.acc[thread, n] += weight * loaded[thread, n]

    @T.macro
    def add_lane(self, distance: T.Expr) -> None:
        self.rescale(T.max(self.offset, T.shfl_xor(self.offset, distance)))
        self.row_max = T.max(self.row_max, T.shfl_xor(self.row_max, distance))
        self.row_sum += T.shfl_xor(self.row_sum, distance)
        for thread, n in T.Parallel(*self.acc.shape):
            self.acc[thread, n] += T.shfl_xor(self.acc[thread, n], distance)

    @T.macro
    def store(self, results: Results, query: tuple[T.Int, T.Int, T.Int], column: T.Expr, writes: T.Expr) -> None:
        factor = finalize_row(results, query, self.row_max, self.offset, self.row_sum, writes & (column == 0))
        for thread, n in T.Parallel(*self.acc.shape):
            results.out[query[0], query[1] if writes else -1, query[2], column + n] = self.acc[thread, n] * factor
