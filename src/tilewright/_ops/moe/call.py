"""The arguments of a layer of experts, a dense gated layer and their backward passes, and their results' shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.common.activation import GPT_OSS_LIMIT, Activation


class Layer(NamedTuple):
    """The fields mean what `tw.moe`'s parameters do."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: str = "silu"
    limit: float | None = None
    interleaved: bool = False
    keeps_preactivation: bool = False  # for backward: `[pairs, 2, f]`, sorted by expert
    gate_up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    out: Tensor | None = None


class LayerBackward(NamedTuple):
    """`gradient` is that of the result. The bias of `down` is left to the caller."""

    gradient: Tensor
    preactivation: Tensor
    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor
    activation: str
    limit: float | None
    interleaved: bool
    wants_x: bool
    wants_gate_up: bool
    wants_down: bool
    wants_bias: bool


class Gated(NamedTuple):
    """The fields mean what `tw.gated_linear`'s parameters do."""

    x: Tensor
    gate_up: Tensor
    bias: Tensor | None = None
    activation: str = "silu"
    limit: float | None = None
    interleaved: bool = False
    keeps_preactivation: bool = False
    gate_up_scale: Tensor | None = None
    out: Tensor | None = None


class GatedBackward(NamedTuple):
    """From the activation's gradient to the preactivation's."""

    gradient: Tensor
    preactivation: Tensor
    activation: str
    limit: float | None


def activation_of(call: Layer | LayerBackward | Gated | GatedBackward) -> Activation:
    if call.limit is None:
        return Activation(call.activation, GPT_OSS_LIMIT if call.activation == "gpt_oss" else None)
    return Activation(call.activation, float(call.limit) if call.limit <= torch.finfo(torch.float32).max else None)


def halves(tensor: Tensor, axis: int, interleaved: bool) -> Tensor:
    """A view in which an axis of 2f has become `[2, f]`: the gate's, and then those of `up`."""
    axis, f = axis % tensor.dim(), tensor.shape[axis] // 2
    return tensor.unflatten(axis, (f, 2)).transpose(axis, axis + 1) if interleaved else tensor.unflatten(axis, (2, f))


def layer_shapes(call: Layer) -> tuple[Tensor, Tensor | None]:
    kept = call.x.new_empty(call.ids.numel(), 2, call.down.shape[2]) if call.keeps_preactivation else None
    return call.x.new_empty(call.x.shape) if call.out is None else call.out, kept


def layer_backward_shapes(call: LayerBackward) -> tuple[Tensor | None, ...]:
    """Of `x`, both matrices, `weights` and the first bias. A matrix's lies as the matrix does, so no copy adds it."""

    def like(matrices: Tensor) -> Tensor:
        _, rows, columns = matrices.shape
        strides = (1, rows) if matrices.stride(1) == 1 else (columns, 1)
        return matrices.new_empty_strided(matrices.shape, (rows * columns, *strides))

    return (
        call.x.new_empty(call.x.shape) if call.wants_x else None,
        like(call.gate_up) if call.wants_gate_up else None,
        like(call.down) if call.wants_down else None,
        call.weights.new_empty(call.weights.shape, dtype=torch.float32),
        call.x.new_empty(call.gate_up.shape[:2], dtype=torch.float32) if call.wants_bias else None,
    )


def gated_shapes(call: Gated) -> tuple[Tensor, Tensor | None]:
    tokens, f = call.x.shape[0], call.gate_up.shape[0] // 2
    kept = call.x.new_empty(tokens, 2, f) if call.keeps_preactivation else None
    return call.x.new_empty(tokens, f) if call.out is None else call.out, kept


def gated_backward_shapes(call: GatedBackward) -> tuple[Tensor]:
    return (call.preactivation.new_empty(call.preactivation.shape),)
