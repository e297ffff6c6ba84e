"""What gated layers ask of their arguments. Nothing here reads an address."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.common.activation import SHARES
from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._kernels.gemm.gather import LARGEST
from tilewright._ops.checks import check_optional, check_required, check_shape, check_tensor, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm.checks import FP8, LONGEST, is_scaled
from tilewright._ops.moe.call import Gated, GatedBackward, Layer, LayerBackward

HALVES = torch.bfloat16, torch.float16
MOST_EXPERTS = 4096  # the sort keeps their counts in shared memory


def _check_options(call: Layer | LayerBackward | Gated | GatedBackward) -> None:
    if not isinstance(call.activation, str) or call.activation not in SHARES:
        raise ArgumentError("activation", f"must be one of {', '.join(SHARES)}, not {call.activation!r}")
    if call.limit is not None and not (isinstance(call.limit, int | float) and call.limit > 0):
        raise ArgumentError("limit", f"must be a positive number, not {call.limit!r}")


def _check_scale(name: str, scale: Any, matrices: Tensor) -> None:
    """One for each block of 128 by 128. An axis of 1 broadcasts."""
    if not is_scaled(name, scale, matrices):
        return
    wanted = scale_shape(matrices)
    if scale.dim() != len(wanted) or any(x != 1 and x != y for x, y in zip(scale.shape, wanted, strict=True)):
        raise ArgumentError(name, f"must have shape {list(wanted)}, or 1 on any of these axes, not {list(scale.shape)}")


def scale_shape(matrices: Tensor) -> tuple[int, ...]:
    return *matrices.shape[:-2], *(cdiv(size, SCALE_BLOCK) for size in matrices.shape[-2:])


def _check_gate_up(call: Layer | Gated, leading: Sequence[str]) -> tuple[int, int]:
    """Returns d and f."""
    x = check_tensor("x", call.x, HALVES)
    check_shape("x", x, ("tokens", "d"))
    gate_up = check_tensor("gate_up", call.gate_up, (x.dtype, FP8), x.device)
    check_shape("gate_up", gate_up, (*leading, "2f", x.shape[1]))
    (rows, d), is_fp8 = gate_up.shape[-2:], gate_up.dtype == FP8
    row_unit, column_unit = (2 * SCALE_BLOCK, 16) if is_fp8 else (16, 8)
    if rows % row_unit or d % column_unit or not 0 < rows <= LONGEST or not 0 < d <= LONGEST:
        wanted = f"a positive multiple of {row_unit} rows, and of {column_unit} columns"
        raise ArgumentError("gate_up", f"of {gate_up.dtype} must have {wanted}, not shape {list(gate_up.shape)}")
    if is_fp8 and call.interleaved:
        raise ArgumentError("interleaved", f"is not offered for {FP8} weights")
    if x.shape[0] > LONGEST or 2 * x.numel() > LARGEST:
        raise ArgumentError("x", f"must have at most {LONGEST} rows and {LARGEST} bytes, not shape {list(x.shape)}")
    _check_scale("gate_up_scale", call.gate_up_scale, gate_up)
    _check_options(call)
    return d, rows // 2


def _check_out(out: Tensor | None, x: Tensor, columns: int) -> None:
    check_optional("out", out, (x.dtype,), x.device, x.shape[0], columns)
    if out is not None:
        check_writable("out", out)


def check_layer(call: Layer) -> None:
    (d, f), x = _check_gate_up(call, ["experts"]), call.x
    experts, floats = call.gate_up.shape[0], (x.dtype, torch.float32)
    if not 0 < experts <= MOST_EXPERTS:
        raise ArgumentError("gate_up", f"must hold 1 to {MOST_EXPERTS} experts, not {experts}")
    check_required("down", call.down, (call.gate_up.dtype,), x.device, experts, d, f)
    _check_scale("down_scale", call.down_scale, call.down)
    check_required("ids", call.ids, (torch.int32, torch.int64), x.device, x.shape[0], "topk")
    if call.ids.numel() > LONGEST // 2:
        raise ArgumentError("ids", f"must have at most {LONGEST // 2} elements, not {call.ids.numel()}")
    check_required("weights", call.weights, (*HALVES, torch.float32), x.device, *call.ids.shape)
    check_optional("gate_up_bias", call.gate_up_bias, floats, x.device, experts, 2 * f)
    check_optional("down_bias", call.down_bias, floats, x.device, experts, d)
    _check_out(call.out, x, d)


def check_layer_backward(call: LayerBackward) -> None:
    check_layer(Layer(*call[2:7], activation=call.activation, limit=call.limit))
    x = call.x
    check_required("gradient", call.gradient, (x.dtype,), x.device, *x.shape)
    check_required("preactivation", call.preactivation, (x.dtype,), x.device, call.ids.numel(), 2, call.down.shape[2])


def check_gated(call: Gated) -> None:
    _, f = _check_gate_up(call, [])
    check_optional("bias", call.bias, (call.x.dtype, torch.float32), call.x.device, 2 * f)
    _check_out(call.out, call.x, f)


def check_gated_backward(call: GatedBackward) -> None:
    gradient = check_tensor("gradient", call.gradient, HALVES)
    check_shape("gradient", gradient, ("tokens", "f"))
    tokens, f = gradient.shape
    check_required("preactivation", call.preactivation, (gradient.dtype,), gradient.device, tokens, 2, f)
    _check_options(call)
