"""Leading axes of `tw.matmul`. PyTorch's own views reduce them to one or none, so autograd follows the broadcasting."""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.gemm.grouping import BATCHED
from tilewright._ops.checks import check_broadcast, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm.call import Call
from tilewright._ops.gemm.checks import FP8, check_dense, check_scale
from tilewright._ops.gemm.torch_ops import gemm_op
from tilewright._runtime.tensors import merges_in_place


def batched_matmul(call: Call) -> Tensor:
    """A dense call, one of whose operands has more than two axes."""
    a, b, out = call.a, call.b, call.out
    shape = _checked_shape(call)
    batch = shape[:-2]
    if b.ndim == 2:  # all rows meet the same matrix, so they form one
        merged, flat = shape[:-1], Call(_merge(a, shape[:-1], 1), b)
        a_scale, b_scale = _merge(call.a_scale, merged, 1, may_broadcast=True), call.b_scale
    else:
        is_shared = a.ndim == 2 and a.dtype != FP8  # unexpanded, its gradient is one sum that is rounded once
        merged, flat = batch, Call(a[None] if is_shared else _merge(a, batch, 2), _merge(b, batch, 2), BATCHED.name)
        a_scale, b_scale = (_merge(x, batch, 2, may_broadcast=True) for x in (call.a_scale, call.b_scale))
    kept = len(shape) - len(merged)
    add, target = _merge(call.add, merged, kept, may_broadcast=True), _merge(out, merged, kept)
    options = call.accumulate, call.out_dtype, None, 1
    result = gemm_op.call(Call(flat.a, flat.b, flat.form, None, add, target, *options, a_scale, b_scale))[0]
    if out is None:
        return result.view(shape)
    return out if merges_in_place(out, len(merged)) else out.copy_(result.view(shape))


def _checked_shape(call: Call) -> tuple[int, ...]:
    """The result's shape. What merging would hide is checked here, and the rest by the operation."""
    a, b = call.a, call.b
    for name, operand, scale in ("a", a, call.a_scale), ("b", b, call.b_scale):
        check_dense(name, operand, a)
        if operand.ndim < 2:
            raise ArgumentError(name, f"must have at least 2 axes, not shape {tuple(operand.shape)}")
        check_scale(f"{name}_scale", scale, operand)
    pairs = list(zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1))[::-1]
    if b.shape[-2] != a.shape[-1] or any(x != y and x != 1 and y != 1 for x, y in pairs):
        raise ArgumentError("b", f"has shape {tuple(b.shape)}, which does not match a {tuple(a.shape)}")
    shape = *(y if x == 1 else x for x, y in pairs), a.shape[-2], b.shape[-1]
    if call.add is not None:
        check_dense("add", call.add, a)
        check_broadcast("add", call.add, shape)
    if call.out is not None:
        check_dense("out", call.out, a)
        if call.out.shape != shape:
            raise ArgumentError("out", f"must have shape {shape}, not {tuple(call.out.shape)}")
        if not torch.compiler.is_compiling():  # it cannot sort traced strides
            check_writable("out", call.out)
    return shape


def _merge(tensor: Tensor | None, leading: tuple[int, ...], kept: int, may_broadcast: bool = False) -> Any:
    """All but the last `kept` axes, broadcast to `leading`, as one. That copies only where the strides force it."""
    if tensor is None or (len(leading) == 1 and tensor.shape[:-kept] == leading):
        return tensor
    last = (*(1,) * kept, *tensor.shape)[-kept:]
    if may_broadcast and all(size == 1 for size in tensor.shape[:-kept]):
        return tensor.reshape(1, *last)
    return tensor.expand(*leading, *last).reshape(math.prod(leading), *last)
