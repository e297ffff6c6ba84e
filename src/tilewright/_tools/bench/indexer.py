"""DeepSeek's lightning indexer: its scores in prefill and in decoding, and the choice of the best."""

import random
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._ops.indexer.api import top_indices
from tilewright._ops.indexer.call import unpack
from tilewright._tools.bench.rig import BF16, DEEP_GEMM, FP8, FP32, OURS, Calls, Rig
from tilewright._tools.bench.workload import (
    Contest,
    Family,
    Samples,
    Sizes,
    WrongResult,
    between,
    require_finite,
    spread,
    uneven,
)

_HEAD_DIM, _PAGE = 128, 64
_LONGEST_CONTEXT = 163840  # DeepSeek-V3.2's, which is the width of an engine's scores
_DISTINCT_PAGES = 1024
_PRECISION = BF16  # the reference has the same float8 inputs, but the tensor cores truncate their sums


def _keys(rig: Rig, count: int) -> tuple[Tensor, Tensor]:
    keys = rig.randn(count, _HEAD_DIM, dtype=FP32)
    scales = keys.abs().amax(1) / torch.finfo(FP8).max
    return (keys / scales[:, None]).to(FP8), scales


def _scores(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """Of one query."""
    return ((q.float() @ keys.float().T).relu() * weights[:, None]).sum(0) * scales


def _require_written(out: Tensor, ends: Tensor) -> None:
    require_finite([out.masked_fill(torch.arange(out.shape[1], device=out.device) >= ends.view(-1, 1), 0)])


def prefill(rig: Rig, s_q: int, s_kv: int, h: int) -> Contest:
    """The last `s_q` tokens of one causal sequence."""
    q, weights = rig.randn(s_q, h, _HEAD_DIM).to(FP8), rig.randn(s_q, h, dtype=FP32)
    (keys, scales), lengths = _keys(rig, s_kv), range(s_kv - s_q + 1, s_kv + 1)
    starts, ends = rig.ints([0] * s_q), rig.ints(lengths)
    calls = rig.each(DEEP_GEMM, "fp8_mqa_logits", q, (keys, scales), weights, starts, ends, clean_logits=False)

    def sample(call: Callable[[], Any]) -> Samples:
        _require_written(out := call(), ends)
        for row in spread(s_q, 16):
            seen = slice(lengths[row])
            yield out[row, seen], _scores(q[row], weights[row], keys[seen], scales[seen])

    return Contest(2 * sum(lengths) * h * _HEAD_DIM, calls, sample, _PRECISION)


def _paged_cache(rig: Rig, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """A cache, and a table of its shuffled pages."""
    counts = [cdiv(length, _PAGE) for length in lengths]
    distinct, order = min(sum(counts), _DISTINCT_PAGES), random.Random(0).sample(range(sum(counts)), sum(counts))
    pages = torch.cat([x.view(torch.uint8).view(distinct, -1) for x in _keys(rig, distinct * _PAGE)], 1)
    rows = [order[end - n : end] + [0] * (max(counts) - n) for n, end in zip(counts, accumulate(counts), strict=True)]
    held = pages[torch.arange(len(order), device=rig.device) % distinct].view(len(order), _PAGE, 1, -1)
    return held, torch.stack([rig.ints(row) for row in rows])


def paged(rig: Rig, b: int, s_q: int, mean_kv: int, h: int) -> Contest:
    lengths = uneven(mean_kv, b) if b > 1 else [mean_kv]
    (pages, table), width = _paged_cache(rig, lengths), max(_LONGEST_CONTEXT, *lengths)
    q, weights = rig.randn(b, s_q, h, _HEAD_DIM).to(FP8), rig.randn(b * s_q, h, dtype=FP32)
    ends = rig.ints(length - s_q + 1 + query for length in lengths for query in range(s_q)).view(b, s_q)

    def call_of(library: ModuleType) -> Callable[[], Any]:
        """A server makes the schedule once for all layers, so it is not timed."""
        schedule = cache(lambda: library.get_paged_mqa_logits_metadata(ends, _PAGE, library.get_num_sms()))
        score = partial(library.fp8_paged_mqa_logits, q, pages, weights, ends, table, clean_logits=False)
        return lambda: score(schedule(), width)

    libraries = {DEEP_GEMM.peer: rig.real(DEEP_GEMM), OURS: rig.ours(DEEP_GEMM)}
    calls = {name: call_of(library) for name, library in libraries.items() if library}

    def sample(call: Callable[[], Any]) -> Samples:
        _require_written(out := call(), ends)
        for row in spread(b * s_q, 16):
            keys, scales = unpack(pages[table[row // s_q]])
            scores = _scores(q.flatten(0, 1)[row], weights[row], keys.flatten(0, 1), scales.flatten())
            seen = slice(int(ends.flatten()[row]))
            yield out[row, seen], scores[seen]

    return Contest(2 * sum(lengths) * s_q * h * _HEAD_DIM, calls, sample, _PRECISION)


def top_k(rig: Rig, rows: int, s_kv: int, topk: int) -> Contest:
    """Full rows, since `torch.topk` takes no lengths. vLLM's kernel is the one that it uses in prefill."""
    scores = rig.randn(rows, s_kv, dtype=FP32)
    calls: Calls = {"torch": partial(torch.topk, scores, topk, sorted=False), OURS: partial(top_indices, scores, topk)}
    adapters: dict[str, Any] = {"torch": lambda result: result.indices}
    if vllm := rig.vllm("_custom_ops"):
        starts, ends = rig.ints([0] * rows), rig.ints([s_kv] * rows)
        out = ends.new_zeros(rows, topk)
        calls["vllm"] = lambda: vllm.top_k_per_row_prefill(scores, starts, ends, out, rows, s_kv, 1, topk)
        adapters["vllm"] = lambda _: out

    def sample(call: Callable[[], Any]) -> Samples:
        """No tolerance applies, so this compares all rows itself."""
        found = scores.gather(1, call().long().clamp(0, s_kv - 1)).sort(descending=True).values
        if not torch.equal(found, scores.topk(topk).values):
            raise WrongResult("a row differs from the values of torch.topk")
        return []

    return Contest(rows * s_kv, calls, sample, scores.dtype, adapters)


def _draw_prefill(rng: random.Random) -> Sizes:
    s_q = between(rng, 256, 8192)
    return {"s_q": s_q, "s_kv": between(rng, s_q, 65536, 4) + 4, "h": rng.choice([32, 64])}


def _draw_paged(rng: random.Random) -> Sizes:
    b = between(rng, 1, 256)
    return {"b": b, "s_q": rng.choice([1, 2]), "mean_kv": between(rng, 4096, min(131072, (1 << 23) // b)), "h": 64}


def _draw_top_k(rng: random.Random) -> Sizes:
    rows = between(rng, 1, 4096)
    s_kv = between(rng, 4096, min(131072, (1 << 27) // rows), _PAGE)
    return {"rows": rows, "s_kv": s_kv, "topk": rng.choice([512, 1024, 2048])}


_PREFILL = (4096, 4096, 64), (4096, 32768, 64), (2048, 65536, 32)
_PAGED = (1, 1, 131072), (64, 1, 8192), (128, 2, 32768)
_TOP_K = (1, 131072), (128, 32768), (4096, 32768)

FAMILIES = {
    "indexer_prefill": Family(prefill, [{"s_q": q, "s_kv": kv, "h": h} for q, kv, h in _PREFILL], _draw_prefill),
    "indexer_paged": Family(paged, [{"b": b, "s_q": q, "mean_kv": kv, "h": 64} for b, q, kv in _PAGED], _draw_paged),
    "indexer_topk": Family(top_k, [{"rows": rows, "s_kv": kv, "topk": 2048} for rows, kv in _TOP_K], _draw_top_k),
}
