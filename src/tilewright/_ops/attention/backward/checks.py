"""What the backward pass asks of its arguments, beyond what the forward pass does."""

import torch

from tilewright._ops.attention.backward.call import Backward, forward_call
from tilewright._ops.attention.call import lse_shape, out_shape
from tilewright._ops.attention.checks import HALVES, check_call
from tilewright._ops.checks import check_optional, check_required, check_tensor, check_writable


def check(call: Backward) -> None:
    forward = forward_call(call)
    check_call(forward, HALVES)
    dtype, device = call.q.dtype, call.q.device
    check_tensor("k", call.k, (dtype,))
    for name in "dout", "o":
        check_required(name, getattr(call, name), (dtype,), device, *out_shape(forward))
    check_required("lse", call.lse, (torch.float32,), device, *lse_shape(forward))
    check_optional("dlse", call.dlse, (torch.float32,), device, *call.lse.shape)
    for name in "qkv":
        if (gradient := getattr(call, f"d{name}")) is not None:
            check_optional(f"d{name}", gradient, (dtype,), device, *getattr(call, name).shape)
            check_writable(f"d{name}", gradient)
