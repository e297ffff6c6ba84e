"""Sparse attention in plain PyTorch: the form for devices without kernels, and the tests' reference."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright._ops.mla.call import Call

CHUNK_ELEMENTS = 1 << 22  # the queries of one pass gather about this many


def gathered(call: Call, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some queries at a time: their indices, which slots are dead, and the keys. Nothing if there can be no keys."""
    (queries, heads, size), rows, topk = call.q.shape, call.kv.shape[0], call.indices.shape[2]
    slots = torch.arange(topk, device=call.q.device)
    step = max(1, CHUNK_ELEMENTS // max(topk * (size + heads) + heads * size, 1))
    for start in range(0, queries if rows and topk else 0, step):
        chunk = slice(start, start + step)
        chosen = call.indices[chunk, 0].long()
        dead = (chosen < 0) | (chosen >= rows)
        if call.lengths is not None:
            dead |= slots >= call.lengths[chunk, None]
        # A dead slot holds zeros: a weight of 0 would not cancel a NaN.
        yield chunk, chosen, dead, call.kv[chosen.masked_fill(dead, 0), 0].masked_fill_(dead[..., None], 0).to(dtype)


def reference(call: Call, out: Tensor, max_logits: Tensor, lse: Tensor) -> None:
    """Fills the three results. The arithmetic is done in the dtype of `lse`."""
    q, scale, sink = call.q, call.scale, call.sink
    out.zero_()
    max_logits.fill_(-math.inf)
    lse.fill_(math.inf)
    for chunk, _, dead, keys in gathered(call, lse.dtype):
        logits = (q[chunk].to(lse.dtype) @ keys.mT).mul_(scale).masked_fill_(dead[:, None], -math.inf)
        top = logits.amax(-1)
        empty = top == -math.inf
        weights = logits.sub_(top.masked_fill(empty, 0)[..., None]).exp_()
        total = weights.sum(-1)
        divisor = total if sink is None else total + (sink - top).exp()
        out[chunk] = weights @ keys[..., : out.shape[-1]] / divisor.masked_fill(empty, 1)[..., None]
        max_logits[chunk] = top
        lse[chunk] = (top + total.log()).masked_fill_(empty, math.inf)
    if call.base_2:
        max_logits /= math.log(2)
        lse /= math.log(2)
