"""The end of a row: its statistics, and the factor that turns its weighted sum into the output."""

import math

import tilewright.language as T
from tilewright._kernels.common.parameters import is_given
from tilewright._kernels.common.softmax import LOG2_E
from tilewright._kernels.mla_decode.arguments import Results

LN_2 = math.log(2)


@T.macro
def _descale(scale: T.GlobalTensor | None) -> T.Float:
    return 1.0 if scale is None else scale[0] if is_given(scale) else 1.0


def scale_log2(results: Results) -> T.Expr:
    """What turns a product of stored values into a logit, in base 2."""
    if results.kv_scale is None:
        return results.scale_log2
    return results.scale_log2 * _descale(results.q_scale) * _descale(results.kv_scale)


@T.macro
def finalize_row(
    results: Results,
    query: tuple[T.Int, T.Int, T.Int],
    row_max: T.Expr,
    offset: T.Expr,
    row_sum: T.Expr,
    writes: T.Bool,
) -> T.Float:
    """`query` is the row's batch, token and head."""
    scale = scale_log2(results)
    sink = results.sink[query[2]] if is_given(results.sink) else -math.inf
    if writes:
        results.max_logits[query] = row_max * scale * LN_2
        results.lse[query] = results.empty_lse if row_sum == 0 else T.fma(offset, scale, T.fast_log2(row_sum)) * LN_2
    total = row_sum + T.exp2(sink * LOG2_E - offset * scale)
    return 0.0 if row_sum == 0 else T.fast_rcp(total) * _descale(results.kv_scale)
