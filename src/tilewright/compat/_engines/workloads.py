"""For each kind of layer, calls on meta tensors that take every kernel which any step of a server can.

Dense attention over pages has `warmup.serving`. The parameters are named as there.
"""

from functools import partial
from itertools import product
from typing import Any

import torch

import tilewright as tw
from tilewright._ir.integers import cdiv
from tilewright._kernels.mla.sparse import sparse_kernel
from tilewright._ops import route, warmup
from tilewright._ops.gemm import heuristics
from tilewright._ops.gemm.launch import gemm_kernel
from tilewright._ops.indexer.heuristics import SHORTEST_PART
from tilewright._ops.mla.heuristics import CONFIGS
from tilewright._ops.warmup import BF16, E4M3
from tilewright._runtime.kernel import collect, kernel_for

_empty = partial(torch.empty, device="meta")
_ints = partial(_empty, dtype=torch.int32)

_PROMPTS = 1, 4, 32, 512
_QUERIES = 1, 16, 17, 64, 65, 128, 200, 400, 8192  # of one prompt
_KEYS = 1, 200, 1000, 8192
_TOKENS = sorted({round(2 ** (step / 4)) for step in range(69)})  # up to 131,072


def _sms() -> int:
    return route.sm_count(torch.device("meta"))


def linear(n: int, k: int, dtype: torch.dtype, bias: bool = False, fp8: bool = False) -> None:
    """All row counts share a short list of kernels, which is quicker to read than to find by trying them."""
    x, weight = (_empty(rows, k, dtype=E4M3 if fp8 else dtype) for rows in (2, n))
    scales = {"a_scale": _empty(2, cdiv(k, 128)), "b_scale": _empty(cdiv(k, 128), cdiv(n, 128))} if fp8 else {}
    add = _empty(n, dtype=dtype) if bias else None
    (kernel,) = warmup.kernels_for([lambda: tw.matmul(x, weight.T, add=add, out_dtype=dtype, **scales)])
    assert kernel._recipe is not None
    kind = kernel._recipe[1]._replace(tiling=heuristics.UNTILED)
    collect([gemm_kernel(config) for config in heuristics.shortlist(kind, n, k, _sms()).configs])


def packed_prompts(h: int, d: int, d_v: int, dtype: torch.dtype, batch_invariant: bool) -> None:
    """MLA's prefill: packed queries over packed keys, either their own or a chunk of their context."""
    for prompts, queries in product(_PROMPTS, _QUERIES):
        q, starts = _empty(prompts * queries, h, d, dtype=dtype), _ints(prompts + 1)
        for keys, hint in product({queries, *_KEYS}, {queries, prompts * queries} if queries <= 64 else {queries}):
            k, v = (_empty(prompts * keys, h, size, dtype=dtype) for size in (d, d_v))
            tw.attention(q, k, v, q_starts=starts, k_starts=starts, max_q_length=hint, batch_invariant=batch_invariant)


def sparse_attention(d: int) -> None:
    """The count of queries and their heads choose among all these."""
    collect([kernel_for(sparse_kernel, d, config) for config in CONFIGS])


def packed_sparse_attention(d: int, token_bytes: int) -> None:
    cache = _empty(1, 64, 1, token_bytes, dtype=torch.uint8)
    tw.sparse_attention(_empty(1, 64, d, dtype=BF16), cache, _ints(1, 1, 8192), scale=1.0)


def index_scores(h: int, d: int, page: int, drafts: int, dtype: torch.dtype) -> None:
    """`drafts` is the most queries of a decoding sequence."""
    for queries in range(1, 18):
        warmup.index_scores(queries, h, d, dtype=dtype)
    for queries in range(1, drafts + 1):
        warmup.index_scores(queries, h, d, page, dtype)


def top_indices(width: int) -> None:
    """`width` is the most keys of a sequence."""
    for rows, parts in product((1, _sms() + 1), (1, 2, 4, 8)):
        warmup.top_indices(rows, min(parts * SHORTEST_PART, width))


def moe(
    experts: int, topk: int, d: int, f: int, dtype: torch.dtype, fp8: bool, bias: torch.dtype | None, **options: Any
) -> None:
    """For int32 ids and float32 weights. `options` are those of the activation."""
    matrices = {"gate_up": (2 * f, d), "down": (d, f)}
    for name, (n, k) in matrices.items():
        options[name] = _empty(experts, n, k, dtype=E4M3 if fp8 else dtype)
        options[f"{name}_scale"] = _empty(experts, cdiv(n, 128), cdiv(k, 128)) if fp8 else None
        options[f"{name}_bias"] = _empty(experts, n, dtype=bias) if bias else None
    for tokens in _TOKENS:
        tw.moe(_empty(tokens, d, dtype=dtype), ids=_ints(tokens, topk), weights=_empty(tokens, topk), **options)


def gated_linear(tokens: int, d: int, f: int, dtype: torch.dtype) -> None:
    """For at least so many `tokens`."""
    for count in tokens, *(count for count in _TOKENS if count > tokens):
        tw.gated_linear(_empty(count, d, dtype=dtype), _empty(2 * f, d, dtype=dtype))
