"""FP8 GEMMs, casts and batched products: DeepSeek-V3's layers, as a server calls DeepGEMM on them."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright._ops.quantize.api import quantize
from tilewright._tools.bench.gemm import checked_gemms
from tilewright._tools.bench.rig import BF16, DEEP_GEMM, FP8, FP32, OURS, Rig, compiled
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, spread, uneven

Pair = tuple[Tensor, Tensor]  # values and scales
_MASKED_ROWS = 1024
_UP, _DOWN = (4096, 7168), (7168, 2048)  # an expert's two layers
_LAYERS = [(2112, 7168), (24576, 1536), (7168, 16384), _DOWN]


def _operand(rig: Rig, *shape: int, rows: int = 1) -> tuple[Pair, Tensor]:
    """A pair with a scale for so many rows, and what it stands for. Powers of two make that exact in bfloat16."""
    values, scales = quantize(rig.randn(*shape), block=(rows, 128), power_of_two=True)
    each = scales.to(BF16).repeat_interleave(rows, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
    return (values, scales), values.to(BF16) * each


def _in_fours(values: Tensor, scales: Tensor) -> Pair:
    """cuBLASLt takes rows in fours, and their scales column by column. Padding them is not timed."""
    spare = 0, 0, 0, -len(values) % 4
    scales = pad(scales, spare, value=1.0)
    return pad(values.view(torch.uint8), spare).view(values.dtype), scales.new_empty(scales.T.shape).T.copy_(scales)


def _scaled_mm(a: Pair, b: Pair, out_dtype: torch.dtype = BF16) -> Tensor:
    return torch._scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=out_dtype)


def _cublas_loop(rows: Iterable[Pair], matrices: Iterable[Pair]) -> Callable[[], list[Tensor]]:
    """One call for each group, with sizes that the host knows."""
    operands = [(_in_fours(*a), b) for a, b in zip(rows, matrices, strict=True)]
    return lambda: [_scaled_mm(a, b) for a, b in operands]


def _unstacked(pair: Pair) -> list[Pair]:
    return list(zip(*pair, strict=True))


def dense(rig: Rig, m: int, n: int, k: int) -> Contest:
    (a, left), (b, right), d = _operand(rig, m, k), _operand(rig, n, k, rows=128), rig.randn(m, n)
    calls = rig.each(DEEP_GEMM, "fp8_gemm_nt", a, b, d, compiled_dims="nk") | {"cublas": _cublas_loop([a], [b])}
    return checked_gemms(calls, [(left, right, d)], returning=["cublas"])


def weight_gradient(rig: Rig, groups: int, m: int, n: int, mean_k: int) -> Contest:
    ks, d = uneven(mean_k, groups, 128) if groups > 1 else [mean_k], rig.randn(groups, m, n, dtype=FP32)
    (a, left), (b, right) = (zip(*(_operand(rig, rows, k) for k in ks), strict=True) for rows in (m, n))
    if groups == 1:
        out = d[0]
        calls = rig.each(DEEP_GEMM, "fp8_gemm_nt", a[0], b[0], out, c=out, recipe=(1, 1, 128), compiled_dims="mn")
    else:
        calls = rig.each(DEEP_GEMM, "k_grouped_fp8_gemm_nt_contiguous", _joined(a), _joined(b), d, ks, rig.ints(ks), d)
    # PyTorch has no way to pass cuBLASLt a matrix to add.
    calls["cublas_add"] = lambda: [z.add_(_scaled_mm(x, y, FP32)) for x, y, z in zip(a, b, d, strict=True)]
    contest = checked_gemms(calls, list(zip(left, right, d, strict=True)), accumulate=True)
    contest.precision = BF16  # the 8-bit tensor cores do not sum in full float32
    return contest


def _joined(pairs: Sequence[Pair]) -> Pair:
    values = torch.cat([x.view(torch.uint8).flatten() for x, _ in pairs]).view(FP8)
    return values, torch.cat([scales.T for _, scales in pairs]).T


def m_contiguous(rig: Rig, groups: int, mean_m: int, n: int, k: int) -> Contest:
    sizes = uneven(mean_m, groups, 128)
    (a, left), (b, right) = _operand(rig, sum(sizes), k), _operand(rig, groups, n, k, rows=128)
    d, labels = rig.randn(sum(sizes), n), rig.ints(range(groups)).repeat_interleave(rig.ints(sizes))
    calls = rig.each(DEEP_GEMM, "m_grouped_fp8_gemm_nt_contiguous", a, b, d, labels)
    calls["cublas_loop"] = _cublas_loop(zip(a[0].split(sizes), a[1].split(sizes), strict=True), _unstacked(b))
    gemms = list(zip(left.split(sizes), right, d.split(sizes), strict=True))
    return checked_gemms(calls, gemms, returning=["cublas_loop"])


def m_masked(rig: Rig, groups: int, mean_m: int, n: int, k: int) -> Contest:
    sizes, d = uneven(mean_m, groups), rig.randn(groups, _MASKED_ROWS, n)
    (a, left), (b, right) = _operand(rig, groups, _MASKED_ROWS, k), _operand(rig, groups, n, k, rows=128)
    calls = rig.each(DEEP_GEMM, "fp8_m_grouped_gemm_nt_masked", a, b, d, rig.ints(sizes), mean_m)
    rows = [(a[0][g, :size], a[1][g, :size]) for g, size in enumerate(sizes)]
    calls["cublas_loop"] = _cublas_loop(rows, _unstacked(b))
    gemms = [(left[g, :size], right[g], d[g, :size]) for g, size in enumerate(sizes)]
    return checked_gemms(calls, gemms, returning=["cublas_loop"])


def cast_rows(x: Tensor) -> Pair:
    runs = x.float().unflatten(1, (-1, 128))
    scales = runs.abs().amax(2).clamp_min(1e-4) / 448
    return (runs / scales[..., None]).to(FP8).flatten(1), scales


def cast(rig: Rig, m: int, k: int) -> Contest:
    x = rig.randn(m, k)
    calls = rig.each(DEEP_GEMM, "per_token_cast_to_fp8", x, False) | {OURS: partial(quantize, x)}
    if rig.device.type == "cuda":
        calls["torch_compiled"] = partial(compiled(cast_rows), x)
    if vllm := rig.vllm("model_executor.layers.quantization.utils.fp8_utils"):
        calls["vllm"] = partial(vllm.per_token_group_quant_fp8, x, 128, use_ue8m0=False)

    def sample(call: Callable[[], Any]) -> Samples:
        (values, scales), rows = call(), spread(m, 64)
        return [(values.float()[rows] * scales[rows].repeat_interleave(128, 1), x[rows].float())]

    return Contest(m * k, calls, sample, FP8)


def einsum(rig: Rig, expr: str, b: int, h: int, r: int, d: int) -> Contest:
    sums_r = expr == "bhr,hdr->bhd"
    x, y, z = rig.randn(b, h, r if sums_r else d), rig.randn(h, d, r), rig.randn(b, h, d if sums_r else r)
    left, right, out = x.transpose(0, 1), y if sums_r else y.mT, z.transpose(0, 1)
    calls = rig.each(DEEP_GEMM, "einsum", expr, x, y, z) | {"torch": partial(torch.bmm, left, right.mT, out=out)}
    if library := rig.optional(DEEP_GEMM.module, "cublas", DEEP_GEMM.advice):
        calls["cublas"] = partial(library.einsum, expr, x, y, z, use_cublaslt=True)
    return checked_gemms(calls, list(zip(left, right, out, strict=True)))


def fp8_einsum(rig: Rig, b: int, h: int, r: int, d: int) -> Contest:
    (x, left), (y, right), z = _operand(rig, h, b, r), _operand(rig, h, d, r, rows=128), rig.randn(b, h, d)
    calls = rig.each(DEEP_GEMM, "fp8_einsum", "bhr,hdr->bhd", tuple(part.transpose(0, 1) for part in x), y, z)
    calls["cublas_loop"] = _cublas_loop(_unstacked(x), _unstacked(y))
    return checked_gemms(calls, list(zip(left, right, z.transpose(0, 1), strict=True)), returning=["cublas_loop"])


def _draw_layer(rng: random.Random, narrowest: int = 512, widest: int = 32768) -> Sizes:
    return {"n": between(rng, narrowest, widest, 128), "k": between(rng, 1024, min(widest, 16384), 512)}


def _forward(m: int, fewest: int, most: int) -> Family:
    fixed = [{"m": m, "n": n, "k": k} for n, k in _LAYERS]
    return Family(dense, fixed, lambda rng: {"m": between(rng, fewest, most), **_draw_layer(rng)})


def _experts(build: Callable[..., Contest], fixed: list[tuple[int, ...]], fewest: int, most: int) -> Family:
    def draw(rng: random.Random) -> Sizes:
        return {"groups": between(rng, 4, 32), "mean_m": between(rng, fewest, most), **_draw_layer(rng, 2048, 8192)}

    return Family(build, [dict(zip(("groups", "mean_m", "n", "k"), sizes, strict=True)) for sizes in fixed], draw)


def _draw_gradient(rng: random.Random) -> Sizes:
    m, n, mean_k = (between(rng, 2048, 8192, 256) for _ in range(3))
    return {"groups": rng.choice([1, 1, 8]), "m": m, "n": n, "mean_k": mean_k}


_EXPRESSIONS = "bhr,hdr->bhd", "bhd,hdr->bhr"
FAMILIES = {
    "fp8_m1": _forward(1, 1, 8),
    "fp8_m128": _forward(128, 32, 256),
    "fp8_m4096": _forward(4096, 2048, 8192),
    "fp8_wgrad": Family(
        weight_gradient,
        [{"groups": groups, "m": m, "n": n, "mean_k": 4096} for groups, (m, n) in [(1, _UP), (1, _DOWN), (8, _DOWN)]],
        _draw_gradient,
    ),
    "fp8_contiguous": _experts(m_contiguous, [(8, 4096, *_UP), (8, 4096, *_DOWN), (32, 256, *_UP)], 256, 4096),
    "fp8_masked": _experts(m_masked, [(32, 20, *_UP), (16, 64, *_DOWN), (4, 256, *_UP)], 8, 512),
    "fp8_cast": Family(
        cast,
        [{"m": m, "k": 7168} for m in (128, 4096)],
        lambda rng: {"m": between(rng, 32, 8192), "k": between(rng, 2048, 16384, 128)},
    ),
    "einsum": Family(
        einsum,
        [{"expr": expr, "b": 128, "h": 128, "r": 512, "d": 128} for expr in _EXPRESSIONS],
        lambda rng: {"expr": rng.choice(_EXPRESSIONS), "b": between(rng, 4, 4096), "h": 128, "r": 512, "d": 128},
    ),
    "einsum_fp8": Family(
        fp8_einsum,
        [{"b": b, "h": 8, "r": 4096, "d": 1024} for b in (32, 4096)],
        lambda rng: {"b": 4 * between(rng, 1, 2048), "h": 8, "r": 4096, "d": 1024},
    ),
}
