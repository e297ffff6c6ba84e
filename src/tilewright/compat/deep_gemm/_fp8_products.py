"""DeepGEMM's FP8 products. `compiled_dims` is ignored, and so is `disable_ue8m0_cast`, as on any Hopper."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._ops.checks import check_writable
from tilewright._ops.errors import ArgumentError, renamed
from tilewright._ops.gemm import api as gemm
from tilewright._ops.gemm.checks import check_dense
from tilewright.compat._hooks.drop_in import NotOffered, replaces
from tilewright.compat.deep_gemm._fp8_operands import Pair, Recipe, Scaled, columns_per_scale, scaled, unpacked
from tilewright.compat.deep_gemm._operands import (
    DEEPGEMM_NAMES,
    check_counts,
    check_layout,
    expect_shape,
    indices,
    operand,
    outputs,
    psum_hint,
)
from tilewright.compat.deep_gemm._settings import get_mk_alignment_for_contiguous_layout


def multiply(function: Callable[..., Tensor], a: Scaled, b: Scaled, *arguments: Any, **options: Any) -> None:
    """One of our products, for `b` as `[..., n, k]`."""
    if a.values.shape[-1] != b.values.shape[-1]:
        raise ArgumentError("b", f"has k = {b.values.shape[-1]}, but a has k = {a.values.shape[-1]}")
    try:
        function(a.values, b.values.mT, *arguments, a_scale=a.scales, b_scale=b.scales.mT, **options)
    except ArgumentError as error:
        raise renamed(error, DEEPGEMM_NAMES) from None


def _dense(layout: str, usual_dims: str) -> Callable[..., None]:
    def product(
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = usual_dims,
        disable_ue8m0_cast: bool = False,
    ) -> None:
        """d[m, n] = a @ b + c, with the operands' axes as in the BF16 product of the same letters."""
        left = scaled("a", a, 2, k_first=layout[0] == "t")
        right = scaled("b", b, 2, columns_per_scale(recipe, recipe_a, recipe_b), k_first=layout[1] == "n")
        d, c = outputs(d, c, (left.values.shape[0], right.values.shape[0]), "m, n")
        multiply(gemm.matmul, left, right, add=c, out=d)

    product.__name__ = product.__qualname__ = f"fp8_gemm_{layout}"
    return replaces(product)


fp8_gemm_nt, fp8_gemm_nn = _dense("nt", "nk"), _dense("nn", "nk")
fp8_gemm_tn, fp8_gemm_tt = _dense("tn", "mn"), _dense("tt", "mn")


def _m_contiguous(a: Pair, b: Scaled, d: Tensor, layout: Tensor, prefix_sums: bool, expected_m: int | None) -> None:
    left, d = scaled("a", a, 2), operand("d", d, 2, row_major=True)
    check_layout(layout, b.values.shape[0], left.values.shape[0], prefix_sums, expected_m)
    alignment, hint = get_mk_alignment_for_contiguous_layout(), expected_m or None
    multiply(
        gemm.aligned_grouped_matmul, left, b, layout, d, alignment=alignment, labels=not prefix_sums, expected_rows=hint
    )


@replaces
def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
    *later: int | None,
    ensure_zero_padding: bool = True,
) -> None:
    """Like `m_grouped_bf16_gemm_nt_contiguous`."""
    hint = psum_hint(expected_m_for_psum_layout, later)
    right = scaled("b", b, 3, columns_per_scale(recipe, recipe_a, recipe_b))
    _m_contiguous(a, right, d, grouped_layout, use_psum_layout, hint)


@replaces
def m_grouped_fp8_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    """Like `m_grouped_bf16_gemm_nn_contiguous`."""
    right = scaled("b", b, 3, columns_per_scale(recipe, recipe_a, recipe_b), k_first=True)
    _m_contiguous(a, right, d, grouped_layout, use_psum_layout, None)


@replaces
def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Like `m_grouped_bf16_gemm_nt_masked`."""
    left, right = scaled("a", a, 3), scaled("b", b, 3, columns_per_scale(recipe, recipe_a, recipe_b))
    check_counts(masked_m, left.values.shape[0], expected_m)
    d = operand("d", d, 3, row_major=True)
    multiply(gemm.masked_matmul, left, right, masked_m, expected_rows=expected_m, out=d)


def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
) -> None:
    """d[g] = c[g] + a_g @ b_g.T, where the flat values hold each group's row-major [m or n, ks[g]] in turn.

    Each group has a pitch of its own, so each is a launch of its own, and the sizes are those of `ks`.
    """
    if use_psum_layout or columns_per_scale(recipe) != 1:
        raise NotOffered("use_psum_layout, or a recipe other than (1, 1, 128), in k_grouped_fp8_gemm_nt_contiguous")
    ks = ks_cpu if ks is None else ks
    if not isinstance(ks, list | tuple) or any(k < 0 or k % SCALE_BLOCK for k in ks):
        raise ArgumentError("ks", f"must list multiples of {SCALE_BLOCK}, not {ks}")
    if c is None:
        raise ArgumentError("c", "is required; pass d itself to accumulate in place")
    lefts, rights = _k_groups("a", a, ks), _k_groups("b", b, ks)
    d, c = outputs(d, c, (len(ks), a[1].shape[0], b[1].shape[0]), "G, m, n")
    sizes = indices("ks_tensor", grouped_layout if ks_tensor is None else ks_tensor, len(ks), "G")
    check_dense("ks_tensor", sizes, d)
    check_writable("d", d)
    c = c if c is d or c is None else c.clone()  # an earlier group's result may lie over it
    for group, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        out = d[group]
        multiply(gemm.matmul, left, right, add=out if c is d or c is None else c[group], out=out)


def _k_groups(name: str, pair: Pair, ks: Sequence[int]) -> list[Scaled]:
    values, scales = unpacked(name, pair, 1, scales_rank=2)
    rows = scales.shape[0]
    expect_shape(f"{name}[1]", scales, (rows, sum(ks) // SCALE_BLOCK), "rows, K / 128")
    expect_shape(name, values, (rows * sum(ks),), "rows * K")
    parts = values.split([rows * k for k in ks]), scales.split([k // SCALE_BLOCK for k in ks], 1)
    return [Scaled(x.view(rows, k), x_scales) for k, x, x_scales in zip(ks, *parts, strict=True)]


def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt`, where each `left + right` columns of the result have `mid` unwritten ones between their parts.

    Each part is one product, batched over the heads.
    """
    per_scale = columns_per_scale(recipe)
    rows, (weights, scales) = scaled("a", a, 2), scaled("b", b, 2, per_scale)
    n = weights.shape[0]
    if len(head_splits) != 3 or min(head_splits) < 0 or not (head := head_splits[0] + head_splits[2]) or n % head:
        raise ArgumentError("head_splits", f"must be (left, mid, right), where left + right divides {n}: {head_splits}")
    (left, mid, right), heads = head_splits, n // head
    d, _ = outputs(d, None, (rows.values.shape[0], n + heads * mid), "m, n + heads * mid")
    if left % per_scale or right % per_scale:  # a part would start inside a block
        scales, per_scale = scales.repeat_interleave(per_scale, 0)[:n], 1
    weights, scales = weights.unflatten(0, (heads, head)), scales.unflatten(0, (heads, head // per_scale))
    by_head = d.unflatten(1, (heads, head + mid)).transpose(0, 1)
    for first, width, place in (0, left, 0), (left, right, left + mid):
        part = Scaled(weights[:, first : first + width], scales[:, first // per_scale : (first + width) // per_scale])
        multiply(gemm.matmul, rows, part, out=by_head[..., place : place + width])
