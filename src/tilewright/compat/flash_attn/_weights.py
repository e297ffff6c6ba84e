"""The weights that FlashAttention-2 returns with dropout, which its own tests read the mask from. In plain PyTorch."""

import torch
from torch import Tensor

from tilewright._ir.integers import round_up
from tilewright._ops.attention import reference
from tilewright._ops.attention.call import Call, batch_size

_PADDED = 128


def keys_per_block(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """Of upstream's forward kernel on Hopper."""
    if head_dim <= 32 or (head_dim <= 64 and not is_dropout):
        return 128
    return 32 if is_dropout and 96 < head_dim <= 128 else 64


@torch.no_grad()
def signed_weights(call: Call, max_seqlen_q: int, max_seqlen_k: int) -> Tensor:
    """[batch, heads, queries, keys], padded, and negative where dropped.

    A weight is relative to the largest score in its own block of keys and in all later ones.
    """
    heads, width = call.q.shape[-2], keys_per_block(call.q.device, call.q.shape[-1], True, False)
    result = call.q.new_zeros(batch_size(call), heads, round_up(max_seqlen_q, _PADDED), round_up(max_seqlen_k, _PADDED))
    for part in reference.sequences(call):
        for rows in part.chunks(heads if part.k_length else 0):
            scores = reference.scores(
                call, part, rows, part.queries(call.q)[:, rows].float(), part.keys(call.k).float()
            )
            tops = torch.stack([block.amax(-1) for block in scores.split(width, -1)], -1)
            tops = tops.flip(-1).cummax(-1).values.flip(-1).nan_to_num(neginf=0)
            weights = (scores - tops.repeat_interleave(width, -1)[..., : part.k_length]).exp()
            signed = torch.where(torch.as_tensor(reference.kept(call, part, rows)), weights, -weights)
            result[part.batch, :, rows, : part.k_length] = signed
    return result
