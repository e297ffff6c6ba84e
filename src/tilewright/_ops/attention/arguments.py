"""What both passes of attention make of a call: its shape, and the arguments that their kernels share."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.attention.config import Loader
from tilewright._kernels.attention.mask import BooleanMask
from tilewright._kernels.attention.score_mod import FOLDABLE_SCALES, Alibi, Functions, Softcap
from tilewright._kernels.attention.seqlen import VECTORS, Tables
from tilewright._kernels.attention.window import OPEN
from tilewright._kernels.common.divisor import Divisor
from tilewright._ops.attention.call import (
    Call,
    batch_size,
    kernel_softcap,
    key_capacity,
    result_dtype,
    score_scale,
    window_sides,
)
from tilewright._ops.attention.dropout import kept_scale, threshold
from tilewright._ops.attention.heuristics import Shape
from tilewright._ops.attention.mods.launch import Bindings
from tilewright._ops.plan import Plan
from tilewright._runtime.tensors import dtype_name, has_whole_rows, padded_shape

SCALES = "q_scale", "k_scale", "v_scale"


def batched(tensor: Tensor, rank: int) -> Tensor:
    """Packed sequences are one batch."""
    return tensor if tensor.dim() == rank else tensor[None]


def group_arguments(group: int) -> dict[str, Any]:
    return dict(zip(("group", "group_multiplier", "group_shift"), Divisor.of(group), strict=True))


def shape_of(call: Call, mods: Bindings) -> Shape:
    batch, max_seqlen_q, max_seqlen_k = batch_size(call), call.q.shape[-3], key_capacity(call)
    q_length = max_seqlen_q if call.q_starts is None else cdiv(max_seqlen_q, batch)
    k_length = max_seqlen_k if call.k_starts is None else cdiv(max_seqlen_k, batch)
    seen_keys = min(k_length, call.chunk or k_length)
    if call.left >= 0:
        seen_keys = min(seen_keys, call.left + (call.right if call.right >= 0 else q_length) + min(q_length, 128))
    is_masked = q_length > 64 and (call.left >= 0 or call.right >= 0 or call.chunk > 0)
    hides_triangle = mods.is_listed or (is_masked and (call.left >= 0 or call.right < q_length // 2))
    triangle = min(q_length, seen_keys) ** 2 if hides_triangle else 0  # twice what a causal mask hides
    has_lengths = any(getattr(call, name) is not None for name in VECTORS[:4])
    is_foldable = FOLDABLE_SCALES[0] < score_scale(call) < FOLDABLE_SCALES[1]
    built_in = (Softcap, call.softcap > 0), (Alibi, call.alibi_slopes is not None)
    score_mods = *(mod for mod, is_used in built_in if is_used), *mods.score_mods
    mask_mods = *(() if call.mask is None else (BooleanMask,)), *mods.mask_mods
    return Shape(
        dtype=dtype_name(call.q.dtype),
        kv_dtype=dtype_name(call.k.dtype),
        out_dtype=dtype_name(result_dtype(call)),
        head_dim=call.q.shape[-1],
        head_dim_v=call.v.shape[-1],
        batch=batch,
        heads=call.q.shape[-2],
        kv_heads=call.k.shape[-2],
        q_length=q_length,
        k_length=k_length,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        likely_max_seqlen_q=max(min(call.max_q_length or max_seqlen_q, max_seqlen_q), q_length),
        q_is_packed=call.q_starts is not None,
        k_is_packed=call.k_starts is not None,
        k_is_cache=_is_cache(call),
        seen_keys=seen_keys,
        mean_seen_keys=seen_keys - triangle // (2 * max(q_length, 1)),
        is_uneven=is_masked or has_lengths or mods.is_listed,
        loader=_loader(call),
        page_size=call.k.shape[-3],
        tables=_tables(call),
        descale=not is_foldable or any(getattr(call, name) is not None for name in SCALES),
        functions=Functions(score_mods, mask_mods, None, call.dropout > 0),
        is_listed=mods.is_listed,
        has_block_mask=mods.is_listed and mods.blocks is not None,
        batch_invariant=call.batch_invariant,
        precise_sums=call.precise_sums,
    )


def _is_cache(call: Call) -> bool:
    return call.k_starts is None and any(x is not None for x in (call.k_lengths, call.cache_rows, call.page_table))


def _loader(call: Call) -> Loader:
    """Keys that TMA cannot address are copied to where it can, unless they are a cache."""
    if not _is_cache(call) or not call.k.numel() or not key_capacity(call):
        return "tma"
    if not (has_whole_rows(call.k) and has_whole_rows(call.v)):
        return "elements"
    return "tma" if call.page_table is None else "tma_pages" if call.k_padding is None else "cp_async"


def _tables(call: Call) -> Tables:
    given = {name for name in (*VECTORS, "sink") if getattr(call, name) is not None}
    if call.chunk or given - {"k_lengths"}:
        return "all"
    has_no_pages = call.page_table is not None and not key_capacity(call)  # its pages must not be read as sequences
    return "k_lengths" if given or has_no_pages else "none"


def addressable(plan: Plan, tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose rows are whole chunks of 16 bytes."""
    if has_whole_rows(tensor):
        return tensor
    copy = plan.scratch(padded_shape(tensor.shape, tensor.dtype), tensor.dtype)
    if copy.shape != tensor.shape:
        plan.apply(Tensor.zero_, copy[..., tensor.shape[-1] :])
    plan.copy(tensor, copy[..., : tensor.shape[-1]])
    return copy


def sequences(call: Call, shape: Shape, tables: Tables) -> dict[str, Any]:
    arguments: dict[str, Any] = {name: getattr(call, name) for name in VECTORS if tables in ("all", name)}
    if tables == "all":
        arguments["chunk"] = min(call.chunk, OPEN)
    left, right = window_sides(call)
    sizes = {name: getattr(shape, name) for name in ("batch", "kv_heads", "max_seqlen_q", "max_seqlen_k")}
    return arguments | sizes | group_arguments(shape.group) | {"left": left, "right": right}


def scoring(call: Call) -> dict[str, Any]:
    batch, heads = batch_size(call), call.q.shape[-2]
    arguments: dict[str, Any] = {"scale": score_scale(call), "out_scale": call.out_scale * kept_scale(call.dropout)}
    if call.softcap:
        arguments["softcap"] = kernel_softcap(call.softcap)
    if call.alibi_slopes is not None:
        arguments["alibi_slopes"] = call.alibi_slopes.expand(batch, heads)
    if call.mask is not None:
        arguments["mask"] = call.mask.view(torch.uint8).expand(batch, heads, call.q.shape[1], key_capacity(call))
    if call.dropout:
        arguments |= {"rng_state": call.rng_state, "threshold": threshold(call.dropout)}
    return arguments


def wide_sink(plan: Plan, sink: Tensor | None) -> Tensor | None:
    if sink is None or sink.dtype == torch.float32:
        return sink
    return plan.copy(sink, plan.scratch(sink.shape, torch.float32))
