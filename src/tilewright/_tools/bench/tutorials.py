"""The tutorials' plain kernels, which show what the inferred level gives an author."""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewright._tools.bench import attention
from tilewright._tools.bench.rig import FLASH_ATTENTION, FP16, OURS, Calls, Rig
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, require_finite, spread
from tilewright._tools.examples import example


def _by_rows(flops: int, calls: Calls, x: Tensor, reference: Callable[[Tensor], Tensor]) -> Contest:
    """Calls in which each row of the result follows from that row of `x`."""

    def sample(call: Callable[[], Tensor]) -> Samples:
        out, rows = call(), spread(len(x), 32)
        require_finite([out])
        return [(out[rows], reference(x[rows].float()))]

    return Contest(flops, calls, sample, FP16)


def gemm(rig: Rig, m: int, n: int, k: int) -> Contest:
    a, b = rig.randn(m, k, dtype=FP16), rig.randn(k, n, dtype=FP16)
    calls: Calls = {OURS: partial(example("3_gemm")["matmul"], a, b), "torch": partial(torch.mm, a, b)}
    return _by_rows(2 * m * n * k, calls, a, lambda rows: rows @ b.float())


def flash_attention(rig: Rig, b: int, h: int, s: int, d: int, causal: bool) -> Contest:
    q, k, v = (rig.randn(b, s, h, d) for _ in range(3))
    calls = attention.pytorch_calls(attention.FAST_BACKENDS, q, k, v, causal)
    calls |= rig.each(FLASH_ATTENTION, "flash_attn_func", q, k, v, causal=causal)
    calls[OURS] = partial(example("4_flash_attention")["attention"], q, k, v, causal)
    return attention.contest(calls, q.unbind(), k.unbind(), v.unbind(), causal)


def softmax(rig: Rig, m: int, n: int) -> Contest:
    x = rig.randn(m, n, dtype=FP16)
    calls: Calls = {OURS: partial(example("2_softmax")["softmax"], x), "torch": partial(torch.softmax, x, -1)}
    return _by_rows(5 * m * n, calls, x, lambda rows: rows.softmax(-1))


def rms_norm(rig: Rig, m: int, n: int) -> Contest:
    x, weight = rig.randn(m, n, dtype=FP16), rig.randn(n, dtype=FP16)
    norm = partial(torch.nn.functional.rms_norm, normalized_shape=[n], eps=1e-6)
    calls: Calls = {
        OURS: partial(example("2_softmax")["rms_norm"], x, weight),
        "torch": partial(norm, x, weight=weight),
    }
    return _by_rows(4 * m * n, calls, x, partial(norm, weight=weight.float()))


def _draw_attention(rng: random.Random) -> Sizes:
    s = between(rng, 1024, 8192)
    return {"b": 16384 // s, "h": 16, "s": s, "d": rng.choice([64, 128]), "causal": rng.random() < 0.5}


def _draw_rows(rng: random.Random) -> Sizes:
    return {"m": between(rng, 1024, 16384), "n": between(rng, 2048, 16384, 256)}


FAMILIES = {
    "tutorial_gemm": Family(
        gemm, [dict.fromkeys("mnk", 4096)], lambda rng: {name: between(rng, 2048, 8192, 64) for name in "mnk"}
    ),
    "tutorial_attention": Family(
        flash_attention, [{"b": 4, "h": 16, "s": 4096, "d": 128, "causal": x} for x in (False, True)], _draw_attention
    ),
    "tutorial_softmax": Family(softmax, [{"m": 4096, "n": 8192}], _draw_rows),
    "tutorial_rms_norm": Family(rms_norm, [{"m": 4096, "n": 8192}], _draw_rows),
}
