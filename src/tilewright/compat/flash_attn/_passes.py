"""FlashAttention-2's underscore functions, through which ring attention and Transformer Engine run each pass.

They replace nothing in a real library: its backward function needs the `lse` and the random state of its own forward.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.backward.call import Backward
from tilewright._ops.attention.call import Call
from tilewright.compat import _flash
from tilewright.compat._flash_backward import differentiate
from tilewright.compat._hooks.drop_in import NotOffered
from tilewright.compat.flash_attn._calls import NAMES, describe, packed, weights


def _forward(call: Call, return_softmax: bool, longest: tuple[int, int] | None) -> tuple[Tensor, ...]:
    out, lse = _flash.run(call, NAMES)
    rng_state = out.new_empty(2, dtype=torch.int64) if call.rng_state is None else call.rng_state
    return out, lse, weights(call, out, longest) if return_softmax else out.new_empty(0), rng_state


def _backward(
    tensors: tuple[Any, ...], scores: _flash.Scores, dropout_p: float, rng_state: Any, **fields: Any
) -> Tensor:
    dout, q, k, v, out, lse, *targets = tensors
    fields |= {"dropout": float(dropout_p), "rng_state": rng_state if dropout_p else None}
    return differentiate(Backward(q, k, v, dout, out, lse, None, *scores, **fields), tuple(targets), NAMES)[3]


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
    """Returns (out, lse, dropout's weights on request, dropout's state)."""
    scores = _flash.scores(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    return _forward(describe((q, k, v, *scores), dropout_p, alibi_slopes, True), return_softmax, None)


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
    sequences = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table, seqused_k)
    call = describe((q, k, v, *scores), dropout_p, alibi_slopes, True, k_padding=leftpad_k, **sequences)
    return _forward(call, return_softmax, (max_seqlen_q, max_seqlen_k))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes `dq`, `dk` and `dv`, and returns D. `out` and `softmax_lse` may be those of more keys than `k` has."""
    scores = _flash.scores(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    return _backward(tensors, scores, dropout_p, rng_state, alibi_slopes=alibi_slopes, deterministic=deterministic)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for packed sequences. Rows of no sequence always get zeros."""
    scores = _flash.scores(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    starts = {
        "q_starts": _flash.required("cu_seqlens_q", cu_seqlens_q),
        "k_starts": _flash.required("cu_seqlens_k", cu_seqlens_k),
    }
    return _backward(
        tensors, scores, dropout_p, rng_state, alibi_slopes=alibi_slopes, deterministic=deterministic, **starts
    )
