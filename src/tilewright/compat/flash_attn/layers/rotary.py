"""Rotary position embedding. Plain PyTorch, so gradients flow."""

import torch
from torch import Tensor

from tilewright._ops.attention.reference import rotate
from tilewright._ops.checks import check_shape
from tilewright._ops.errors import ArgumentError
from tilewright.compat._hooks.drop_in import not_offered

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns token t of each sequence by row `seqlen_offsets` + t of the tables, which are [positions, pairs].

    A token that a tensor of offsets or `cu_seqlens` puts beyond the tables stays as it is.
    """
    check_shape("x", x, (*(("batch", "length") if cu_seqlens is None else ("total",)), "heads", "size"))
    check_shape("cos", cos, ("positions", "pairs"))
    check_shape("sin", sin, cos.shape)
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ArgumentError("cos", f"has {cos.shape[1]} pairs, but the head size is {x.shape[-1]}")
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is not None:
        sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
        offsets = seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        positions = tokens - cu_seqlens[sequence] + offsets
    elif isinstance(seqlen_offsets, Tensor):
        positions = tokens + seqlen_offsets[:, None]
    elif 0 <= seqlen_offsets <= len(cos) - len(tokens):
        positions = tokens + seqlen_offsets
    else:
        raise ArgumentError("cos", f"has {len(cos)} rows, too few for {len(tokens)} tokens from {seqlen_offsets} on")
    inside = positions.clamp(0, len(cos) - 1)
    turned = torch.where((inside == positions)[..., None, None], rotate(x, cos, sin, inside, interleaved), x)
    return x.copy_(turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb

__getattr__ = not_offered(__name__)
