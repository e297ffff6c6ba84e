"""The dense and grouped GEMMs: DeepSeek-V3's layers, as in DeepGEMM's own tests."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._tools.bench.rig import BF16, DEEP_GEMM, FP32, Calls, Rig
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, require_finite, spread, uneven

_MASKED_ROWS = 4096


def checked_gemms(
    calls: Calls,
    gemms: Sequence[tuple[Tensor, Tensor, Tensor]],
    accumulate: bool = False,
    returning: Sequence[str] = (),
) -> Contest:
    """Calls that set d = a @ b.T, or add that to d, for each (a, b, d) of `gemms`.

    The peers in `returning` allocate their results: one with the rows of all, or a list whose entries may be padded.
    """
    outs = [d for *_, d in gemms]

    def deliver(results: Any) -> None:
        parts = results.split([len(d) for d in outs]) if isinstance(results, Tensor) else results
        for d, part in zip(outs, parts, strict=True):
            d.copy_(part[: len(d)])

    def sample(call: Callable[[], Any]) -> Samples:
        expected = []
        for a, b, d in gemms:
            rows, columns = spread(len(a), 32), spread(len(b), 256)
            reference = a[rows].float() @ b[columns].float().T
            if accumulate:
                reference += d[rows][:, columns]
            else:
                d.fill_(torch.nan)
            expected.append((d, rows, columns, reference))
        call()
        require_finite(outs)
        return [(d[rows][:, columns], reference) for d, rows, columns, reference in expected]

    flops = sum(2 * a.numel() * len(b) for a, b, _ in gemms)
    return Contest(flops, calls, sample, outs[0].dtype, dict.fromkeys(returning, deliver))


def dense(rig: Rig, m: int, n: int, k: int, layout: str, out: torch.dtype, accumulate: bool) -> Contest:
    a = rig.randn(m, k) if layout[0] == "n" else rig.randn(k, m).T
    b = rig.randn(n, k) if layout[1] == "t" else rig.randn(k, n).T
    d = rig.randn(m, n, dtype=out)
    c = d if accumulate else None
    calls = rig.each(DEEP_GEMM, "bf16_gemm_nt", a, b, d, c=c, compiled_dims="nk")
    if library := rig.cublaslt():
        calls["cublas"] = partial(library.cublaslt_gemm_nt, a, b, d, c=c)
    if out == BF16:
        calls["torch"] = partial(torch.mm, a, b.T, out=d)
    else:
        rig.omit("`torch.mm` is timed only on results in bfloat16.", "torch")
    return checked_gemms(calls, [(a, b, d)], accumulate)


def m_contiguous(rig: Rig, groups: int, mean_m: int, n: int, k: int) -> Contest:
    sizes = uneven(mean_m, groups, 128)
    a, b, d = rig.randn(sum(sizes), k), rig.randn(groups, n, k), rig.randn(sum(sizes), n)
    labels = rig.ints(range(groups)).repeat_interleave(rig.ints(sizes))
    gemms = list(zip(a.split(sizes), b, d.split(sizes), strict=True))
    calls: Calls = {
        "torch": partial(torch._grouped_mm, a, b.mT, offs=rig.ints(sizes).cumsum(0, dtype=torch.int32)),
        "cublas_loop": lambda: [torch.mm(rows, weights.T, out=out) for rows, weights, out in gemms],
    }
    calls |= rig.each(DEEP_GEMM, "m_grouped_bf16_gemm_nt_contiguous", a, b, d, labels)
    return checked_gemms(calls, gemms, returning=["torch"])


def m_masked(rig: Rig, groups: int, mean_m: int, n: int, k: int) -> Contest:
    sizes = uneven(mean_m, groups)
    a, b, d = rig.randn(groups, _MASKED_ROWS, k), rig.randn(groups, n, k), rig.randn(groups, _MASKED_ROWS, n)
    counts = rig.ints(sizes)
    gemms = [(a[g, :size], b[g], d[g, :size]) for g, size in enumerate(sizes)]
    packed = torch.cat([rows for rows, *_ in gemms])  # PyTorch has no masked form
    calls: Calls = {"torch": partial(torch._grouped_mm, packed, b.mT, offs=counts.cumsum(0, dtype=torch.int32))}
    calls |= rig.each(DEEP_GEMM, "m_grouped_bf16_gemm_nt_masked", a, b, d, counts, mean_m)
    return checked_gemms(calls, gemms, returning=["torch"])


def k_grouped(rig: Rig, groups: int, m: int, n: int, mean_k: int) -> Contest:
    ks = uneven(mean_k, groups, 128)
    a, b, d = rig.randn(sum(ks), m), rig.randn(sum(ks), n), rig.randn(groups, m, n, dtype=FP32)
    runs = list(zip(a.split(ks), b.split(ks), d, strict=True))
    calls = rig.each(DEEP_GEMM, "k_grouped_bf16_gemm_tn_contiguous", a, b, d, ks, rig.ints(ks), d)
    if library := rig.cublaslt():
        calls["cublas_loop"] = lambda: [library.cublaslt_gemm_tn(x, y, out, c=out) for x, y, out in runs]
    return checked_gemms(calls, [(x.T, y.T, out) for x, y, out in runs], accumulate=True)


_LAYERS = [
    (2112, 7168, BF16),
    (576, 7168, BF16),
    (24576, 1536, BF16),
    (32768, 512, BF16),
    (7168, 16384, BF16),
    (4096, 7168, BF16),
    (7168, 2048, BF16),
    (256, 7168, FP32),
    (129280, 7168, FP32),
]
_EXPERTS = [(6144, 7168), (7168, 3072), (4096, 4096), (4096, 2048)]


def _dense(m: int, n: int, k: int, layout: str, out: torch.dtype, accumulate: bool = False) -> Sizes:
    return {"m": m, "n": n, "k": k, "layout": layout, "out": out, "accumulate": accumulate}


def _draw_layer(rng: random.Random) -> tuple[int, int]:
    return between(rng, 512, 32768, 64), between(rng, 512, 16384, 128)


def _forward(m: int, fewest: int, most: int) -> Family:
    def draw(rng: random.Random) -> Sizes:
        return _dense(between(rng, fewest, most), *_draw_layer(rng), "nt", rng.choices([BF16, FP32], [7, 2])[0])

    return Family(dense, [_dense(m, n, k, "nt", out) for n, k, out in _LAYERS], draw)


def _gradients(tokens: int, n: int, k: int) -> list[Sizes]:
    """A layer's gradients: of its input, and of its weights both accumulated in FP32 and not."""
    return [_dense(tokens, k, n, "nn", BF16), _dense(n, tokens, k, "tn", FP32, True), _dense(n, tokens, k, "tn", BF16)]


def _experts(build: Callable[..., Contest], fixed: list[tuple[int, int]], fewest: int, most: int) -> Family:
    def draw(rng: random.Random) -> Sizes:
        groups, mean_m = between(rng, 4, 32), between(rng, fewest, most)
        return {
            "groups": groups,
            "mean_m": mean_m,
            "n": between(rng, 2048, 8192, 256),
            "k": between(rng, 1024, 8192, 256),
        }

    return Family(build, [{"groups": g, "mean_m": m, "n": n, "k": k} for g, m in fixed for n, k in _EXPERTS], draw)


def _draw_k_grouped(rng: random.Random) -> Sizes:
    groups = between(rng, 4, 16)
    m, n = between(rng, 2048, 8192, 256), between(rng, 2048, 8192, 256)
    return {"groups": groups, "m": m, "n": n, "mean_k": between(rng, 16384, 49152) // groups}


FAMILIES = {
    "gemm_m1": _forward(1, 1, 8),
    "gemm_m128": _forward(128, 32, 256),
    "gemm_m4096": _forward(4096, 2048, 8192),
    "gemm_backward": Family(
        dense,
        [sizes for n, k, _ in _LAYERS for sizes in _gradients(4096, n, k)],
        lambda rng: rng.choice(_gradients(between(rng, 2048, 8192, 128), *_draw_layer(rng))),
    ),
    "grouped_contiguous": _experts(m_contiguous, [(4, 8192), (8, 4096)], 1024, 8192),
    "grouped_masked": _experts(m_masked, [(32, 192), (6, 1024), (32, 20), (6, 20)], 8, 1024),
    "grouped_k": Family(
        k_grouped,
        [
            {"groups": groups, "m": m, "n": n, "mean_k": mean_k}
            for groups, mean_k in [(4, 8192), (8, 4096), (16, 2048)]
            for m, n in [(4096, 7168), (7168, 2048)]
        ],
        _draw_k_grouped,
    ),
}
