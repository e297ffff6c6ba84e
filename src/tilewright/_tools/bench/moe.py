"""Whole layers of experts, from the router's choices to the summed output."""

import random
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilewright._ops.moe.api import moe
from tilewright._ops.quantize.api import quantize
from tilewright._tools.bench.fp8 import cast_rows
from tilewright._tools.bench.rig import DEEP_GEMM, OURS, Calls, Rig, compiled
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, spread

_QWEN3_30B = {"experts": 128, "topk": 8, "d": 2048, "f": 768}
_MIXTRAL = {"experts": 8, "topk": 2, "d": 4096, "f": 14336}
_OLMOE = {"experts": 64, "topk": 8, "d": 2048, "f": 1024}
_DECODING = [(1, _QWEN3_30B), (64, _QWEN3_30B), (16, _MIXTRAL)]
_PREFILL = [(8192, _QWEN3_30B), (2048, _OLMOE), (4096, _MIXTRAL)]
_ALIGNMENT = 128  # of DeepGEMM's groups


def sorted_experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As Transformers' `grouped_mm` goes: a sort, a gather, two grouped products and a weighted sum."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, 1)
    rows = torch._grouped_mm(silu(gate) * up, down.mT, offs=ends)
    return (rows[order.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def layer_in_float32(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero().unbind(1)
        gate, up = (x[tokens].float() @ gate_up[expert].detach().float().T).chunk(2, 1)
        rows = (silu(gate) * up) @ down[expert].detach().float().T
        total = total.index_add(0, tokens, rows * weights[tokens, choices, None])
    return total


def _choices(rig: Rig, tokens: int, experts: int, topk: int) -> tuple[Tensor, Tensor]:
    weights, ids = rig.randn(tokens, experts, dtype=torch.float32).softmax(1).topk(topk)
    return ids, weights


def _vllm(rig: Rig) -> Any:
    return rig.vllm("model_executor.layers.fused_moe.fused_moe")


def _sampler(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Callable[..., Samples]:
    rows = spread(len(x), 32)
    return lambda call: [(call()[rows], layer_in_float32(x[rows], gate_up, down, ids[rows], weights[rows]))]


def _layer(rig: Rig, tokens: int, experts: int, topk: int, d: int, f: int) -> tuple[list[Tensor], Calls]:
    """The tensors of a call, and the functions that take them."""
    matrices = rig.randn(experts, 2 * f, d).div_(d**0.5), rig.randn(experts, d, f).div_(f**0.5)
    layers: dict[str, Any] = {OURS: moe}
    if rig.device.type == "cuda":
        layers |= {"torch": sorted_experts, "torch_compiled": compiled(sorted_experts)}
    return [rig.randn(tokens, d), *matrices, *_choices(rig, tokens, experts, topk)], layers


def forward(rig: Rig, tokens: int, experts: int, topk: int, d: int, f: int) -> Contest:
    tensors, layers = _layer(rig, tokens, experts, topk, d, f)
    calls: Calls = {name: partial(layer, *tensors) for name, layer in layers.items()}
    if vllm := _vllm(rig):
        calls["vllm"] = partial(vllm.fused_experts_op, *tensors[:3], tensors[4], tensors[3].int())
    return Contest(6 * tokens * topk * d * f, calls, _sampler(*tensors), torch.bfloat16)


def training(rig: Rig, tokens: int, experts: int, topk: int, d: int, f: int) -> Contest:
    """The check samples the gradient of x, which has passed through both matrices twice."""
    tensors, layers = _layer(rig, tokens, experts, topk, d, f)
    x, gate_up, down, ids, weights = tensors
    leaves, rows = [leaf.requires_grad_() for leaf in (x, gate_up, down, weights)], spread(tokens, 8)

    def step(layer: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(*tensors), leaves, x.detach())

    def sample(call: Callable[[], Any]) -> Samples:
        some = x.detach()[rows].float().requires_grad_()
        result = layer_in_float32(some, gate_up, down, ids[rows], weights.detach()[rows])
        return [(call()[0][rows], torch.autograd.grad(result, some, some.detach())[0])]

    rig.omit("It has no backward pass.", "vllm")
    calls: Calls = {name: partial(step, layer) for name, layer in layers.items()}
    return Contest(18 * tokens * topk * d * f, calls, sample, torch.bfloat16)


def _padded_groups(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    """DeepGEMM's contiguous layout: quantised rows, their scales, their labels, and each pair's row."""
    chosen, order = ids.flatten().sort()
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device))
    spare = -bounds.diff() % _ALIGNMENT
    places = torch.arange(len(order), device=x.device) + (spare.cumsum(0) - spare)[chosen]
    room = len(order) // _ALIGNMENT * _ALIGNMENT + min(experts, len(order)) * _ALIGNMENT
    tokens = order.new_zeros(room).scatter(0, places, order // ids.shape[1])
    labels = order.new_full((room,), -1).scatter(0, places, chosen).int()
    values, scales = cast_rows(x)
    values = values.view(torch.uint8)[tokens].view(values.dtype)
    return values, scales.T[:, tokens].contiguous().T, labels, torch.empty_like(order).scatter(0, order, places)


def _activated_rows(sums: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = sums.chunk(2, 1)
    values, scales = cast_rows(silu(gate) * up)
    return values, scales.T.contiguous().T


def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (rows[places].view(*weights.shape, -1) * weights[..., None]).sum(1).to(rows.dtype)


def _on_deep_gemm(
    library: ModuleType, x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor
) -> Callable[[], Any]:
    """Its two grouped products, with all that lies around them compiled."""
    group, activate, combine = compiled(_padded_groups), compiled(_activated_rows), compiled(_weighted_sum)

    def layer() -> Tensor:
        values, scales, labels, places = group(x, ids, len(down[0]))
        sums, rows = (x.new_empty(len(labels), matrices.shape[1]) for matrices, _ in (gate_up, down))
        library.m_grouped_fp8_gemm_nt_contiguous((values, scales), gate_up, sums, labels)
        library.m_grouped_fp8_gemm_nt_contiguous(activate(sums), down, rows, labels)
        return combine(rows, places, weights)

    return layer


def in_fp8(rig: Rig, tokens: int, experts: int, topk: int, d: int, f: int) -> Contest:
    x, (ids, weights) = rig.randn(tokens, d), _choices(rig, tokens, experts, topk)
    wide = rig.randn(experts, 2 * f, d).div_(d**0.5), rig.randn(experts, d, f).div_(f**0.5)
    gate_up, down = (quantize(matrices, block=(128, 128)) for matrices in wide)
    tensors = x, gate_up[0], down[0]
    calls: Calls = {OURS: partial(moe, *tensors, ids, weights, gate_up_scale=gate_up[1], down_scale=down[1])}
    if vllm := _vllm(rig):
        options = {"use_fp8_w8a8": True, "w1_scale": gate_up[1], "w2_scale": down[1], "block_shape": [128, 128]}
        calls["vllm"] = partial(vllm.fused_experts_op, *tensors, weights, ids.int(), **options)
    if library := rig.real(DEEP_GEMM):
        calls["deepgemm"] = _on_deep_gemm(library, x, gate_up, down, ids, weights)
    return Contest(6 * tokens * topk * d * f, calls, _sampler(x, *wide, ids, weights), torch.float8_e4m3fn)


def _family(build: Callable[..., Contest], fixed: list[tuple[int, Sizes]], fewest: int, most: int) -> Family:
    def draw(rng: random.Random) -> Sizes:
        experts, d = between(rng, 8, 256, 8), between(rng, 1024, 7168, 256)
        f = between(rng, 384, max(min(2**29 // (experts * d), 14336), 384), 128)
        return {"tokens": between(rng, fewest, most), "experts": experts, "topk": between(rng, 2, 8), "d": d, "f": f}

    return Family(build, [{"tokens": tokens, **model} for tokens, model in fixed], draw)


FAMILIES = {
    "moe_decode": _family(forward, _DECODING, 1, 256),
    "moe_prefill": _family(forward, _PREFILL, 1024, 16384),
    "moe_train": _family(training, [(16384, _QWEN3_30B), (16384, _OLMOE)], 4096, 16384),
    "moe_fp8_decode": _family(in_fp8, _DECODING, 1, 256),
    "moe_fp8_prefill": _family(in_fp8, _PREFILL, 1024, 16384),
}
