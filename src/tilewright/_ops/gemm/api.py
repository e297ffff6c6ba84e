"""The public matrix products."""

import torch
from torch import Tensor

from tilewright._kernels.gemm.grouping import (
    BATCH_SUMS,
    K_GROUPED,
    K_GROUPED_BY_SIZE,
    M_GROUPED,
    M_GROUPED_ALIGNED,
    M_GROUPED_LABELLED,
    MASKED,
    Grouping,
)
from tilewright._ops.dispatch import needs_operator
from tilewright._ops.gemm.batches import batched_matmul
from tilewright._ops.gemm.call import Call
from tilewright._ops.gemm.heuristics import batch_parts
from tilewright._ops.gemm.torch_ops import gemm_op


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    add: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`a[..., m, k] @ b[..., k, n] + add`, summed in float32 and rounded once. Leading axes broadcast.

    `a` and `b` are bfloat16 or float16, with any strides. The result has their type or float32: that of `out`,
    else `out_dtype`, else theirs. `add` broadcasts to the result and may be `out` itself.
    A row's bits depend on that row, on `b` and on its row of `add` alone: not on m, its position or the run.

    Operands of float8_e4m3fn need float32 scales, with any strides, for each run of 128 along k: `a_scale[m, k / 128]`,
    and `b_scale[k / 128, n / 128]` or `b_scale[k / 128, n]`, all rounded up. An axis of 1 broadcasts, which gives
    scales for each row, column or tensor. The result is bfloat16, unless float16 or float32 is asked for.
    """
    accumulate = add is not None and out is not None and (add is out or _is_same_view(add, out))
    call = Call(a, b, "dense", None, None if accumulate else add, out, accumulate, out_dtype, None, 1, a_scale, b_scale)
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.ndim > 2 or b.ndim > 2):
        return batched_matmul(call)
    return gemm_op.call(call)[0]


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    ends: Tensor,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    add: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """One product for each group, whose ends the int32 tensor `ends[G]` gives. Groups have any size, zero included.

    With `b[G, k, n]`, the ends cut the rows of `a[m, k]`, and the result is `[m, n]`; rows past the last end count
    as zero. With `b[k, n]` they cut k, and the result is `[G, m, n]`. The host never reads `ends`: each is clamped
    between the one before it and the axis's length. The rest is as in `matmul`, but FP8 groups cannot cut k.
    """
    cuts_k = isinstance(b, Tensor) and b.dim() == 2
    return _grouped(K_GROUPED if cuts_k else M_GROUPED, a, b, ends, add, out, out_dtype, a_scale, b_scale)


def masked_matmul(
    a: Tensor,
    b: Tensor,
    counts: Tensor,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    expected_rows: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The first `counts[g]` rows of `a[G, m, k] @ b[G, k, n]`, for int32 counts that are clamped to 0..m.

    Later rows of `a` have no effect, and later rows of the result are not written. `expected_rows`, a typical count,
    changes only the speed. Scales are as in `matmul`, with the leading axis of their operands.
    """
    call = Call(a, b, MASKED.name, counts, out=out, expected_rows=expected_rows, a_scale=a_scale, b_scale=b_scale)
    return gemm_op.call(call)[0]


def aligned_grouped_matmul(
    a: Tensor,
    b: Tensor,
    layout: Tensor,
    out: Tensor,
    *,
    alignment: int,
    labels: bool,
    expected_rows: int | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> Tensor:
    """Groups of rows that start at multiples of `alignment`. `layout` holds each row's group, or each group's end."""
    form = (M_GROUPED_LABELLED if labels else M_GROUPED_ALIGNED).name
    return gemm_op.call(Call(a, b, form, layout, None, out, False, None, expected_rows, alignment, a_scale, b_scale))[0]


def sized_grouped_matmul(a: Tensor, b: Tensor, sizes: Tensor, *, add: Tensor | None, out: Tensor) -> Tensor:
    """`grouped_matmul` along k, from the groups' sizes."""
    return _grouped(K_GROUPED_BY_SIZE, a, b, sizes, add, out, None)


def batch_summed_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The sum over s of `a[s, m, k] @ b[s, k, n]`, in float32. The stacks are cut into parts that fill the GPU."""
    (count, m, _), n = a.shape, b.shape[-1]
    parts = a.new_empty(batch_parts(count, m, n), m, n, dtype=torch.float32)
    return gemm_op.call(Call(a, b, BATCH_SUMS.name, out=parts))[0].sum(0)


def _grouped(
    grouping: Grouping,
    a: Tensor,
    b: Tensor,
    groups: Tensor,
    add: Tensor | None,
    out: Tensor | None,
    dtype: torch.dtype | None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> Tensor:
    accumulate = add is not None and out is not None and _is_same_view(add, out)
    add = None if accumulate else add
    return gemm_op.call(Call(a, b, grouping.name, groups, add, out, accumulate, dtype, None, 1, a_scale, b_scale))[0]


def _is_same_view(add: Tensor, out: Tensor) -> bool:
    """Where addresses cannot be read, only an object is known to be itself. The result is right either way."""
    if add is out:
        return True
    if needs_operator((add, out)) or not (isinstance(add, Tensor) and isinstance(out, Tensor)):
        return False
    if add.layout is not torch.strided or out.layout is not torch.strided or add.data_ptr() != out.data_ptr():
        return False
    one, other = ((x.shape, x.stride(), x.dtype, x.device, x.is_neg()) for x in (add, out))
    return one == other and not add.is_meta
