"""The matrix products as PyTorch operators, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.gemm.config import Form
from tilewright._ops import dispatch
from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm import launch
from tilewright._ops.gemm.checks import check_hints, check_product


def product(
    form: Form,
    a: Tensor,
    b: Tensor,
    groups: Tensor | None,
    add: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    expected_rows: int | None = None,
    alignment: int = 1,
) -> Tensor:
    """`launch.product`, for the calls that are not ordinary."""
    a, b = dispatch.autocast((a, b), (out,))
    if not dispatch.needs_operator((a, b, groups, add, out)):
        return launch.product(form, a, b, groups, add, out, out_dtype, expected_rows, alignment)
    wants_gradients = dispatch.wanting_gradients((a, b, add, out))
    if out is None:
        return product_operator(a, b, groups, add, alignment, form, out_dtype, expected_rows)
    if wants_gradients:
        raise ArgumentError("out", "cannot be used where gradients are wanted: leave it out, or use torch.no_grad()")
    product_into(out, a, b, groups, None if add is out else add, add is out, alignment, form, out_dtype, expected_rows)
    return out


def _run(a: Tensor, b: Tensor, groups: Any, add: Any, alignment: int, form: Form, dtype: Any, rows: Any) -> Tensor:
    return launch.product(form, a, b, groups, add, None, dtype, rows, alignment)


def _shapes(a: Tensor, b: Tensor, groups: Any, add: Any, alignment: int, form: Form, dtype: Any, rows: Any) -> Tensor:
    dispatch.check_traced(a, check_product, form, a, b, groups, add, None, dtype)
    shape = (*groups.shape, a.shape[0], b.shape[1]) if form.startswith("depth") else (*a.shape[:-1], b.shape[-1])
    return a.new_empty(shape, dtype=dtype)


def _run_into(out: Tensor, a: Tensor, b: Tensor, groups: Any, add: Any, accumulate: bool, *options: Any) -> None:
    alignment, form, dtype, rows = options
    launch.product(form, a, b, groups, out if accumulate else add, out, dtype, rows, alignment)


def _check_into(out: Tensor, a: Tensor, b: Tensor, groups: Any, add: Any, accumulate: bool, *options: Any) -> None:
    alignment, form, dtype, _ = options
    dispatch.check_traced(a, check_product, form, a, b, groups, add, out, dtype)
    check_hints(None, alignment)


# DTensor tells calls apart by their tensors, and by the arguments from the first `int` on.
_TENSORS = "Tensor a, Tensor b, Tensor? groups, Tensor? add"
_OPTIONS = "int alignment, str form, ScalarType? out_dtype, SymInt? expected_rows"
product_operator = dispatch.define(f"product({_TENSORS}, {_OPTIONS}) -> Tensor", _run, _shapes)
product_into = dispatch.define(
    f"product_into(Tensor(a!) out, {_TENSORS}, bool accumulate, {_OPTIONS}) -> ()", _run_into, _check_into
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, groups, add, _, ctx.form, *_ = inputs
    ctx.dtype, ctx.add = a.dtype, None if add is None else (add.shape, add.dtype)
    ctx.transposed = [x.stride(-1) != 1 for x in (a, b)]
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, groups)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b, groups = ctx.saved_tensors
    of_add = None
    if ctx.needs_input_grad[3]:
        shape, dtype = ctx.add
        of_add = gradient.to(torch.promote_types(gradient.dtype, dtype)).sum_to_size(shape).to(dtype)
    gradient = gradient.to(ctx.dtype)
    of_a = _gradient_of_a(ctx.form, gradient, b, groups, ctx.transposed[0]) if ctx.needs_input_grad[0] else None
    of_b = _gradient_of_b(ctx.form, gradient, a, groups, ctx.transposed[1]) if ctx.needs_input_grad[1] else None
    return of_a, of_b, None, of_add, None, None, None, None


def _multiply(form: Form, left: Tensor, right: Tensor, groups: Tensor | None, transposed: bool = False) -> Tensor:
    """A gradient that lies in memory as its weight does is accumulated without a copy."""
    if transposed:
        return _multiply(form, right.mT, left.mT, groups).mT
    return product(form, left, right, groups, None, None, None)


def _counted_rows(x: Tensor, counts: Tensor) -> Tensor:
    """`x[G, m, :]` with zeros past the counts, where it may hold anything."""
    places = counts.new_ones(x.shape[1]).cumsum(0)  # unlike `arange`, a DTensor if the counts are one
    return torch.where((places <= counts[:, None])[..., None], x, 0)


def _gradient_of_a(form: Form, gradient: Tensor, b: Tensor, groups: Any, transposed: bool) -> Tensor:
    if form == "depth_ends":
        return _multiply("ends", b, gradient.mT, groups).mT
    result = _multiply(form, gradient, b.mT, groups, transposed and form == "dense")
    return _counted_rows(result, groups) if form == "counts" else result


def _gradient_of_b(form: Form, gradient: Tensor, a: Tensor, groups: Any, transposed: bool) -> Tensor:
    if form == "depth_ends":
        return _multiply("ends", a.mT, gradient, groups)
    if form == "counts":
        ends = torch.full_like(groups, a.shape[1]).cumsum(0).int()
        a, gradient = (_counted_rows(x, groups).flatten(0, 1) for x in (a, gradient))
        groups = ends
    return _multiply("dense" if form == "dense" else "depth_ends", a.mT, gradient, groups, transposed)


dispatch.define_gradient(product_operator, _backward, _remember)
