"""The public matrix products."""

import torch
from torch import Tensor

from tilewright._ops.dispatch import is_ordinary
from tilewright._ops.gemm import launch, torch_ops


def matmul(
    a: Tensor, b: Tensor, *, add: Tensor | None = None, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`a[m, k] @ b[k, n] + add`, summed in float32 and rounded once.

    `a` and `b` are bfloat16 or float16, with any strides. The result has their type or float32: that of `out`,
    else `out_dtype`, else theirs. `add` broadcasts to the result and may be `out` itself.
    A row's bits depend on that row, on `b` and on its row of `add` alone: not on m, its position or the run.
    """
    product = launch.product if is_ordinary((a, b, add, out)) else torch_ops.product
    return product("dense", a, b, None, add, out, out_dtype)


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    ends: Tensor,
    *,
    add: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """One product for each group, whose ends the int32 tensor `ends[G]` gives. Groups have any size, zero included.

    With `b[G, k, n]`, the ends cut the rows of `a[m, k]`, and the result is `[m, n]`; rows past the last end count
    as zero. With `b[k, n]` they cut k, and the result is `[G, m, n]`. The host never reads `ends`: each is clamped
    between the one before it and the axis's length. The rest is as in `matmul`.
    """
    cuts_depth = isinstance(b, Tensor) and b.dim() == 2
    product = launch.product if is_ordinary((a, b, ends, add, out)) else torch_ops.product
    return product("depth_ends" if cuts_depth else "ends", a, b, ends, add, out, out_dtype)


def masked_matmul(
    a: Tensor, b: Tensor, counts: Tensor, *, expected_rows: int | None = None, out: Tensor | None = None
) -> Tensor:
    """The first `counts[g]` rows of `a[G, m, k] @ b[G, k, n]`, for int32 counts that are clamped to 0..m.

    Later rows of `a` have no effect, and later rows of the result are not written. `expected_rows`, a typical count,
    changes only the speed.
    """
    product = launch.product if is_ordinary((a, b, counts, out)) else torch_ops.product
    return product("counts", a, b, counts, None, out, None, expected_rows)


def aligned_grouped_matmul(
    a: Tensor, b: Tensor, layout: Tensor, out: Tensor, *, alignment: int, labels: bool, expected_rows: int | None = None
) -> Tensor:
    """Groups of rows that start at multiples of `alignment`. `layout` holds each row's group, or each group's end."""
    product = launch.product if is_ordinary((a, b, layout, out)) else torch_ops.product
    return product("labels" if labels else "aligned_ends", a, b, layout, None, out, None, expected_rows, alignment)


def sized_grouped_matmul(a: Tensor, b: Tensor, sizes: Tensor, *, add: Tensor | None, out: Tensor) -> Tensor:
    """`grouped_matmul` along k, from the groups' sizes."""
    product = launch.product if is_ordinary((a, b, sizes, add, out)) else torch_ops.product
    return product("depth_sizes", a, b, sizes, add, out, None)
