"""The functions of FlashAttention-3, on our kernels.

`max_seqlen`, `num_splits`, `pack_gqa` and `scheduler_metadata` are hints that we do not need. `forks` are the keywords
that the serving engines' forks add: see `_flash3.with_forks`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.backward.call import Backward
from tilewright._ops.attention.call import Merge
from tilewright._ops.attention.checks import FLOATS
from tilewright._ops.attention.torch_ops import merge_op
from tilewright._ops.checks import as_integer, check_tensor
from tilewright._ops.errors import ArgumentError, renamed
from tilewright.compat import _flash, _flash3
from tilewright.compat._flash_backward import differentiate
from tilewright.compat._hooks.drop_in import LIBRARIES, not_offered, replaces, since

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
__version__ = LIBRARIES["flash_attn_interface"].version

_QKV_NAMES = _flash3.NAMES | {"q": "qkv", "k": "qkv", "v": "qkv"}
_FORWARD_NAMES = _flash3.NAMES | {
    "out": "out_",
    "new_k": "k_new",
    "new_v": "v_new",
    "k_padding": "leftpad_k",
    "cache_rows": "kv_batch_idx",
    "rotary_positions": "seqlens_rotary",
}


@replaces
@since("return_attn_probs")
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    **forks: Any,
) -> Any:
    """Attention over [batch, length, heads, size]. `return_attn_probs` gives (out, lse)."""
    scores = _flash.scores(softmax_scale, causal, window_size, softcap, attention_chunk or 0)
    call = _flash3.describe(
        (q, k, v, *scores),
        qv,
        (q_descale, k_descale, v_descale),
        sm_margin,
        return_attn_probs,
        None,
        s_aux,
        deterministic=_flash.determinism(deterministic),
    )
    return _flash3.run(_flash3.with_forks(call, forks), _flash3.NAMES)


@replaces
@since("return_attn_probs")
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv as [batch, length, 3, heads, size] or [batch, length, q + k + v heads, size]."""
    if isinstance(qkv, Tensor) and qkv.dim() == 4:
        heads = as_integer("num_heads_q", num_heads_q)
        kv_heads, odd = divmod(qkv.shape[2] - heads, 2)
        if heads < 1 or kv_heads < 1 or odd:
            raise ArgumentError("num_heads_q", f"must leave equally many key and value heads of qkv's {qkv.shape[2]}")
        q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=2)
    else:
        q, k, v = _flash.unpack("qkv", qkv, 5, 3)
    scores = _flash.scores(softmax_scale, causal, window_size, softcap, attention_chunk or 0)
    call = _flash3.describe(
        (q, k, v, *scores),
        None,
        (q_descale, k_descale, v_descale),
        sm_margin,
        return_attn_probs,
        deterministic=_flash.determinism(deterministic),
    )
    return _flash3.run(call, _QKV_NAMES)


@replaces
@since("return_attn_probs")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    **forks: Any,
) -> Any:
    """Attention over packed sequences [total, heads, size]."""
    scores = _flash.scores(softmax_scale, causal, window_size, softcap, attention_chunk or 0)
    call = _flash3.describe(
        (q, k, v, *scores), qv, (q_descale, k_descale, v_descale), sm_margin, return_attn_probs,
        q_starts=cu_seqlens_q, k_starts=cu_seqlens_k, q_lengths=seqused_q, k_lengths=seqused_k,
        max_q_length=_flash.length_hint(max_seqlen_q), sink=s_aux, deterministic=_flash.determinism(deterministic),
    )  # fmt: skip
    return _flash3.run(_flash3.with_forks(call, forks), _flash3.NAMES)


@replaces
@since("page_table")
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **forks: Any,
) -> Any:
    """Writes k and v, if given, into the cache at `cache_seqlens`, and attends over the cache."""
    cache_seqlens = _flash3.lengths_of_cache(cache_seqlens, q, cu_seqlens_q, k_cache, page_table, k)
    scores = _flash.scores(softmax_scale, causal, window_size, softcap, attention_chunk or 0)
    call = _flash3.describe(
        (q, k_cache, v_cache, *scores), qv, (q_descale, k_descale, v_descale), sm_margin, return_softmax_lse,
        q_starts=cu_seqlens_q, k_lengths=cache_seqlens, k_padding=cache_leftpad,
        cache_rows=cache_batch_idx, page_table=page_table, max_q_length=_flash.length_hint(max_seqlen_q),
    )  # fmt: skip
    appended = k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved
    call = _flash3.with_forks(call, forks)
    return _flash3.run_on_cache(call, _flash3.CACHE_NAMES, appended, call.out)


# Not marked: a real backward function needs the `lse` of its own forward.
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """All of the above in one. Returns (out, lse, and two empty tensors)."""
    scores = _flash.scores(softmax_scale, causal, (window_size_left, window_size_right), softcap, attention_chunk or 0)
    call = _flash3.describe(
        (q, k, v, *scores), qv, (q_descale, k_descale, v_descale), sm_margin, True,
        q_starts=cu_seqlens_q, k_starts=cu_seqlens_k, q_lengths=seqused_q, k_lengths=seqused_k,
        k_padding=leftpad_k, cache_rows=kv_batch_idx, page_table=page_table,
        max_q_length=_flash.length_hint(max_seqlen_q),
    )  # fmt: skip
    appended = k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, seqlens_rotary, rotary_interleaved
    return _flash3.run_on_cache(call, _FORWARD_NAMES, appended, out_)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    causal: bool | None = None,
    window_size: Sequence[int] | None = None,
) -> Any:
    """Writes `dq`, `dk` and `dv`, and returns D. With release 2.8.3's last two keywords it returns all four."""
    window = (window_size_left, window_size_right) if window_size is None else window_size
    call = Backward(
        q, k, v, dout, out, softmax_lse, None, *_flash.scores(softmax_scale, causal or is_causal, window, softcap),
        deterministic=deterministic, spare_sms=max(as_integer("sm_margin", sm_margin), 0),
        q_starts=cu_seqlens_q, k_starts=cu_seqlens_k, q_lengths=sequed_q, k_lengths=sequed_k,
    )  # fmt: skip
    results = differentiate(call, (dq, dk, dv), _flash3.NAMES | {"q_lengths": "sequed_q", "k_lengths": "sequed_k"})
    return results[3] if causal is None and window_size is None else results


@replaces
def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Joins attentions over disjoint keys: float32 [parts, batch, length, heads, size] and its lse without `size`."""
    if out_dtype is not None and out_dtype not in FLOATS:
        raise ArgumentError("out_dtype", f"must be {' or '.join(map(str, FLOATS))}, not {out_dtype}")
    if out is None:
        shape = _flash.required("out_partial", out_partial).shape[1:]
        out = out_partial.new_empty(shape, dtype=out_dtype or torch.float32)
    elif out_dtype is not None:
        check_tensor("out", out, (out_dtype,))
    try:
        return out, merge_op.call(Merge(out_partial, lse_partial, out))[1]
    except ArgumentError as error:
        raise renamed(error, {"parts": "out_partial", "part_lse": "lse_partial"}) from None


# Not marked: where the real library is installed, the calls that it keeps need its own metadata.
def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor: our kernel schedules itself."""
    return _flash.required("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)


__getattr__ = not_offered(__name__)
