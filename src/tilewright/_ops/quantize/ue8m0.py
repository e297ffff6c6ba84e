"""The packing of scales into UE8M0 exponents, as an operation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright._ir.integers import cdiv
from tilewright._kernels.quantize.ue8m0 import PER_WORD, pack_ue8m0
from tilewright._ops.checks import check_tensor
from tilewright._ops.errors import ArgumentError
from tilewright._ops.op import Op
from tilewright._ops.plan import Plan
from tilewright._runtime.kernel import kernel_for


class Call(NamedTuple):
    scales: Tensor
    out: Tensor


def _check(call: Call) -> None:
    scales, out = check_tensor("scales", call.scales, (torch.float32,)), check_tensor("out", call.out, (torch.int32,))
    if scales.dim() != 3:
        raise ArgumentError("scales", f"must be 3-D, not of shape {tuple(scales.shape)}")
    shape = *scales.shape[:2], cdiv(scales.shape[2], PER_WORD)
    if out.shape != shape or out.device != scales.device:
        raise ArgumentError("out", f"must have shape {shape}, and lie on {scales.device}")


def _reference(call: Call, out: Tensor) -> None:
    exponents = pad(call.scales.view(torch.int32) >> 23, (0, -call.scales.shape[2] % PER_WORD)).to(torch.uint8)
    if out.numel():
        out.copy_(exponents.flatten().view(torch.int32).view(out.shape))


def _plan(plan: Plan, call: Call, out: Tensor) -> None:
    if out.numel():
        plan.launch(kernel_for(pack_ue8m0), scales=call.scales, out=out)


_op = Op(Call, check=_check, shapes=lambda call: (call.out,), reference=_reference, plan=_plan)
_op.define("pack_ue8m0_into(Tensor(a!) out, Tensor scales) -> ()")


def pack_exponents(scales: Tensor, out: Tensor) -> None:
    """Word j of a row of `out[count, rows, :]` gets the exponents of scales 4j to 4j + 3, the first in its low byte."""
    _op.call(Call(scales.detach(), out))
