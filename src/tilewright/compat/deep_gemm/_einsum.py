"""DeepGEMM's few einsum expressions, as batched products on views."""

from torch import Tensor

from tilewright._ops.errors import ArgumentError, renamed
from tilewright._ops.gemm import api as gemm
from tilewright.compat._hooks.drop_in import NotOffered, replaces
from tilewright.compat.deep_gemm._cublaslt import cublaslt_product
from tilewright.compat.deep_gemm._fp8_operands import Pair, Recipe, Scaled, columns_per_scale, scaled
from tilewright.compat.deep_gemm._fp8_products import multiply
from tilewright.compat.deep_gemm._operands import DEEPGEMM_NAMES, expect_shape, operand, outputs

_TO_D, _TO_R, _SUMMED = "bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn"


@replaces
def einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    """d = einsum(expr, a, b) + c, for BF16 operands."""
    if expr not in (_TO_D, _TO_R, _SUMMED):
        raise NotOffered(f"einsum({expr!r})")
    a, b = operand("a", a, 3, row_major=True), operand("b", b, 3, row_major=True)
    if expr == _SUMMED:
        _summed(a, b, d, c, use_cublaslt)
        return
    batch, heads, inner = a.shape
    outer = b.shape[1 if expr == _TO_D else 2]
    expect_shape("b", b, (heads, outer, inner) if expr == _TO_D else (heads, inner, outer), "h, d, r")
    d, c = _by_head(d, c, (batch, heads, outer))
    a, b = a.transpose(0, 1), b.mT if expr == _TO_D else b
    if use_cublaslt:
        cublaslt_product(a, b, d, c)
        return
    try:
        gemm.matmul(a, b, add=c, out=d)
    except ArgumentError as error:
        raise renamed(error, DEEPGEMM_NAMES) from None


def _summed(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, use_cublaslt: bool) -> None:
    if use_cublaslt:
        raise NotOffered(f"use_cublaslt with {_SUMMED!r}")
    expect_shape("b", b, (a.shape[0], b.shape[1], a.shape[2]), "b, n, k")
    d, c = outputs(d, c, (a.shape[1], b.shape[1]), "m, n")
    for name, tensor in ("d", d), ("c", c):
        if tensor is not None and tensor.device != a.device:
            raise ArgumentError(name, f"is on {tensor.device}, but a is on {a.device}")
    total = gemm.batch_summed_matmul(a, b.mT)
    d.copy_(total if c is None else total + c)


@replaces
def fp8_einsum(expr: str, a: Pair, b: Pair, d: Tensor, c: Tensor | None = None, recipe: Recipe = (1, 128, 128)) -> None:
    """d = einsum(expr, a, b) + c, for FP8 operands."""
    if expr != _TO_D:
        raise NotOffered(f"fp8_einsum({expr!r})")
    left = Scaled(*(x.transpose(0, 1) for x in scaled("a", a, 3)))
    right = scaled("b", b, 3, columns_per_scale(recipe))
    (heads, batch, inner), outer = left.values.shape, right.values.shape[1]
    expect_shape("b", right.values, (heads, outer, inner), "h, d, r")
    d, c = _by_head(d, c, (batch, heads, outer))
    multiply(gemm.matmul, left, right, add=c, out=d)


def _by_head(d: Tensor, c: Tensor | None, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor | None]:
    d, c = outputs(d, c, shape, "b, h, d or r")
    out = d.transpose(0, 1)
    return out, None if c is None else out if c is d else c.transpose(0, 1)
