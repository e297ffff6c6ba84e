"""Combines the partial results of split tiles."""

import tilewright.language as T
from tilewright._kernels.common.combine import THREADS, Partial, combine, load_sums
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla.sm90_sparse import HALF
from tilewright._kernels.mla_decode.arguments import Grid, Results
from tilewright._kernels.mla_decode.epilogue import finalize_row, scale_log2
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


def combine_kernel(dtype: str, descales: bool) -> T.Program:
    @T.prim_func
    def flash_fwd_mla_combine(
        grid: Grid.parameters(),
        results: Results.parameters(dtype, descales),
        partials: Partials.parameters(),
        blocks: T.int32,
    ) -> None:
        with T.Kernel(2 * grid.shares * grid.team, blocks, threads=THREADS) as (partial, _):
            T.annotate_min_blocks_per_sm(4)
            sums, stats, records = partials
            record = [records[partial, field] for field in T.static_range(records.shape[1])]
            splits, rank, tile = record[SPLITS], record[RANK], Tile(*record[TILE:])

            def place_of(split: T.Expr) -> T.Expr:
                return partial_of(partial // 2 + (split - rank) * grid.team, split)

            def load(place: T.Int, row: T.Expr, column: T.Expr) -> Partial:
                fields = OFFSET, ROW_SUM, PEAK + column // HALF, ROW_MAX
                return Partial(load_sums(sums, place, row, column), *[stats[place, row, field] for field in fields])

            shape = tile.rows, HEAD_DIM_V
            for row, column, writes, total in combine(splits, rank, shape, scale_log2(results), place_of, load):
                query = tile.batch, *tile.query(row, grid.by_group)
                statistics = total.row_max, total.offset, total.row_sum
                factor = finalize_row(results, query, *statistics, writes & (column == 0))
                for thread, n in T.Parallel(*total.acc.shape):
                    value = total.acc[thread, n] * factor
                    results.out[query[0], query[1] if writes else -1, query[2], column + n] = value

    return flash_fwd_mla_combine
