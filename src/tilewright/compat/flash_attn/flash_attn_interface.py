"""The functions of FlashAttention-2. `max_seqlen` and `num_splits` are hints that we do not need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.call import Call
from tilewright._ops.errors import ArgumentError
from tilewright.compat import _flash
from tilewright.compat._hooks.drop_in import not_offered, replaces, since
from tilewright.compat.flash_attn._calls import NAMES, attend, packed
from tilewright.compat.flash_attn._passes import _flash_attn_backward as _flash_attn_backward
from tilewright.compat.flash_attn._passes import _flash_attn_forward as _flash_attn_forward
from tilewright.compat.flash_attn._passes import _flash_attn_varlen_backward as _flash_attn_varlen_backward
from tilewright.compat.flash_attn._passes import _flash_attn_varlen_forward as _flash_attn_varlen_forward
from tilewright.compat.flash_attn._weights import keys_per_block

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_KV_NAMES = NAMES | {"k": "kv", "v": "kv"}
_QKV_NAMES = NAMES | {"q": "qkv", "k": "qkv", "v": "qkv", "q_starts": "cu_seqlens", "k_starts": "cu_seqlens"}
_CACHE_NAMES = NAMES | _flash.CACHE_NAMES


@replaces
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, length, heads, size]. `return_attn_probs` gives (out, lse, dropout's weights)."""
    scores = _flash.scores(softmax_scale, causal, window_size, softcap)
    return attend((q, k, v, *scores), NAMES, dropout_p, alibi_slopes, deterministic, return_attn_probs)


@replaces
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with kv as [batch, length, 2, heads, size]."""
    scores = _flash.scores(softmax_scale, causal, window_size, softcap)
    k, v = _flash.unpack("kv", kv, 5, 2)
    return attend((q, k, v, *scores), _KV_NAMES, dropout_p, alibi_slopes, deterministic, return_attn_probs)


@replaces
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv as [batch, length, 3, heads, size]."""
    scores = _flash.scores(softmax_scale, causal, window_size, softcap)
    q, k, v = _flash.unpack("qkv", qkv, 5, 3)
    return attend((q, k, v, *scores), _QKV_NAMES, dropout_p, alibi_slopes, deterministic, return_attn_probs)


@replaces
@since("softcap")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed sequences [total, heads, size]. With `block_table`, k and v are pages."""
    scores = _flash.scores(softmax_scale, causal, window_size, softcap)
    sequences, longest = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table), (max_seqlen_q, max_seqlen_k)
    return attend(
        (q, k, v, *scores), NAMES, dropout_p, alibi_slopes, deterministic, return_attn_probs, longest, **sequences
    )


@replaces
@since("softcap")
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with kv as [total, 2, heads, size]."""
    k, v = _flash.unpack("kv", kv, 4, 2)
    operands = q, k, v, *_flash.scores(softmax_scale, causal, window_size, softcap)
    sequences, longest = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q), (max_seqlen_q, max_seqlen_k)
    return attend(operands, _KV_NAMES, dropout_p, alibi_slopes, deterministic, return_attn_probs, longest, **sequences)


@replaces
@since("softcap")
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with qkv as [total, 3, heads, size]."""
    q, k, v = _flash.unpack("qkv", qkv, 4, 3)
    operands = q, k, v, *_flash.scores(softmax_scale, causal, window_size, softcap)
    sequences = packed(_flash.required("cu_seqlens", cu_seqlens), cu_seqlens, max_seqlen)
    longest = max_seqlen, max_seqlen
    return attend(operands, _QKV_NAMES, dropout_p, alibi_slopes, deterministic, return_attn_probs, longest, **sequences)


@replaces
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v, if given, into the cache at `cache_seqlens`, and attends over the cache."""
    batch = _flash.leading_size("q", q)
    if cache_batch_idx is None and block_table is None and _flash.leading_size("k_cache", k_cache) > batch:
        if _flash.leading_size("v_cache", v_cache) != len(k_cache):
            raise ArgumentError("v_cache", f"must have {len(k_cache)} rows, as k_cache has, not {len(v_cache)}")
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]  # sized for a larger batch
    call = Call(
        q,
        k_cache,
        v_cache,
        *_flash.scores(softmax_scale, causal, window_size, softcap),
        return_lse=bool(return_softmax_lse),
        empty_lse=torch.inf,
        alibi_slopes=alibi_slopes,
        k_lengths=_flash.cache_lengths(cache_seqlens, batch, k_cache, block_table, k),
        k_padding=cache_leftpad,
        cache_rows=cache_batch_idx,
        page_table=block_table,
    )
    result = _flash.run_on_cache(call, _CACHE_NAMES, (k, v, None, rotary_cos, rotary_sin, None, rotary_interleaved))
    return result if return_softmax_lse else result[0]


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward
_get_block_size_n = keys_per_block
USE_TRITON_ROCM = False

__getattr__ = not_offered(__name__)
