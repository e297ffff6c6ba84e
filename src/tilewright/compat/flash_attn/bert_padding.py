"""Between padded batches and packed sequences. Plain PyTorch, so gradients flow."""

import torch
from torch import Tensor

from tilewright.compat._hooks.drop_in import not_offered

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [batch, length, ...] that either mask selects.

    Returns them, their places among the batch * length, the prefix sums of the packed lengths, the longest of
    those, and how many tokens of each sequence `attention_mask` alone selects.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    lengths = kept.sum(1, dtype=torch.int32)
    starts = torch.cat((lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)))
    indices = kept.flatten().nonzero()[:, 0]
    packed = index_first_axis(hidden_states.flatten(0, 1), indices)
    return packed, indices, starts, int(starts.diff(prepend=starts[:1]).max()), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as the padding."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    padded[indices] = hidden_states
    return padded.unflatten(0, (batch, seqlen))


__getattr__ = not_offered(__name__)
