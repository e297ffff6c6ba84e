"""The arguments of sparse attention, and what it asks of them. Nothing here reads an address."""

from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.sparse import VALUES
from tilewright._ops.checks import check_shape, check_tensor, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._runtime.tensors import has_aligned_strides

KEY_SIZES = (512, 576)
SCALES = (1e-30, 1e30)  # well inside float32, which the kernels compute in

Results = tuple[Tensor, Tensor, Tensor]  # out, max_logits and lse


class Call(NamedTuple):
    """The fields that `tw.sparse_attention` also has mean the same here."""

    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    lengths: Tensor | None
    sink: Tensor | None
    base_2: bool = False  # of the logarithms in `max_logits` and `lse`


def empty_results(q: Tensor, out: Tensor | None = None) -> Results:
    """The shape function: unwritten results for these queries."""
    queries, heads, _ = q.shape
    max_logits = q.new_empty(queries, heads, dtype=torch.float32)
    return q.new_empty(queries, heads, VALUES) if out is None else out, max_logits, torch.empty_like(max_logits)


def check_arguments(call: Call, out: Tensor | None) -> None:
    device = check_tensor("q", call.q, (torch.bfloat16,)).device

    def check(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | str) -> None:
        check_shape(name, check_tensor(name, tensor, (dtype,), device), shape)
        if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel():
            raise ArgumentError(name, f"must have a last stride of 1, not {tensor.stride(-1)}")
        if dtype == torch.bfloat16 and tensor.numel() and not has_aligned_strides(tensor):
            raise ArgumentError(name, f"must have rows on 16-byte boundaries, but its strides are {tensor.stride()}")

    check_shape("q", call.q, ("queries", "heads", "size"))
    queries, heads, size = call.q.shape
    if size not in KEY_SIZES:
        raise ArgumentError("q", f"must have a last dimension of 512 or 576, not {size}")
    check("q", call.q, torch.bfloat16, queries, heads, size)
    check("kv", call.kv, torch.bfloat16, "rows", 1, size)
    check("indices", call.indices, torch.int32, queries, 1, "topk")
    if call.lengths is not None:
        check("lengths", call.lengths, torch.int32, queries)
    if call.sink is not None:
        check("sink", call.sink, torch.float32, heads)
    if not isinstance(call.scale, Real | torch.SymFloat) or not SCALES[0] <= call.scale <= SCALES[1]:
        raise ArgumentError("scale", f"must be a positive number, from {SCALES[0]} to {SCALES[1]}, not {call.scale!r}")
    if out is not None:
        check("out", out, torch.bfloat16, queries, heads, VALUES)
        check_writable("out", out)
