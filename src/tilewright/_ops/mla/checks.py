"""What sparse attention asks of its arguments. Nothing here reads an address."""

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._ops.checks import check_required, check_shape, check_tensor, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._ops.mla.call import Call
from tilewright._ops.mla_decode.checks import HEAD_DIMS, check_scale
from tilewright._runtime.tensors import has_aligned_strides


def check(call: Call) -> None:
    device = check_tensor("q", call.q, (torch.bfloat16,)).device

    def expect(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | str) -> None:
        check_required(name, tensor, (dtype,), device, *shape)
        if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel():
            raise ArgumentError(name, f"must have a last stride of 1, not {tensor.stride(-1)}")
        if dtype == torch.bfloat16 and tensor.numel() and not has_aligned_strides(tensor):
            raise ArgumentError(name, f"must have rows on 16-byte boundaries, but its strides are {tensor.stride()}")

    check_shape("q", call.q, ("queries", "heads", "size"))
    queries, heads, size = call.q.shape
    if size not in HEAD_DIMS:
        raise ArgumentError("q", f"must have a last dimension of 512 or 576, not {size}")
    expect("q", call.q, torch.bfloat16, queries, heads, size)
    expect("kv", call.kv, torch.bfloat16, "rows", 1, size)
    expect("indices", call.indices, torch.int32, queries, 1, "topk")
    if call.lengths is not None:
        expect("lengths", call.lengths, torch.int32, queries)
    if call.sink is not None:
        expect("sink", call.sink, torch.float32, heads)
    check_scale(call.scale)
    if call.out is not None:
        expect("out", call.out, torch.bfloat16, queries, heads, HEAD_DIM_V)
        check_writable("out", call.out)
