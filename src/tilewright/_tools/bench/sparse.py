"""Sparse MLA prefill, at the sizes that FlashMLA times and at those that it wastes."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._tools.bench.rig import FLASH_MLA, Rig
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, require_finite, spread

_SCALE = 0.5
FEWEST_FLASH_MLA_HEADS = 64  # its users pad fewer heads to this


def attend_to_rows(q: Tensor, rows: Tensor, scale: float, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """MLA's `out` and `lse` in float32, from a query's heads and its rows. Both may have an axis of queries."""
    scores = q.float() @ rows.float().mT * scale
    lse = scores.logsumexp(-1)
    total = lse if sink is None else lse.logaddexp(sink)
    return (scores - total[..., None]).exp() @ rows[..., :HEAD_DIM_V].float(), lse


def sparse(rig: Rig, s_q: int, s_kv: int, topk: int, h: int, d: int) -> Contest:
    padded_heads = max(h, FEWEST_FLASH_MLA_HEADS)
    padded_q, kv = rig.randn(s_q, padded_heads, d) / 10, rig.randn(s_kv, 1, d) / 10
    indices = torch.rand(s_q, s_kv, device=rig.device).topk(topk).indices.int().unsqueeze(1)
    padded_sink = rig.randn(padded_heads, dtype=torch.float32)
    q, sink = padded_q[:, :h].contiguous(), padded_sink[:h]
    calls = rig.each(FLASH_MLA, "flash_mla_sparse_fwd", q, kv, indices, _SCALE, attn_sink=sink)
    if "flashmla" in calls:
        function = rig.real(FLASH_MLA).flash_mla_sparse_fwd
        calls["flashmla"] = partial(function, padded_q, kv, indices, _SCALE, attn_sink=padded_sink, use_legacy=True)

    def sample(call: Callable[[], Any]) -> Samples:
        out, *others = call()
        require_finite([out])
        queries = spread(s_q, 16)
        right, lse = attend_to_rows(q[queries], kv[indices[queries, 0].long(), 0], _SCALE, sink)
        yield out[queries], right
        if others:
            yield others[1][queries], lse

    adapters: dict[str, Any] = {"flashmla": lambda results: [results[0][:, :h]]}
    return Contest(2 * s_q * topk * h * (d + HEAD_DIM_V), calls, sample, q.dtype, adapters)


def sparse_sizes(s_q: int, s_kv: int, topk: int, h: int, d: int) -> Sizes:
    return {"s_q": s_q, "s_kv": s_kv, "topk": topk, "h": h, "d": d}


def _family(fixed: list[Sizes], fewest_queries: int, most_queries: int, heads: list[int]) -> Family:
    def draw(rng: random.Random) -> Sizes:
        s_q, s_kv = between(rng, fewest_queries, most_queries), between(rng, 8192, 131072)
        return sparse_sizes(s_q, s_kv, between(rng, 512, 2048, 128), rng.choice(heads), rng.choice([512, 576]))

    return Family(sparse, fixed, draw)


_PREFILL = [
    *(sparse_sizes(4096, s_kv, 2048, 128, 576) for s_kv in (8192, 32768, 65536, 98304, 131072)),
    *(
        sparse_sizes(4096, s_kv, topk, h, 512)
        for h, topk in [(64, 512), (128, 1024)]
        for s_kv in (8192, 32768, 49152, 65536)
    ),
]

FAMILIES = {
    "sparse": _family(_PREFILL, 1024, 8192, [64, 128]),
    "sparse_few_heads": _family([sparse_sizes(4096, 32768, 2048, h, 576) for h in (16, 32)], 1024, 8192, [8, 16, 32]),
    "sparse_few_queries": _family([sparse_sizes(s_q, 32768, 2048, 128, 576) for s_q in (1, 16)], 1, 24, [64, 128]),
}
