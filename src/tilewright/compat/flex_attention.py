"""PyTorch's FlexAttention, on our kernels. It needs no `torch.compile`, and works inside one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from tilewright._ops.attention.call import Call
from tilewright._ops.attention.mods.description import describe
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.checks import as_real, check_shape, check_tensor
from tilewright._ops.dispatch import autocast
from tilewright._ops.errors import ArgumentError, renamed

__all__ = ["flex_attention"]

_DTYPES = torch.float16, torch.bfloat16, torch.float8_e4m3fn
_SHARPNESS = 2.0**30
_ONE_BLOCK = 1 << 30  # the size of the block in PyTorch's mask that hides nothing


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Tensors are [batch, heads, length, size], of 16 or 8 bits. `kernel_options` are hints that we do not need."""
    query, key, value = autocast((query, key, value))
    for name, tensor in ("query", query), ("key", key), ("value", value):
        check_shape(name, check_tensor(name, tensor, _DTYPES), ("batch", "heads", "length", "size"))
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ArgumentError(
            "key", f"has {key.shape[1]} heads and query has {query.shape[1]}, which needs enable_gqa=True"
        )
    if return_lse and return_aux is not None:
        raise ArgumentError("return_lse", "cannot be given beside return_aux")
    if key.shape[0] == 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    mods, captured = "", None
    if score_mod is not None or block_mask is not None:
        mods, captured = describe(query, score_mod, None, block_mask, None)
    if block_mask is not None and block_mask.BLOCK_SIZE[0] != _ONE_BLOCK:
        lengths = query.shape[2], key.shape[2]
        if tuple(block_mask.seq_lengths) != lengths:
            raise ArgumentError("block_mask", f"was made for lengths {block_mask.seq_lengths}, and not {lengths}")
    call = Call(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        None if scale is None else as_real("scale", scale),
        out_dtype=query.dtype,
        return_lse=bool(return_lse) or (return_aux is not None and return_aux.lse),
        mods=mods,
        captured=captured,
        heads_first=query.stride(1) > query.stride(2),
    )
    try:
        out, lse = attention_op.call(call)
    except ArgumentError as error:
        raise renamed(error, {"q": "query", "k": "key", "v": "value"}) from None
    out = out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out
    return out, AuxOutput(
        lse if return_aux.lse else None, _max_scores(call, score_mod, block_mask) if return_aux.max_scores else None
    )


def _max_scores(call: Call, score_mod: Callable[..., Any] | None, block_mask: BlockMask | None) -> Tensor:
    """By a second pass, with the scores so sharp that their log-sum-exp is their maximum."""

    def sharp(score: Any, *indices: Any) -> Any:
        return (score if score_mod is None else score_mod(score, *indices)).float() * _SHARPNESS

    with torch.no_grad():
        mods, captured = describe(call.q, sharp, None, block_mask, None)
        return attention_op.call(call._replace(return_lse=True, mods=mods, captured=captured))[1] / _SHARPNESS
