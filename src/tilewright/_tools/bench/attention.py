"""Dense attention, as language, video and image models call it."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright._tools.bench.rig import BF16, FLASH_ATTENTION, FP8, FP16, Calls, Rig
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, first, require_finite, spread
from tilewright._tools.testbed import pytorch_attention

FAST_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}
_WIDE_BACKENDS = {"efficient": SDPBackend.EFFICIENT_ATTENTION}  # the only one for heads beyond 256
_NOT_CALLED = "The benchmark does not call it on this family."


def on_backend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return pytorch_attention(q, k, v, enable_gqa=q.size(2) != k.size(2), **options)


def pytorch_calls(backends: dict[str, SDPBackend], q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Calls:
    return {name: partial(on_backend, backend, q, k, v, is_causal=causal) for name, backend in backends.items()}


def sample_sequence(out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Samples:
    """Some rows of some heads, of tensors [length, heads, head_dim]. The queries are the sequence's last tokens."""
    length, heads, head_dim = q.shape
    rows = torch.tensor(spread(length, 32), device=out.device)
    is_later = torch.arange(len(k), device=out.device) > rows[:, None] + len(k) - length
    for head in spread(heads, 3):
        keys, values = (x[:, head * x.size(1) // heads].float() for x in (k, v))
        scores = q[:, head].float()[rows] @ keys.T * head_dim**-0.5
        if causal:
            scores.masked_fill_(is_later, -torch.inf)
        yield out[rows, head], scores.softmax(-1) @ values


def contest(calls: Calls, q: Sequence[Tensor], k: Sequence[Tensor], v: Sequence[Tensor], causal: bool) -> Contest:
    """Calls that attend within each sequence of `q`, `k` and `v`, which is [length, heads, head_dim]."""
    lengths, (_, heads, head_dim) = [len(queries) for queries in q], q[0].shape

    def sample(call: Callable[[], Any]) -> Samples:
        out = first(call())
        require_finite([out])
        outs = out.reshape(-1, heads, head_dim).split(lengths)
        for i in spread(len(q), 3):
            yield from sample_sequence(outs[i], q[i], k[i], v[i], causal)

    pairs = sum(length * len(keys) for length, keys in zip(lengths, k, strict=True))
    return Contest(4 * heads * head_dim * pairs // (2 if causal else 1), calls, sample, q[0].dtype)


def batched(
    rig: Rig, b: int, h: int, s_q: int, s_kv: int, d: int, causal: bool = False, dtype: torch.dtype = BF16
) -> Contest:
    q, k, v = (rig.randn(b, length, h, d).to(dtype) for length in (s_q, s_kv, s_kv))
    calls = rig.each(FLASH_ATTENTION, "flash_attn_func", q, k, v, causal=causal)
    if dtype == FP8:
        rig.omit("It is called on 16-bit attention alone.", *FAST_BACKENDS, "fa4")
    elif d > 256:
        calls |= pytorch_calls(_WIDE_BACKENDS, q, k, v, causal)
        rig.omit("It has no kernel for heads beyond 256.", *FAST_BACKENDS, "fa3", "fa4")
    else:
        calls |= pytorch_calls(FAST_BACKENDS, q, k, v, causal)
        if fa4 := rig.flash_attention_4():
            calls["fa4"] = partial(fa4.flash_attn_func, q, k, v, causal=causal)
    if dtype == FP16:
        rig.omit("Its wheel was built without float16.", "fa3")
    if d > 256 or dtype == FP16:
        calls.pop("fa3", None)
    elif "fa3" in calls and b * h < 8:  # with so few tiles a careful user lets it split the keys; 0 is its own guess
        calls |= {f"fa3_split{splits}": partial(calls["fa3"], num_splits=splits) for splits in (0, 4)}  # type: ignore[call-arg]
    return contest(calls, q.unbind(), k.unbind(), v.unbind(), causal)


def varlen(rig: Rig, b: int, h: int, longest: int, d: int, causal: bool) -> Contest:
    rng = random.Random(b * longest)
    lengths = [rng.randint(1, longest) for _ in range(b)]
    starts = rig.ints(accumulate(lengths, initial=0))
    q, k, v = rig.randn(sum(lengths), 3, h, d).unbind(1)
    calls = rig.each(
        FLASH_ATTENTION, "flash_attn_varlen_func", q, k, v, starts, starts, longest, longest, causal=causal
    )
    rig.omit(_NOT_CALLED, *FAST_BACKENDS, "fa4")
    return contest(calls, q.split(lengths), k.split(lengths), v.split(lengths), causal)


def decode(rig: Rig, b: int, h: int, h_kv: int, s_kv: int, d: int) -> Contest:
    """One new query for each sequence, against a full cache."""
    q, k, v = rig.randn(b, 1, h, d), rig.randn(b, s_kv, h_kv, d), rig.randn(b, s_kv, h_kv, d)
    calls = pytorch_calls(FAST_BACKENDS, q, k, v, causal=False)
    calls |= rig.each(FLASH_ATTENTION, "flash_attn_with_kvcache", q, k, v, cache_seqlens=rig.ints([s_kv] * b))
    rig.omit(_NOT_CALLED, "fa4")
    return contest(calls, q.unbind(), k.unbind(), v.unbind(), causal=False)


def spread_scores(
    rig: Rig, deviation: float, first_key: int, causal: bool, dtype: torch.dtype, s: int = 4096
) -> Contest:
    """Scores as trained models have them: with this deviation, and higher by `first_key` on the first key."""
    b, h, d = 2, 16, 128
    q, k, v = (rig.randn(b, s, h, d) for _ in range(3))
    q *= deviation
    if first_key:  # one column of the head carries the bias
        q[..., 0] = 8
        k[..., 0] = 0
        k[:, 0, :, 0] = first_key * d**0.5 / 8
    q, k, v = (x.to(dtype) for x in (q, k, v))
    calls = rig.each(FLASH_ATTENTION, "flash_attn_func", q, k, v, causal=causal)
    rig.omit(_NOT_CALLED, *FAST_BACKENDS, "fa4")
    return contest(calls, q.unbind(), k.unbind(), v.unbind(), causal)


def _square(b: int, h: int, s: int, d: int, **options: Any) -> Sizes:
    return {"b": b, "h": h, "s_q": s, "s_kv": s, "d": d, **options}


def _language(fixed: list[tuple[int, int, int]], shortest: int, longest: int, **options: Any) -> Family:
    """Self-attention with 16 heads at each (batch, length, head_dim). Drawn batches hold about as many tokens."""

    def draw(rng: random.Random) -> Sizes:
        s, tokens = between(rng, shortest, longest), between(rng, 4096, 16384)
        return _square(max(1, tokens // s), rng.choice([8, 12, 16, 24, 32]), s, rng.choice(fixed)[2], **options)

    return Family(batched, [_square(b, 16, s, d, **options) for b, s, d in fixed], draw)


def _draw_diffusion(rng: random.Random) -> Sizes:
    """A level of a U-Net, on an image of 48 to 96 latent pixels a side."""
    shrink, d = rng.choice([(1, 40), (2, 80), (4, 160), (8, 160)])
    height, width = (between(rng, 48, 96, 8) // shrink for _ in range(2))
    return _square(between(rng, 2, 32, 2), 8, height * width, d, dtype=FP16)


def _cross(b: int, h: int, s_q: int, s_kv: int, d: int) -> Sizes:
    return {"b": b, "h": h, "s_q": s_q, "s_kv": s_kv, "d": d, "dtype": FP16}


def _draw_cross(rng: random.Random) -> Sizes:
    b, h, s_q = between(rng, 1, 8), rng.choice([8, 10, 16, 20]), between(rng, 1024, 9216, 64)
    return _cross(b, h, s_q, rng.choice([64, 77, 77, 120, 154]), rng.choice([40, 64, 80, 160]))


def _varlen(b: int, h: int, longest: int, d: int, causal: bool) -> Sizes:
    return {"b": b, "h": h, "longest": longest, "d": d, "causal": causal}


def _draw_varlen(rng: random.Random) -> Sizes:
    longest = between(rng, 256, 8192)
    b = between(rng, 32768, 131072) // longest
    return _varlen(b, rng.choice([8, 12, 16, 32]), longest, rng.choice([64, 128]), rng.random() < 0.5)


def _decode(b: int, h: int, h_kv: int, s_kv: int) -> Sizes:
    return {"b": b, "h": h, "h_kv": h_kv, "s_kv": s_kv, "d": 128}


def _draw_decode(rng: random.Random) -> Sizes:
    b, h_kv = between(rng, 1, 128), rng.choice([4, 8])
    return _decode(b, h_kv * rng.choice([4, 5, 7, 8]), h_kv, between(rng, 1024, min(65536, 2**19 // b)))


def _spread(deviation: float, first_key: int, causal: bool, dtype: torch.dtype) -> Sizes:
    return {"deviation": deviation, "first_key": first_key, "causal": causal, "dtype": dtype}


def _draw_spread(rng: random.Random) -> Sizes:
    deviation, first_key = between(rng, 15, 120) / 10, rng.choice([0, rng.randint(6, 16)])
    return _spread(deviation, first_key, rng.random() < 0.5, rng.choice([BF16, FP8]))


_SPREADS = [(3, 0, False), (6, 0, True), (12, 0, False), (2, 14, True)]
_LENGTHS = [(16, 512), (8, 1024), (4, 2048), (2, 4096), (1, 32768)]
_CAUSAL_LENGTHS = [(8, 1024), (2, 4096), (1, 16384)]
_UNET_LEVELS = [(4096, 40), (1024, 80), (256, 160), (64, 160)]

FAMILIES = {
    "attention": _language([(b, s, d) for d in (64, 128, 256) for b, s in _LENGTHS], 512, 32768),
    "attention_d512": _language([(b, s, 512) for b, s in _LENGTHS], 512, 16384),
    "attention_causal": _language(
        [(b, s, d) for d in (64, 128, 256) for b, s in _CAUSAL_LENGTHS], 1024, 16384, causal=True
    ),
    "attention_diffusion": Family(
        batched, [_square(b, 8, s, d, dtype=FP16) for b in (2, 32) for s, d in _UNET_LEVELS], _draw_diffusion
    ),
    "attention_cross": Family(
        batched, [_cross(b, 16, s, 77, d) for d in (40, 80, 160) for b, s in [(1, 1024), (4, 4096)]], _draw_cross
    ),
    "attention_one_head": Family(
        batched,
        [_square(1, 1, s, 128) for s in (4000, 9001, 20011, 50000, 118888)],
        lambda rng: _square(1, 1, between(rng, 4000, 118888), 128),
    ),
    "attention_fp8": _language(
        [(16, 512, 64), (2, 4096, 128), (1, 16384, 128), (1, 16384, 256)], 512, 16384, dtype=FP8
    ),
    "attention_varlen": Family(
        varlen,
        [_varlen(128, 16, 384, 64, False), _varlen(32, 16, 2048, 128, False), _varlen(16, 16, 8192, 128, True)],
        _draw_varlen,
    ),
    "attention_decode": Family(
        decode,
        [_decode(b, h, 8, s) for b, h, s in [(1, 32, 4096), (1, 64, 65536), (16, 32, 8192), (128, 64, 2048)]],
        _draw_decode,
    ),
    "attention_spread": Family(
        spread_scores, [_spread(*scores, dtype) for dtype in (BF16, FP8) for scores in _SPREADS], _draw_spread
    ),
}
