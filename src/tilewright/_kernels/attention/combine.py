"""Combines `Partials`, and ends their rows as the epilogue ends whole ones."""

from collections.abc import Callable

import tilewright.language as T
from tilewright._kernels.attention.epilogue import Results
from tilewright._kernels.attention.partials import OUT_SCALE, ROW_MAX, ROW_SUM, SCALE_LOG2, Partials
from tilewright._kernels.attention.seqlen import Rows
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.combine import THREADS, Share, Statistics, as_rows, block_share, combine
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.common.parameters import is_given
from tilewright._kernels.common.softmax import LOG2_E, normalizer


def combine_kernel(out_dtype: str, columns: int) -> T.Program:
    @T.prim_func
    def attention_combine(
        results: Results.parameters(out_dtype, sink=True),
        partials: Partials.parameters(columns),
        group: T.int32,
        group_multiplier: T.uint32,
        group_shift: T.int32,
        blocks: T.int32,
    ) -> None:
        records = partials.records
        with T.Kernel(records.shape[0], blocks, threads=THREADS) as (index, _):
            work = Work(*[T.assume_within(records[index, field], 0) for field in T.static_range(records.shape[1])])
            rows = Rows(work, Divisor(group, group_multiplier, group_shift), 0)
            own = work.partial if work.splits > 1 else -1  # which reads as zeros
            with T.ws(0, auto_sync=False):
                share = block_share(work.splits, work.partial - work.first_partial)
                combine_tile(results, partials, rows, share, lambda field: partials.partial_stats[own, 0, field])

    return attention_combine


@T.macro
def combine_tile(
    results: Results, partials: Partials, rows: Rows, share: Share, scales: Callable[[int], T.Expr]
) -> None:
    """Run by a warpgroup. It does nothing for a tile that is not split. `scales` reads SCALE_LOG2 or OUT_SCALE."""
    (sums, stats, _), work = partials, rows.work
    count = T.min(rows.count(), sums.shape[1]) if work.splits > 1 else 0
    scale_log2 = scales(SCALE_LOG2)

    def statistics_of(row: T.Expr, _: T.Expr) -> Statistics:
        return Statistics(as_rows(stats)[row, ROW_MAX], as_rows(stats)[row, ROW_SUM])

    totals = combine(sums, count, work.splits, share, scale_log2, lambda n: work.first_partial + n, statistics_of)
    for row, writes, total in totals:
        head, token = rows.head(row), work.q_start + rows.token(row)
        # Read here, or the loads above would wait for these.
        scale, out_scale = scales(SCALE_LOG2) * (1 / LOG2_E), scales(OUT_SCALE)
        factor, lse = normalizer(total.offset, total.row_sum, scale, 0, results.sink_of(head))
        factor, lse = results.unless_empty(factor * out_scale, lse, rows.token(row) < work.q_length)
        if is_given(results.lse) and writes and total.columns[0] == 0:
            results.lse[work.q_batch, head, token] = lse
        total.store(results.out, (work.q_batch, token, head), factor, writes)
