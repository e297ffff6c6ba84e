"""Attention as serving engines call it: packed queries over shuffled pages, with decoding and prompts in one step."""

import random
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._tools.bench.attention import sample_sequence
from tilewright._tools.bench.rig import BF16, FLASH_ATTENTION, FP8, OURS, Calls, Rig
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

_MOST_DRAWN_ELEMENTS = 1 << 29  # of the decoding sequences' keys


class Step(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    page_table: Tensor
    q_starts: Tensor
    k_lengths: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def _calls(rig: Rig, step: Step) -> Calls:
    q, k, v, table = step[:4]
    queries = {"cu_seqlens_q": step.q_starts, "max_seqlen_q": step.max_seqlen_q, "causal": True}
    calls: Calls = {}
    if ours := rig.ours(FLASH_ATTENTION):
        calls[OURS] = partial(
            ours.flash_attn_with_kvcache, q, k, v, page_table=table, cache_seqlens=step.k_lengths, **queries
        )
    if fa3 := rig.real(FLASH_ATTENTION):  # its wheel has no pages, so it gets the easier cache
        unpaged = (pages[table.long()].flatten(1, 2) for pages in (k, v))
        calls["fa3_unpaged"] = partial(
            fa3.flash_attn_with_kvcache, q, *unpaged, cache_seqlens=step.k_lengths, **queries
        )
    sequences = queries | {"seqused_k": step.k_lengths, "max_seqlen_k": step.max_seqlen_k}
    if q.dtype != BF16:
        rig.omit("It is called on 16-bit attention alone.", "fa4")
    elif fa4 := rig.flash_attention_4():
        calls["fa4"] = partial(fa4.flash_attn_varlen_func, q, k, v, page_table=table, **sequences)
    if vllm := rig.vllm("vllm_flash_attn"):  # its build of FlashAttention-3, which takes pages
        paged = partial(vllm.flash_attn_varlen_func, q, k, v, block_table=table, fa_version=3, **sequences)
        plan = cache(partial(_vllm_plan, vllm, step))  # all layers share it, so the first, untimed call makes it
        calls |= {"vllm": paged, "vllm_planned": lambda: paged(scheduler_metadata=plan())}
    return calls


def _vllm_plan(vllm: ModuleType, step: Step) -> Any:
    (_, heads, head_dim), (_, page, kv_heads, _) = step.q.shape, step.k.shape
    sizes = len(step.k_lengths), step.max_seqlen_q, step.max_seqlen_k, heads, kv_heads, head_dim
    return vllm.get_scheduler_metadata(
        *sizes, step.k_lengths, step.q.dtype, cu_seqlens_q=step.q_starts, page_size=page, causal=True
    )


def engine_step(
    rig: Rig,
    h: int,
    h_kv: int,
    d: int,
    page: int,
    decodes: int,
    context: int,
    drafts: int = 1,
    prompts: int = 0,
    chunk: int = 0,
    prefix: int = 0,
    dtype: torch.dtype = BF16,
) -> Contest:
    """`decodes` sequences of about `context` tokens bring `drafts` queries each, and `prompts` bring about `chunk`
    behind `prefix` cached tokens."""
    rng = random.Random(decodes + chunk)
    chunks = uneven(chunk, prompts) if prompts > 1 else [chunk] * prompts
    q_lengths = [drafts] * decodes + chunks
    k_lengths = [int(context * rng.uniform(0.2, 1.8)) for _ in range(decodes)] + [prefix + each for each in chunks]
    page_counts = [cdiv(length, page) for length in k_lengths]
    table = rig.page_table(page_counts)
    q = rig.randn(sum(q_lengths), h, d).to(dtype)
    k, v = rig.randn(sum(page_counts), 2, page, h_kv, d).to(dtype).unbind(1)
    starts = rig.ints(accumulate(q_lengths, initial=0))
    step = Step(q, k, v, table, starts, rig.ints(k_lengths), max(q_lengths), max(k_lengths))

    def sample(call: Callable[[], Any]) -> Samples:
        out = first(call())
        require_finite([out])
        outs, queries = out.split(q_lengths), q.split(q_lengths)
        for i in spread(len(outs), 6):
            keys, values = (pages[table[i].long()].flatten(0, 1)[: k_lengths[i]] for pages in (k, v))
            yield from sample_sequence(outs[i], queries[i], keys, values, causal=True)

    pairs = sum(new * total - new * (new - 1) // 2 for new, total in zip(q_lengths, k_lengths, strict=True))
    return Contest(4 * h * d * pairs, _calls(rig, step), sample, dtype)


def _heads(h: int, h_kv: int, d: int) -> Sizes:
    return {"h": h, "h_kv": h_kv, "d": d}


def _decoding(heads: Sizes, page: int, decodes: int, context: int, drafts: int) -> Sizes:
    return heads | {"page": page, "decodes": decodes, "context": context, "drafts": drafts}


def _mixed(heads: Sizes, page: int, decodes: int, prompts: int, chunk: int, prefix: int, context: int = 4096) -> Sizes:
    decoding = {"page": page, "decodes": decodes, "context": context}
    return heads | decoding | {"prompts": prompts, "chunk": chunk, "prefix": prefix}


def _draw_heads(rng: random.Random) -> Sizes:
    """One GPU's share of a model's heads."""
    d = rng.choices([64, 128, 256], [1, 4, 1])[0]
    h_kv = rng.choice([1, 2, 4] if d == 256 else [1, 2, 4, 8, 8])
    return _heads(h_kv * rng.choice([4, 5, 6, 7, 8]), h_kv, d)


def _draw_context(rng: random.Random, heads: Sizes, decodes: int) -> int:
    return between(rng, 1024, min(32768, _MOST_DRAWN_ELEMENTS // (decodes * heads["h_kv"] * heads["d"])))


def _draw_decoding(rng: random.Random) -> Sizes:
    heads, decodes = _draw_heads(rng), between(rng, 8, 256)
    context, drafts = _draw_context(rng, heads, decodes), rng.choice([1, 1, 1, 2, 3, 4])
    return _decoding(heads, rng.choice([16, 32, 64, 128]), decodes, context, drafts)


def _draw_mixed(rng: random.Random, page: int | None = None) -> Sizes:
    """The prompts share the step's budget of tokens."""
    heads, decodes, prompts = _draw_heads(rng), between(rng, 8, 128), between(rng, 1, 6)
    chunk, prefix = between(rng, 1024, 8192) // prompts, rng.choice([0, between(rng, 512, 32768 // prompts)])
    page = page or rng.choice([16, 32, 64, 128])
    return _mixed(heads, page, decodes, prompts, chunk, prefix, _draw_context(rng, heads, decodes))


def _on_cache(page: int, dtype: torch.dtype) -> Family:
    """Decoding alone, prompts alone and both, on one kind of cache."""

    def draw(rng: random.Random) -> Sizes:
        no_prompts, no_decodes = {"prompts": 0, "chunk": 0, "prefix": 0}, {"decodes": 0}
        return _draw_mixed(rng, page) | rng.choice([no_prompts, no_prompts, no_decodes, {}]) | {"dtype": dtype}

    steps = (8, 0, 0, 0), (64, 0, 0, 0), (0, 4, 1024, 4096), (31, 1, 4096, 0)
    return Family(engine_step, [_mixed(_LLAMA_8B, page, *step) | {"dtype": dtype} for step in steps], draw)


_LLAMA_8B, _EIGHTH_OF_LLAMA_70B = _heads(32, 8, 128), _heads(8, 1, 128)
_GPT_OSS, _QWEN3_NEXT = _heads(64, 8, 64), _heads(16, 2, 256)

FAMILIES = {
    "engine_decode": Family(
        engine_step,
        [
            _decoding(_LLAMA_8B, page=16, decodes=24, context=4096, drafts=1),
            _decoding(_LLAMA_8B, page=64, decodes=256, context=1024, drafts=1),
            _decoding(_LLAMA_8B, page=16, decodes=32, context=8192, drafts=4),
            _decoding(_EIGHTH_OF_LLAMA_70B, page=64, decodes=64, context=16384, drafts=1),
            _decoding(_GPT_OSS, page=16, decodes=128, context=2048, drafts=1),
            _decoding(_QWEN3_NEXT, page=64, decodes=8, context=32768, drafts=2),
        ],
        _draw_decoding,
    ),
    "engine_mixed": Family(
        engine_step,
        [
            _mixed(_LLAMA_8B, page=64, decodes=15, prompts=1, chunk=2048, prefix=0),
            _mixed(_LLAMA_8B, page=16, decodes=63, prompts=1, chunk=8192, prefix=0),
            _mixed(_LLAMA_8B, page=16, decodes=100, prompts=6, chunk=300, prefix=2000),
            _mixed(_EIGHTH_OF_LLAMA_70B, page=64, decodes=48, prompts=1, chunk=2048, prefix=30000),
            _mixed(_GPT_OSS, page=16, decodes=64, prompts=2, chunk=2048, prefix=0),
        ],
        _draw_mixed,
    ),
    "engine_page1": _on_cache(1, BF16),
    "engine_fp8": _on_cache(64, FP8),
}
