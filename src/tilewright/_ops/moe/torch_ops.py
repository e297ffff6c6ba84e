"""Gated layers as operations, and as PyTorch's operators with their gradients."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.dispatch import wanting_gradients
from tilewright._ops.gemm.api import matmul
from tilewright._ops.moe import call, checks, launch, reference
from tilewright._ops.moe.call import Gated, GatedBackward, Layer, LayerBackward
from tilewright._ops.op import Op
from tilewright._ops.operators import Gradient

layer_op = Op(
    Layer,
    check=checks.check_layer,
    shapes=call.layer_shapes,
    reference=reference.layer,
    plan=launch.plan_layer,
    autocast=("x", "gate_up", "down"),
)
layer_backward_op = Op(
    LayerBackward,
    check=checks.check_layer_backward,
    shapes=call.layer_backward_shapes,
    reference=reference.layer_backward,
    plan=launch.plan_layer_backward,
)
gated_op = Op(
    Gated,
    check=checks.check_gated,
    shapes=call.gated_shapes,
    reference=reference.gated,
    plan=launch.plan_gated,
    autocast=("x", "gate_up"),
)
gated_backward_op = Op(
    GatedBackward,
    check=checks.check_gated_backward,
    shapes=call.gated_backward_shapes,
    reference=reference.gated_backward,
    plan=launch.plan_gated_backward,
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Besides the inputs, only the preactivation is kept."""
    *tensors, activation, limit, interleaved, ctx.has_preactivation = inputs
    ctx.options = activation, limit, interleaved
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *tensors)


def _saved(ctx: Any) -> tuple[Any, ...]:
    """Under `create_graph` the preactivation is tied to the inputs, so that a second derivative raises."""
    preactivation, *tensors = ctx.saved_tensors
    if sources := wanting_gradients(tensors):
        preactivation = preactivation + sum(x[:0].sum() for x in sources)
    return preactivation, *tensors


def _layer_backward(ctx: Any, gradient: Tensor | None, unused: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    preactivation, *tensors = _saved(ctx)
    x, _, down, ids, weights, gate_up_bias, down_bias = tensors
    if not ctx.has_preactivation:
        preactivation = layer_op.call(Layer(*tensors, *ctx.options)._replace(keeps_preactivation=True))[1]
    wanted = [ctx.needs_input_grad[index] for index in (0, 1, 2, 5)]
    results = layer_backward_op.call(LayerBackward(gradient, preactivation, *tensors[:5], *ctx.options, *wanted))
    of_x, of_gate_up, of_down, of_bias = (
        results[index] if is_wanted else None for index, is_wanted in zip((0, 1, 2, 4), wanted, strict=True)
    )
    of_weights, of_down_bias = results[3], None
    if down_bias is not None:  # it adds `routing @ down_bias`, where routing is `[tokens, experts]`
        chosen = ids[..., None] == torch.arange(len(down), device=ids.device)
        dots = matmul(gradient, down_bias.to(x.dtype).T, out_dtype=torch.float32)
        of_weights = of_weights + torch.where(chosen, dots[:, None], 0).sum(2)
        if ctx.needs_input_grad[6]:
            routing = torch.where(chosen, weights[..., None], 0).sum(1).to(x.dtype)
            of_down_bias = matmul(routing.T, gradient, out_dtype=down_bias.dtype)
    of_bias = None if of_bias is None else of_bias.to(gate_up_bias.dtype)
    return of_x, of_gate_up, of_down, None, of_weights.to(weights.dtype), of_bias, of_down_bias, *[None] * 4


def _gated_backward(ctx: Any, gradient: Tensor | None, unused: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    (preactivation, x, gate_up, bias), (activation, limit, interleaved) = _saved(ctx), ctx.options
    if not ctx.has_preactivation:
        preactivation = gated_op.call(Gated(x, gate_up, bias, activation, limit, interleaved, True))[1]
    (of_pre,) = gated_backward_op.call(GatedBackward(gradient, preactivation, activation, limit))
    of_pre = (of_pre.mT if interleaved else of_pre).flatten(1)
    wants_x, wants_gate_up, wants_bias = ctx.needs_input_grad[:3]
    return (
        matmul(of_pre, gate_up) if wants_x else None,
        matmul(of_pre.T, x) if wants_gate_up else None,
        of_pre.sum(0, dtype=torch.float32).to(bias.dtype) if wants_bias else None,
        *[None] * 4,
    )


_ACTIVATION = "str activation, float? limit"
_OPTIONS = f"{_ACTIVATION}, bool interleaved"
_ROUTED = "Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights"
_LAYER = f"{_ROUTED}, Tensor? gate_up_bias, Tensor? down_bias, {_OPTIONS}"
_SCALES = "Tensor? gate_up_scale, Tensor? down_scale"
layer_op.define(f"moe({_LAYER}, bool keeps_preactivation) -> (Tensor, Tensor)", Gradient(_layer_backward, _remember))
layer_op.define(f"scaled_moe({_LAYER}, {_SCALES}) -> (Tensor, Tensor)")
layer_op.define(f"moe_into(Tensor(a!) out, {_LAYER}, {_SCALES}) -> Tensor")
_WANTS = "bool wants_x, bool wants_gate_up, bool wants_down, bool wants_bias"
layer_backward_op.define(
    f"moe_backward(Tensor gradient, Tensor preactivation, {_ROUTED}, {_OPTIONS}, {_WANTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)

_GATED = f"Tensor x, Tensor gate_up, Tensor? bias, {_OPTIONS}"
gated_op.define(
    f"gated_linear({_GATED}, bool keeps_preactivation) -> (Tensor, Tensor)", Gradient(_gated_backward, _remember)
)
gated_op.define(f"scaled_gated_linear({_GATED}, Tensor? gate_up_scale) -> (Tensor, Tensor)")
gated_op.define(f"gated_linear_into(Tensor(a!) out, {_GATED}, Tensor? gate_up_scale) -> Tensor")
gated_backward_op.define(f"gated_backward(Tensor gradient, Tensor preactivation, {_ACTIVATION}) -> Tensor")
