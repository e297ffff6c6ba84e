"""What a call asks of its bias, its block mask and the tensors that its functions capture."""

from typing import Any

import torch

from tilewright._ops.attention.call import Call, batch_size, key_capacity
from tilewright._ops.attention.mods.description import parse
from tilewright._ops.checks import check_broadcast, check_shape, check_tensor
from tilewright._ops.errors import ArgumentError


def check_covers(block_mask: Any, q: Any, k: Any) -> None:
    """For whole sequences. A mask that was made for shorter ones would hide the rest in silence."""
    if isinstance(k, torch.Tensor) and q.dim() == k.dim() == 4:
        made_for, lengths = block_mask.seq_lengths, (q.shape[1], k.shape[1])
        if made_for[0] < lengths[0] or made_for[1] < lengths[1]:
            raise ArgumentError("block_mask", f"was made for lengths {made_for}, and does not cover {lengths}")


def check_mods(call: Call) -> None:
    mods, tensors, batch, heads = parse(call.mods), call.captured or (), batch_size(call), call.q.shape[-2]
    if call.qv is not None:
        raise ArgumentError("qv", "cannot be used with a bias, a score_mod or a mask_mod")
    if mods.bias is not None:
        if call.q_starts is not None or call.k_starts is not None:
            raise ArgumentError("bias", "cannot be used with packed sequences")
        check_broadcast("bias", tensors[mods.bias], (batch, heads, call.q.shape[1], key_capacity(call)))
    for name, nodes in ("score_mod", mods.score), ("mask_mod", mods.mask):
        for slot in (node.value for node in nodes if node.op == "load"):
            what = "bias" if slot == mods.bias else f"a tensor that {name} reads"
            check_tensor(what, tensors[slot], (tensors[slot].dtype,), call.q.device)
            if not tensors[slot].numel() and call.q.numel() and key_capacity(call):
                raise ArgumentError(what, "has no elements")
    if mods.blocks is not None:
        if min(mods.blocks.block_m, mods.blocks.block_n) < 1:
            raise ArgumentError("block_mask", "must have a positive BLOCK_SIZE")
        check_shape("block_mask's counts", tensors[0], ("batch", "heads", "rows"))
        check_broadcast("block_mask's counts", tensors[0], (batch, heads, tensors[0].shape[2]))
        for slot in range(mods.blocks.tensors):
            what, shape = ("indices", (*tensors[0].shape, "blocks")) if slot % 2 else ("counts", tensors[0].shape)
            check_shape(
                f"block_mask's {what}", check_tensor("block_mask", tensors[slot], (torch.int32,), call.q.device), shape
            )
        if not tensors[0].shape[2] and call.q.numel():
            raise ArgumentError("block_mask", "has no rows")
