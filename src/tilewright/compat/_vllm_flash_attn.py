"""vLLM's fork of FlashAttention, through which all its dense attention and most of its MLA go.

vLLM asks for reproducible bits with `num_splits=1`, so that turns `batch_invariant` on.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.compat import _flash, _flash3
from tilewright.compat._hooks.drop_in import NotOffered, replaces, since

_NAMES = _flash3.NAMES | {"qv": "q_v", "sink": "s_aux", "page_table": "block_table"}


@replaces
@since("s_aux")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    *,
    fa_version: int = 3,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    **others: Any,
) -> Any:
    """`others`, such as FlashAttention-4's `mask_mod`, must be None: vLLM passes them all in every call."""
    if dropout_p or cp_world_size != 1:
        raise NotOffered("dropout" if dropout_p else "context parallelism")
    for name, value in others.items():
        if value is not None:
            raise NotOffered(name)
    if softmax_scale is None and q_v is not None:
        raise NotOffered("q_v without softmax_scale")  # the fork's default scale is not upstream's
    scores = _flash.scores(softmax_scale, causal, window_size or (-1, -1), softcap)
    call = _flash3.describe(
        (q, k, v, *scores), q_v, (q_descale, k_descale, v_descale), 0, return_softmax_lse,
        q_starts=cu_seqlens_q, k_starts=cu_seqlens_k, k_lengths=seqused_k, page_table=block_table, out=out,
        alibi_slopes=alibi_slopes, sink=s_aux, max_q_length=_flash.length_hint(max_seqlen_q),
        batch_invariant=num_splits == 1,
    )  # fmt: skip
    return _flash3.run(call, _NAMES)
