"""GEMM as an operation, and as PyTorch's operators with their gradients."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.gemm.grouping import DENSE, GROUPINGS, K_GROUPED, M_GROUPED, Grouping
from tilewright._ops.gemm.call import Call, shapes
from tilewright._ops.gemm.checks import check
from tilewright._ops.gemm.launch import plan_gemm
from tilewright._ops.gemm.reference import reference
from tilewright._ops.op import Op
from tilewright._ops.operators import Gradient

gemm_op = Op(Call, check=check, shapes=shapes, reference=reference, plan=plan_gemm, autocast=("a", "b"))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, groups, add, _, form, *_ = inputs
    ctx.grouping = GROUPINGS[form]
    ctx.dtype, ctx.add = a.dtype, None if add is None else (add.shape, add.dtype)
    ctx.shares_a = ctx.grouping.is_batched and a.shape[0] != b.shape[0]
    ctx.transposed = [x.stride(-1) != 1 for x in (a, b)]
    wants_a, wants_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, groups)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b, groups = ctx.saved_tensors
    of_add = None
    if ctx.needs_input_grad[3]:
        shape, dtype = ctx.add
        of_add = gradient.to(torch.promote_types(gradient.dtype, dtype)).sum_to_size(shape).to(dtype)
    gradient = gradient.to(ctx.dtype)
    of_a = of_b = None
    if ctx.needs_input_grad[0] and ctx.shares_a:
        gradients, stacked = (x.transpose(0, 1).flatten(1) for x in (gradient, b))
        of_a = _gradient_of_a(DENSE, gradients, stacked, None, ctx.transposed[0])[None]
    elif ctx.needs_input_grad[0]:
        of_a = _gradient_of_a(ctx.grouping, gradient, b, groups, ctx.transposed[0])
    if ctx.needs_input_grad[1]:
        a = a.expand(gradient.shape[0], -1, -1) if ctx.shares_a else a
        of_b = _gradient_of_b(ctx.grouping, gradient, a, groups, ctx.transposed[1])
    return of_a, of_b, None, of_add, None, None, None, None


def _multiply(
    grouping: Grouping, left: Tensor, right: Tensor, groups: Tensor | None, transposed: bool = False
) -> Tensor:
    """A gradient that lies in memory as its weight does is accumulated without a copy."""
    if transposed:
        return _multiply(grouping, right.mT, left.mT, groups).mT
    return gemm_op.call(Call(left, right, grouping.name, groups))[0]


def _counted_rows(x: Tensor, counts: Tensor) -> Tensor:
    """`x[G, m, :]` with zeros past the counts, where it may hold anything."""
    places = counts.new_ones(x.shape[1]).cumsum(0)  # unlike `arange`, a DTensor if the counts are one
    return torch.where((places <= counts[:, None])[..., None], x, 0)


def _gradient_of_a(grouping: Grouping, gradient: Tensor, b: Tensor, groups: Any, transposed: bool) -> Tensor:
    if grouping is K_GROUPED:
        return _multiply(M_GROUPED, b, gradient.mT, groups).mT
    result = _multiply(grouping, gradient, b.mT, groups, transposed and grouping.is_dense)
    return _counted_rows(result, groups) if grouping.is_masked else result


def _gradient_of_b(grouping: Grouping, gradient: Tensor, a: Tensor, groups: Any, transposed: bool) -> Tensor:
    if grouping is K_GROUPED:
        return _multiply(M_GROUPED, a.mT, gradient, groups)
    if grouping.is_masked:
        ends = torch.full_like(groups, a.shape[1]).cumsum(0).int()
        a, gradient = (_counted_rows(x, groups).flatten(0, 1) for x in (a, gradient))
        groups = ends
    return _multiply(grouping if grouping.is_dense else K_GROUPED, a.mT, gradient, groups, transposed)


# DTensor tells calls apart by their tensors, and by the arguments from the first `int` on.
_TENSORS = "Tensor a, Tensor b, Tensor? groups, Tensor? add"
_OPTIONS = "int alignment, str form, ScalarType? out_dtype, SymInt? expected_rows"
product_operator = gemm_op.define(f"product({_TENSORS}, {_OPTIONS}) -> Tensor", Gradient(_backward, _remember))
gemm_op.define(f"product_into(Tensor(a!) out, {_TENSORS}, bool accumulate, {_OPTIONS}) -> ()")
_SCALED = f"{_TENSORS}, Tensor? a_scale, Tensor? b_scale"
gemm_op.define(f"scaled_product({_SCALED}, {_OPTIONS}) -> Tensor")
gemm_op.define(f"scaled_product_into(Tensor(a!) out, {_SCALED}, bool accumulate, {_OPTIONS}) -> ()")
