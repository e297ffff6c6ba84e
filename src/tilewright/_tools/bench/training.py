"""Attention's backward pass, and attention under users' masks."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tilewright._ops.attention.api import attention
from tilewright._tools.bench.attention import FAST_BACKENDS, contest, pytorch_calls
from tilewright._tools.bench.rig import OURS, Calls, Rig
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, require_finite, spread


def _backward_of(forward: Callable[[], Tensor], inputs: list[Tensor], dout: Tensor) -> Callable[[], Any]:
    """The first call, which is not timed, runs the forward pass."""
    out = cache(forward)
    return lambda: torch.autograd.grad(out(), inputs, dout, retain_graph=True)


def backward(rig: Rig, b: int, h: int, h_kv: int, s: int, d: int, causal: bool) -> Contest:
    """The check samples dQ, but not in a causal sequence's first half, whose rows may nearly cancel."""
    inputs = q, k, v = [rig.randn(b, s, heads, d).requires_grad_() for heads in (h, h_kv, h_kv)]
    dout = rig.randn(b, s, h, d)
    calls: Calls = {OURS: _backward_of(partial(attention, q, k, v, causal=causal), inputs, dout)}
    for name, forward in pytorch_calls(FAST_BACKENDS, q, k, v, causal).items():
        calls[name] = _backward_of(forward, inputs, dout.transpose(1, 2))
    if fa4 := rig.flash_attention_4():
        calls["fa4"] = _backward_of(lambda: fa4.flash_attn_func(q, k, v, causal=causal)[0], inputs, dout)

    def sample(call: Callable[[], Any]) -> Samples:
        require_finite(gradients := call())
        first = s // 2 if causal else 0
        rows = first + torch.tensor(spread(s - first, 16), device=rig.device)
        is_hidden = (torch.arange(s, device=rig.device) > rows[:, None]) & causal
        for head in spread(h, 3):
            queries = q.detach()[0, rows, head].float().requires_grad_()
            keys, values = (x.detach()[0, :, head * h_kv // h].float() for x in (k, v))
            out = (queries @ keys.T * d**-0.5).masked_fill(is_hidden, -torch.inf).softmax(-1) @ values
            yield gradients[0][0, rows, head], torch.autograd.grad(out, queries, dout[0, rows, head].float())[0]

    return Contest(10 * b * h * d * s * s // (2 if causal else 1), calls, sample, torch.bfloat16)


def documents(rig: Rig, h: int, s: int, longest: int, d: int) -> Contest:
    """Causal documents in one sequence, as a `mask_mod` and its block mask."""
    rng, lengths = random.Random(s + longest), [0]
    while left := s - sum(lengths):
        lengths.append(min(left, between(rng, max(longest // 64, 1), longest)))
    owners = torch.repeat_interleave(rig.ints(lengths))

    def keeps(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (owners[query] == owners[key])

    (q, k, v), mask = rig.randn(3, 1, s, h, d), create_block_mask(keeps, None, None, s, s, rig.device)
    calls: Calls = {OURS: partial(attention, q, k, v, block_mask=mask)}
    if rig.device.type == "cuda":
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
        calls["torch_flex"] = partial(compiled, *(x.transpose(1, 2) for x in (q, k, v)), block_mask=mask)
    return contest(calls, q[0].split(lengths[1:]), k[0].split(lengths[1:]), v[0].split(lengths[1:]), causal=True)


def _backward_family(fixed: list[tuple[int, ...]], causal: bool) -> Family:
    def sizes(b: int, h: int, h_kv: int, s: int, d: int) -> Sizes:
        return {"b": b, "h": h, "h_kv": h_kv, "s": s, "d": d, "causal": causal}

    def draw(rng: random.Random) -> Sizes:
        s, h_kv = between(rng, 512, 16384), rng.choice([4, 8])
        return sizes(
            max(between(rng, 8192, 32768) // s, 1), h_kv * rng.choice([1, 2, 4]), h_kv, s, rng.choice([64, 128])
        )

    return Family(backward, [sizes(*each) for each in fixed], draw)


def _draw_documents(rng: random.Random) -> Sizes:
    return {"h": rng.choice([16, 32]), "s": between(rng, 4096, 16384), "longest": between(rng, 1024, 8192), "d": 128}


FAMILIES = {
    "backward": _backward_family([(2, 24, 24, 4608, 128), (1, 12, 12, 32760, 128), (32, 16, 16, 1024, 64)], False),
    "backward_causal": _backward_family([(32, 16, 16, 1024, 64), (1, 32, 8, 8192, 128), (1, 16, 2, 8192, 256)], True),
    "flex_documents": Family(documents, [{"h": 32, "s": 16384, "longest": 8192, "d": 128}], _draw_documents),
}
