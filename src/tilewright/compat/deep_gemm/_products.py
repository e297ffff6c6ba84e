"""DeepGEMM's BF16 products. `compiled_dims` is ignored: sizes are run-time arguments of our kernels."""

import math
from collections.abc import Sequence

from torch import Tensor

from tilewright._ops.errors import ArgumentError, renamed
from tilewright._ops.gemm import api as gemm
from tilewright.compat._hooks.drop_in import NotOffered, replaces
from tilewright.compat.deep_gemm._operands import (
    DEEPGEMM_NAMES,
    check_counts,
    check_layout,
    dense,
    expect_shape,
    indices,
    operand,
    outputs,
    psum_hint,
)
from tilewright.compat.deep_gemm._settings import get_mk_alignment_for_contiguous_layout

_K_GROUP_MULTIPLE = 128


def _dense(layout: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    a, b, d, c = dense(layout, a, b, d, c)
    try:
        gemm.matmul(a, b, add=c, out=d)
    except ArgumentError as error:
        raise renamed(error, DEEPGEMM_NAMES) from None


@replaces
def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """d[m, n] = a[m, k] @ b[n, k].T + c"""
    _dense("nt", a, b, d, c)


@replaces
def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """d[m, n] = a[m, k] @ b[k, n] + c"""
    _dense("nn", a, b, d, c)


@replaces
def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """d[m, n] = a[k, m].T @ b[k, n] + c"""
    _dense("tn", a, b, d, c)


@replaces
def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """d[m, n] = a[k, m].T @ b[n, k].T + c"""
    _dense("tt", a, b, d, c)


def _m_contiguous(
    a: Tensor, b: Tensor, d: Tensor, layout: Tensor, transposed: bool, prefix_sums: bool, expected_m: int | None
) -> None:
    a, b, d = operand("a", a, 2, row_major=True), operand("b", b, 3), operand("d", d, 2, row_major=True)
    m, k = a.shape
    groups, n = b.shape[0], b.shape[1 if transposed else 2]
    if transposed:
        expect_shape("b", b, (groups, n, k), "G, n, k")
        b = b.mT
    else:
        expect_shape("b", b, (groups, k, n), "G, k, n")
    expect_shape("d", d, (m, n), "m, n")
    check_layout(layout, groups, m, prefix_sums, expected_m)
    alignment = get_mk_alignment_for_contiguous_layout()
    try:
        gemm.aligned_grouped_matmul(
            a, b, layout, d, alignment=alignment, labels=not prefix_sums, expected_rows=expected_m or None
        )
    except ArgumentError as error:
        raise renamed(error, DEEPGEMM_NAMES) from None


@replaces
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
    *later: int | None,
    ensure_zero_padding: bool = True,
) -> None:
    """d[r] = a[r] @ b[g].T for each row r of group g, with b as [G, n, k].

    Groups start at multiples of the alignment. `grouped_layout` gives each row's group, or -1 for padding; with
    `use_psum_layout` it gives each group's end. Zero padding beside real rows always gives zeros.
    """
    hint = psum_hint(expected_m_for_psum_layout, later)
    _m_contiguous(a, b, d, grouped_layout, True, use_psum_layout, hint)


@replaces
def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    """Like `m_grouped_bf16_gemm_nt_contiguous`, with b as [G, k, n]."""
    _m_contiguous(a, b, d, grouped_layout, False, use_psum_layout, None)


@replaces
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """The first `masked_m[g]` rows of d[g] = a[g] @ b[g].T. `expected_m` is a hint for speed."""
    a, b, d = operand("a", a, 3, row_major=True), operand("b", b, 3), operand("d", d, 3, row_major=True)
    (groups, max_m, k), n = a.shape, b.shape[1]
    expect_shape("b", b, (groups, n, k), "G, n, k")
    expect_shape("d", d, (groups, max_m, n), "G, max_m, n")
    check_counts(masked_m, groups, expected_m)
    try:
        gemm.masked_matmul(a, b.mT, masked_m, expected_rows=expected_m, out=d)
    except ArgumentError as error:
        raise renamed(error, DEEPGEMM_NAMES) from None


@replaces
def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
) -> None:
    """d[g] = c[g] + a[s].T @ b[s], where s is the g-th run of rows of a[K, m] and b[K, n].

    `ks` lists the runs' lengths and `ks_tensor` holds the same on the device. `ks_cpu` and `grouped_layout` are
    later releases' names for these two.
    """
    if use_psum_layout:
        raise NotOffered("use_psum_layout in k_grouped_bf16_gemm_tn_contiguous")
    ks = ks_cpu if ks is None else ks
    a, b = operand("a", a, 2, row_major=True), operand("b", b, 2, row_major=True)
    (total, m), n = a.shape, b.shape[1]
    expect_shape("b", b, (total, n), "K, n")
    multiple = math.gcd(_K_GROUP_MULTIPLE, get_mk_alignment_for_contiguous_layout())  # 2.6.1 takes the alignment
    if not isinstance(ks, list | tuple) or sum(ks) != total or any(k < 0 or k % multiple for k in ks):
        raise ArgumentError("ks", f"must list multiples of {multiple} that sum to K = {total}, not {ks}")
    if c is None:
        raise ArgumentError("c", "is required; pass d itself to accumulate in place")
    d, c = outputs(d, c, (len(ks), m, n), "G, m, n")
    sizes = indices("ks_tensor", grouped_layout if ks_tensor is None else ks_tensor, len(ks), "G")
    try:
        gemm.sized_grouped_matmul(a.t(), b, sizes, add=c, out=d)
    except ArgumentError as error:
        raise renamed(error, DEEPGEMM_NAMES) from None
