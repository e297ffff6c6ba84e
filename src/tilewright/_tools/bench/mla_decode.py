"""MLA decoding as DeepSeek's models are served: dense over pages, and sparse over a packed FP8 cache."""

import random
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._ops.mla_decode import reference
from tilewright._ops.mla_decode.call import Store
from tilewright._tools.bench.rig import FLASH_ATTENTION, FLASH_MLA, OURS, Calls, Rig
from tilewright._tools.bench.sparse import FEWEST_FLASH_MLA_HEADS, attend_to_rows
from tilewright._tools.bench.workload import (
    Contest,
    Family,
    Samples,
    Sizes,
    between,
    first,
    require_finite,
    spread,
    uneven,
)

_PAGE, _WINDOW_PAGE = 64, 256
_DISTINCT_TOKENS = 1 << 16  # a larger packed cache repeats its pages
_DEVIATION = 0.1  # of queries and keys, as in the benchmarks of FlashMLA


def _flash_mla(rig: Rig, q: Tensor, padded_q: Tensor, *paged: Tensor | None, **options: Any) -> Calls:
    """The peer's first call fills its schedule, and the timed ones use that again, as a server's layers do."""

    def bound(module: ModuleType, queries: Tensor) -> Callable[[], Any]:
        arguments = queries, *paged, HEAD_DIM_V, module.get_mla_metadata()[0]
        return partial(module.flash_mla_with_kvcache, *arguments, **options, use_legacy=True)

    calls = {OURS: bound(rig.ours(FLASH_MLA), q)}
    if peer := rig.real(FLASH_MLA):
        calls["flashmla"] = bound(peer, padded_q)
    return calls


def _contest(flops: int, calls: Calls, q: Tensor, right: Callable[[int, int], tuple[Tensor, Tensor]]) -> Contest:
    """Of the peers' results, the output is checked, without its padded heads."""
    b, s_q, h, _ = q.shape

    def sample(call: Callable[[], Any]) -> Samples:
        out, *lse = results = call()
        require_finite(results)
        for batch, token in (divmod(query, s_q) for query in spread(b * s_q, 16)):
            found = out[batch, token], *(x[batch, :, token] for x in lse)
            yield from zip(found, right(batch, token), strict=False)

    adapters = dict.fromkeys(calls.keys() - {OURS}, lambda results: [first(results)[:, :, :h]])
    return Contest(flops, calls, sample, q.dtype, adapters)


def dense(rig: Rig, b: int, s_q: int, h: int, mean_kv: int) -> Contest:
    sizes = uneven(mean_kv, b) if b > 1 else [mean_kv]
    counts, lengths = [cdiv(size, _PAGE) for size in sizes], rig.ints(sizes)
    table = rig.page_table(counts)
    q, keys = rig.randn(b, s_q, h, 576).mul_(_DEVIATION), rig.randn(sum(counts), _PAGE, 1, 576).mul_(_DEVIATION)
    calls = _flash_mla(rig, q, q, keys, table, lengths, causal=True)
    if fa3 := rig.real(FLASH_ATTENTION):  # its wheel has no pages, so it gets the easier cache
        flat = keys[table.long()].flatten(1, 2)[:, : max(sizes)].contiguous()
        rotary = q[..., HEAD_DIM_V:], flat[..., HEAD_DIM_V:]
        options = {"qv": q[..., :HEAD_DIM_V], "cache_seqlens": lengths, "causal": True}
        call = partial(fa3.flash_attn_with_kvcache, *rotary, flat[..., :HEAD_DIM_V], **options)
        shape = b, s_q, max(sizes), h, 1, 64
        plan = cache(lambda: fa3.get_scheduler_metadata(*shape, lengths, headdim_v=HEAD_DIM_V, causal=True))
        calls |= {"fa3_unpaged": call, "fa3_unpaged_planned": lambda: call(scheduler_metadata=plan())}

    def right(batch: int, token: int) -> tuple[Tensor, Tensor]:
        rows = keys[table[batch].long()].flatten(0, 2)[: sizes[batch] - s_q + token + 1]
        return attend_to_rows(q[batch, token], rows, q.shape[-1] ** -0.5)

    return _contest(2 * sum(sizes) * s_q * h * (576 + HEAD_DIM_V), calls, q, right)


def _packed_cache(rig: Rig, tokens: int, page: int, d: int) -> Tensor:
    """With its pages padded to whole rows of 576 bytes at d=512, as FlashMLA asks."""
    size, pages = 656 if d == 576 else 584, cdiv(tokens, page)
    pitch, distinct = page * size if d == 576 else round_up(page * size, 576), min(pages, _DISTINCT_TOKENS // page)

    def as_cache(memory: Tensor) -> Tensor:
        return memory[:, : page * size].view(-1, page, 1, size)

    some = torch.zeros(distinct, pitch, dtype=torch.uint8, device=rig.device)
    rows = rig.randn(distinct * page, d).mul_(_DEVIATION)
    reference.store(Store(rows, as_cache(some), torch.arange(len(rows), device=rig.device)))
    return as_cache(some.repeat(cdiv(pages, distinct), 1)[:pages])


def sparse(rig: Rig, b: int, s_q: int, h: int, d: int, topk: int, window: int = 0, s_kv: int = 16384) -> Contest:
    """A window is a second cache, and comes with a sink, as in DeepSeek-V4."""

    def part(count: int, among: int, page: int) -> tuple[Tensor, Tensor]:
        rows = torch.rand(b, s_q, among, device=rig.device).topk(count).indices
        starts = among * torch.arange(b, device=rig.device).view(b, 1, 1)
        return _packed_cache(rig, b * max(among, page), page, d), (rows + starts).int()

    padded_q = rig.randn(b, s_q, max(h, FEWEST_FLASH_MLA_HEADS), d).mul_(_DEVIATION)
    q, parts, sink = padded_q[:, :, :h].contiguous(), [part(topk, s_kv, _PAGE)], None
    options: dict[str, Any] = {"is_fp8_kvcache": True}
    if window:
        parts.insert(0, part(window, window + s_q, _WINDOW_PAGE))
        options |= {"extra_k_cache": parts[1][0], "extra_indices_in_kvcache": parts[1][1]}
        options["attn_sink"] = rig.randn(padded_q.shape[2], dtype=torch.float32)
        sink = options["attn_sink"][:h]
    calls = _flash_mla(rig, q, padded_q, parts[0][0], None, None, indices=parts[0][1], **options)
    calls[OURS] = partial(calls[OURS], attn_sink=sink)  # type: ignore[call-arg]  # without the padding's

    def right(batch: int, token: int) -> tuple[Tensor, Tensor]:
        keys = [reference.unpacked(packed, indices[batch, token].long()) for packed, indices in parts]
        return attend_to_rows(q[batch, token], torch.cat(keys), d**-0.5, sink)

    return _contest(2 * b * s_q * (topk + window) * h * (d + HEAD_DIM_V), calls, q, right)


def _dense_sizes(b: int, s_q: int, h: int, mean_kv: int) -> Sizes:
    return {"b": b, "s_q": s_q, "h": h, "mean_kv": mean_kv}


def _sparse_sizes(b: int, s_q: int, h: int, d: int, topk: int, window: int = 0) -> Sizes:
    return {"b": b, "s_q": s_q, "h": h, "d": d, "topk": topk, "window": window}


def _draw_dense(rng: random.Random) -> Sizes:
    b, h = between(rng, 1, 256), rng.choice([8, 16, 32, 64, 128])
    return _dense_sizes(b, rng.choice([1, 1, 2, 4]), h, between(rng, 512, min(131072, (1 << 20) // b)))


def _draw_sparse(rng: random.Random) -> Sizes:
    model = rng.choice([(576, 2048, 0), (512, 512, 128), (512, 1024, 128)])
    return _sparse_sizes(between(rng, 1, 256), rng.choice([1, 2, 3]), rng.choice([8, 16, 32, 64, 128]), *model)


_DENSE = (128, 1, 128, 4096), (64, 2, 128, 8192), (128, 1, 16, 4096), (8, 1, 64, 2048), (1, 1, 16, 65536)
_V32 = [_sparse_sizes(b, s_q, h, 576, 2048) for b, s_q, h in ((128, 2, 128), (2, 2, 128), (64, 1, 16))]
_V4 = [_sparse_sizes(b, 2, h, 512, topk, 128) for b, h, topk in ((64, 64, 512), (128, 128, 1024))]

FAMILIES = {
    "mla_decode": Family(dense, [_dense_sizes(*sizes) for sizes in _DENSE], _draw_dense),
    "mla_sparse_decode": Family(sparse, _V32 + _V4, _draw_sparse),
}
