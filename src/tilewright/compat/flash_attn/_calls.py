"""FlashAttention-2's arguments, as a `Call`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.call import Call
from tilewright._ops.attention.dropout import draw_rng_state
from tilewright._ops.checks import as_real, check_tensor
from tilewright._ops.errors import ArgumentError
from tilewright.compat import _flash
from tilewright.compat.flash_attn._weights import signed_weights

NAMES = {
    "scale": "softmax_scale",
    "q_starts": "cu_seqlens_q",
    "k_starts": "cu_seqlens_k",
    "k_lengths": "seqused_k",
    "k_padding": "leftpad_k",
    "page_table": "block_table",
    "dropout": "dropout_p",
}


def describe(
    operands: _flash.Operands, dropout_p: float, alibi_slopes: Tensor | None, return_lse: bool, **fields: Any
) -> Call:
    if dropout_p:
        fields |= {
            "dropout": as_real("dropout_p", dropout_p),
            "rng_state": draw_rng_state(_flash.required("q", operands[0])),
        }
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad:  # upstream gives them no gradient
        alibi_slopes = alibi_slopes.detach()
    return Call(*operands, return_lse=bool(return_lse), empty_lse=torch.inf, alibi_slopes=alibi_slopes, **fields)


def weights(call: Call, out: Tensor, longest: tuple[int, int] | None) -> Tensor:
    if not call.dropout:
        return out.new_empty(0)
    return signed_weights(call, *map(int, longest or (call.q.shape[1], call.k.shape[1])))


def attend(
    operands: _flash.Operands,
    names: Mapping[str, str],
    dropout_p: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_probs: bool,
    longest: tuple[int, int] | None = None,
    **fields: Any,
) -> Any:
    call = describe(
        operands, dropout_p, alibi_slopes, return_probs, deterministic=_flash.determinism(deterministic), **fields
    )
    out, lse = _flash.run(call, names)
    return (out, lse, weights(call, out, longest)) if return_probs else out


def packed(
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
