"""SGLang's fork of FlashAttention-3, which adds sinks, `out` and pages for packed queries.

SGLang asks for reproducible bits with `num_splits=1`, so that turns `batch_invariant` on.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.compat import _flash, _flash3
from tilewright.compat._hooks.drop_in import NotOffered, not_offered, replaces

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata"]
__getattr__ = not_offered(__name__)

_NOTHING_APPENDED = (*[None] * 6, False)


@replaces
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
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    *,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    ver: int = 3,
    out: Tensor | None = None,
) -> Any:
    """As FlashAttention-3's."""
    _refuse_only_qv(only_qv)
    scores = _flash.scores(softmax_scale, causal, window_size, softcap, attention_chunk or 0)
    call = _flash3.describe(
        (q, k_cache, v_cache, *scores), qv, (q_descale, k_descale, v_descale), sm_margin, return_softmax_lse,
        k_lengths=_flash3.lengths_of_cache(cache_seqlens, q, cu_seqlens_q, k_cache, page_table, k),
        q_starts=cu_seqlens_q, k_padding=cache_leftpad, cache_rows=cache_batch_idx, page_table=page_table,
        sink=sinks, max_q_length=_flash.length_hint(max_seqlen_q), batch_invariant=num_splits == 1,
    )  # fmt: skip
    appended = k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved
    return _flash3.run_on_cache(call, _flash3.CACHE_NAMES, appended, out)


@replaces
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    ver: int = 3,
    out: Tensor | None = None,
) -> Any:
    """Without `cu_seqlens`, the tensors have a batch axis. `return_softmax_lse` gives what it does on a cache."""
    _refuse_only_qv(only_qv)
    scores = _flash.scores(softmax_scale, causal, window_size, softcap, attention_chunk or 0)
    call = _flash3.describe(
        (q, k, v, *scores), qv, (q_descale, k_descale, v_descale), sm_margin, return_softmax_lse,
        q_starts=cu_seqlens_q, k_starts=cu_seqlens_k, q_lengths=seqused_q, k_lengths=seqused_k, page_table=page_table,
        sink=sinks, max_q_length=_flash.length_hint(max_seqlen_q), batch_invariant=num_splits == 1,
    )  # fmt: skip
    return _flash3.run_on_cache(call, _flash3.NAMES, _NOTHING_APPENDED, out)


# It has no mark, so an installed fork keeps its own: a call that we hand over needs the real plan.
def get_scheduler_metadata(*sizes: Any, **options: Any) -> None:
    """None, which SGLang takes for no plan. Our kernel plans its own step."""


def _refuse_only_qv(only_qv: bool) -> None:
    if only_qv:
        raise NotOffered("only_qv")
