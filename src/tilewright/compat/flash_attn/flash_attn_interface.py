"""The functions of FlashAttention-2. `max_seqlen`, `deterministic` and `num_splits` are hints that we do not need."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright._ops.attention.call import Call
from tilewright._ops.checks import check_tensor
from tilewright._ops.errors import ArgumentError
from tilewright.compat import _flash
from tilewright.compat._hooks.drop_in import NotOffered, not_offered, replaces, replaces_forward, since

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_NAMES = {
    "scale": "softmax_scale",
    "q_starts": "cu_seqlens_q",
    "k_starts": "cu_seqlens_k",
    "k_lengths": "seqused_k",
    "k_padding": "leftpad_k",
    "page_table": "block_table",
}
_KV_NAMES = _NAMES | {"k": "kv", "v": "kv"}
_QKV_NAMES = _NAMES | {"q": "qkv", "k": "qkv", "v": "qkv", "q_starts": "cu_seqlens", "k_starts": "cu_seqlens"}
_CACHE_NAMES = _NAMES | _flash.CACHE_NAMES


def _attend(
    operands: _flash.Operands,
    names: Mapping[str, str],
    dropout_p: float,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    **sequences: Any,
) -> Any:
    if dropout_p:
        raise NotOffered("dropout (dropout_p)")
    call = Call(*operands, return_lse=bool(return_lse), empty_lse=torch.inf, alibi_slopes=alibi_slopes, **sequences)
    out, lse = _flash.run(call, names)
    return (out, lse, out.new_empty(0)) if return_lse else out


def _packed(
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> dict[str, Any]:
    """The fields of a `Call` that describe packed sequences."""
    q_starts, k_starts = _flash.required("cu_seqlens_q", cu_seqlens_q), _flash.required("cu_seqlens_k", cu_seqlens_k)
    queries = {"q_starts": q_starts, "max_q_length": _flash.length_hint(max_seqlen_q)}
    if block_table is None:
        return queries | {"k_starts": k_starts, "k_lengths": seqused_k}
    # Paged keys are not packed: their prefix sums only give the lengths.
    if check_tensor("cu_seqlens_k", k_starts, (torch.int32,)).shape != q_starts.shape or k_starts.dim() != 1:
        raise ArgumentError("cu_seqlens_k", f"must have shape [batch + 1], not {list(k_starts.shape)}")
    lengths = k_starts.diff() if seqused_k is None else seqused_k
    return queries | {"k_lengths": lengths, "page_table": block_table}


@replaces_forward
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
    """Attention over [batch, length, heads, size]. `return_attn_probs` gives (out, lse, an empty tensor)."""
    scores = _flash.scores(softmax_scale, causal, window_size, softcap)
    return _attend((q, k, v, *scores), _NAMES, dropout_p, alibi_slopes, return_attn_probs)


@replaces_forward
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
    return _attend((q, k, v, *scores), _KV_NAMES, dropout_p, alibi_slopes, return_attn_probs)


@replaces_forward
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
    return _attend((q, k, v, *scores), _QKV_NAMES, dropout_p, alibi_slopes, return_attn_probs)


@replaces_forward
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
    sequences = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table)
    return _attend((q, k, v, *scores), _NAMES, dropout_p, alibi_slopes, return_attn_probs, **sequences)


@replaces_forward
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
    sequences = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q)
    return _attend(operands, _KV_NAMES, dropout_p, alibi_slopes, return_attn_probs, **sequences)


@replaces_forward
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
    sequences = _packed(_flash.required("cu_seqlens", cu_seqlens), cu_seqlens, max_seqlen)
    return _attend(operands, _QKV_NAMES, dropout_p, alibi_slopes, return_attn_probs, **sequences)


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


# The underscore functions are not marked: a real backward function needs the `lse` of its own forward.
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """Returns (out, lse, an empty tensor, the state of a dropout that did not happen)."""
    scores = _flash.scores(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    return *_attend((q, k, v, *scores), _NAMES, dropout_p, alibi_slopes, True), q.new_empty(2, dtype=torch.int64)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:
    """`_flash_attn_forward` for packed sequences."""
    if zero_tensors:
        raise NotOffered("zero_tensors")
    scores = _flash.scores(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    sequences = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table, seqused_k)
    results = _attend((q, k, v, *scores), _NAMES, dropout_p, alibi_slopes, True, k_padding=leftpad_k, **sequences)
    return *results, q.new_empty(2, dtype=torch.int64)


def _flash_attn_backward(*args: Any, **kwargs: Any) -> NoReturn:
    """Programs import this beside the forward function, even those that never train."""
    raise NotOffered("the backward pass of attention")


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_flash_attn_varlen_backward = _wrapped_flash_attn_backward = _wrapped_flash_attn_varlen_backward = _flash_attn_backward

__getattr__ = not_offered(__name__)
