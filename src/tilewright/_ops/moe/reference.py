"""Gated layers in plain PyTorch, an expert at a time. Values are rounded where the kernels round them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright._kernels.common.activation import GPT_OSS_ALPHA, Activation
from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._ops.gemm.reference import widened
from tilewright._ops.moe.call import Gated, GatedBackward, Layer, LayerBackward, activation_of, halves
from tilewright._ops.moe.checks import scale_shape
from tilewright._ops.quantize import call as quantize
from tilewright._ops.quantize.reference import reference as quantize_into

_CHUNK_ROWS = 4096


def _share(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """`f(x) / x`, and its derivative."""
    if name == "gelu":
        return torch.special.ndtr(x), torch.exp(-x * x / 2) / math.sqrt(math.tau)
    scale = {"silu": 1, "gpt_oss": GPT_OSS_ALPHA, "gelu_tanh": math.sqrt(8 / math.pi)}[name]
    cubic = 0.044715 * x * x if name == "gelu_tanh" else 0
    share = torch.sigmoid(scale * x * (1 + cubic))
    return share, share * (1 - share) * scale * (1 + 3 * cubic)


def activated(activation: Activation, preactivation: Tensor) -> tuple[Tensor, Tensor]:
    """For `[rows, 2, f]`: the activation, and its derivatives in that shape."""
    (gate, up), limit = preactivation.float().unbind(1), activation.limit or math.inf
    x, factor = gate.clamp(max=limit), up.clamp(-limit, limit) + (activation.name == "gpt_oss")
    share, slope = _share(activation.name, x)
    by_gate, by_up = ((share + x * slope) * factor).masked_fill(gate > limit, 0), x * share
    return by_up * factor, torch.stack([by_gate, by_up.masked_fill(up.abs() > limit, 0)], 1)


def _linear(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None:
        call = quantize.Call(x)
        values, scales = quantize.shapes(call)
        quantize_into(call, values, scales)
        x, scale = widened(values, scales, (1, SCALE_BLOCK), torch.float32), scale.expand(scale_shape(weight))
    result = x.float() @ widened(weight, scale, (SCALE_BLOCK, SCALE_BLOCK), torch.float32).T
    return result if bias is None else result + bias


def _runs(ids: Tensor, experts: int) -> Iterator[tuple[int, slice, Tensor]]:
    """Runs of one expert's pairs: the expert, their rows in the sorted order, and the pairs."""
    flat = ids.flatten().long()
    keys, order = torch.where((flat >= 0) & (flat < experts), flat, experts).sort(stable=True)
    end = 0
    for expert, count in enumerate(torch.bincount(keys, minlength=experts)[:experts].tolist()):
        begin, end = end, end + count
        for first in range(begin, end, _CHUNK_ROWS):
            rows = slice(first, min(first + _CHUNK_ROWS, end))
            yield expert, rows, order[rows]


def _of(expert: int, *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x[expert % len(x)] for x in tensors]


def _combine(by_pair: Tensor, out: Tensor, weights: Tensor | None) -> None:
    total, choices = torch.zeros_like(out, dtype=torch.float32), by_pair.unflatten(0, (len(out), -1))
    for choice in range(choices.shape[1]):
        total += choices[:, choice] if weights is None else choices[:, choice] * weights[:, choice, None].float()
    out.copy_(total)


def layer(call: Layer, out: Tensor, preactivation: Tensor | None) -> None:
    x, experts, topk = call.x, len(call.gate_up), call.ids.shape[1]
    if call.ids.numel() == 0:
        out.zero_()
        return
    by_pair, hidden_dtype = x.new_zeros(call.ids.numel(), x.shape[1]), x.dtype
    if call.down_scale is not None:
        hidden_dtype = torch.bfloat16
    if preactivation is not None:
        preactivation.zero_()
    for expert, rows, pairs in _runs(call.ids, experts):
        sums = _linear(x[pairs // topk], call.gate_up[expert], *_of(expert, call.gate_up_scale, call.gate_up_bias))
        sums = halves(sums, 1, call.interleaved)
        if preactivation is not None:
            preactivation[rows] = sums
        hidden = activated(activation_of(call), sums)[0].to(hidden_dtype)
        by_pair[pairs] = _linear(hidden, call.down[expert], *_of(expert, call.down_scale, call.down_bias)).to(x.dtype)
    _combine(by_pair, out, torch.where((call.ids >= 0) & (call.ids < experts), call.weights, 0))


def layer_backward(
    call: LayerBackward,
    of_x: Tensor | None,
    of_gate_up: Tensor | None,
    of_down: Tensor | None,
    of_weights: Tensor,
    of_bias: Tensor | None,
) -> None:
    x, topk = call.x, call.ids.shape[1]
    by_pair = x.new_zeros(call.ids.numel(), x.shape[1])
    for result in of_x, of_gate_up, of_down, of_weights, of_bias:
        if result is not None:
            result.zero_()
    for expert, rows, pairs in _runs(call.ids, len(call.gate_up)):
        gradient, weights = call.gradient[pairs // topk].float(), call.weights.flatten()[pairs, None].float()
        hidden, derivatives = activated(activation_of(call), call.preactivation[rows])
        of_hidden = gradient @ call.down[expert].float()
        of_weights.view(-1)[pairs] = (of_hidden * hidden).sum(1)
        of_pre = derivatives * (weights * of_hidden)[:, None]
        of_pre = (of_pre.mT if call.interleaved else of_pre).flatten(1)
        by_pair[pairs] = (of_pre @ call.gate_up[expert].float()).to(x.dtype)
        if of_gate_up is not None:
            of_gate_up[expert] += of_pre.T @ x[pairs // topk].float()
        if of_down is not None:
            of_down[expert] += gradient.T @ (weights * hidden)
        if of_bias is not None:
            of_bias[expert] += of_pre.sum(0)
    if of_x is not None and by_pair.numel():
        _combine(by_pair, of_x, None)


def gated(call: Gated, out: Tensor, preactivation: Tensor | None) -> None:
    for first in range(0, len(out), _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        sums = halves(_linear(call.x[rows], call.gate_up, call.gate_up_scale, call.bias), 1, call.interleaved)
        out[rows] = activated(activation_of(call), sums)[0]
        if preactivation is not None:
            preactivation[rows] = sums


def gated_backward(call: GatedBackward, result: Tensor) -> None:
    for first in range(0, len(result), _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        result[rows] = activated(activation_of(call), call.preactivation[rows])[1] * call.gradient[rows, None]
