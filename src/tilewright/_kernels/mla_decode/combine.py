"""Combines the partial results of split tiles."""

import tilewright.language as T
from tilewright._kernels.common.combine import THREADS, Statistics, as_rows, block_share, combine
from tilewright._kernels.mla.halves import HALF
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
            sums, stats, records = partials
            record = [records[partial, field] for field in T.static_range(records.shape[1])]
            splits, rank, tile = record[SPLITS], record[RANK], Tile(*record[TILE:])

            def place_of(split: T.Expr) -> T.Expr:
                return partial_of(partial // 2 + (split - rank) * grid.team, split)

            def statistics_of(row: T.Expr, column: T.Expr) -> Statistics:
                fields = OFFSET, ROW_SUM, PEAK + column // HALF, ROW_MAX
                return Statistics(*[as_rows(stats)[row, field] for field in fields])

            with T.ws(0, auto_sync=False):
                share = block_share(splits, rank)
                totals = combine(sums, tile.rows, splits, share, scale_log2(results), place_of, statistics_of)
                for row, writes, total in totals:
                    query, statistics = (tile.batch, *tile.query(row, grid.by_group)), (total.offset, total.row_sum)
                    factor = finalize_row(results, query, total.row_max, *statistics, writes & (total.columns[0] == 0))
                    total.store(results.out, query, factor, writes)

    return flash_fwd_mla_combine
