"""The kernel that combines `Partials`, and ends their rows as the epilogue ends whole ones."""

import tilewright.language as T
from tilewright._kernels.attention.epilogue import Results
from tilewright._kernels.attention.partials import OUT_SCALE, ROW_MAX, ROW_SUM, SOFTMAX_SCALE, Partials
from tilewright._kernels.attention.seqlen import Rows
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.combine import THREADS, Partial, combine, load_sums
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.common.parameters import is_given
from tilewright._kernels.common.softmax import LOG2_E, normalizer


def combine_kernel(out_dtype: str) -> T.Program:
    @T.prim_func
    def attention_combine(
        results: Results.parameters(out_dtype, sink=True),
        partials: Partials.parameters(),
        group: T.int32,
        group_multiplier: T.uint32,
        group_shift: T.int32,
        blocks: T.int32,
    ) -> None:
        sums, stats, records = partials
        with T.Kernel(records.shape[0], blocks, threads=THREADS) as (index, _):
            T.annotate_min_blocks_per_sm(4)
            work = Work(*[T.assume_within(records[index, field], 0) for field in T.static_range(records.shape[1])])
            rows = Rows(work, Divisor(group, group_multiplier, group_shift), 0)
            if work.splits > 1:
                scale, out_scale = stats[work.partial, 0, SOFTMAX_SCALE], stats[work.partial, 0, OUT_SCALE]

                def load(place: T.Int, row: T.Expr, column: T.Expr) -> Partial:
                    loaded = load_sums(sums, place, row, column)
                    return Partial(loaded, stats[place, row, ROW_MAX], stats[place, row, ROW_SUM])

                shape, first = (T.min(rows.count(), sums.shape[1]), sums.shape[2]), work.first_partial
                totals = combine(work.splits, work.partial - first, shape, scale * LOG2_E, lambda n: first + n, load)
                for row, column, writes, total in totals:
                    head, token = rows.head(row), work.q_start + rows.token(row) if writes else -1
                    factor, lse = normalizer(total.offset, total.row_sum, scale, 0, results.sink_of(head))
                    factor, lse = results.unless_empty(factor * out_scale, lse, rows.token(row) < work.q_length)
                    if is_given(results.lse) and column == 0:
                        results.lse[work.q_batch, head, token] = lse
                    for thread, n in T.Parallel(*total.acc.shape):
                        results.out[work.q_batch, token, head, column + n] = total.acc[thread, n] * factor

    return attention_combine
