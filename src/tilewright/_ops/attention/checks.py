"""All that the host can check of an attention call. Nothing here reads a tensor's values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._ops.attention.call import Call, Merge, batch_size, key_capacity, out_shape, result_dtype
from tilewright._ops.attention.mods.checks import check_mods
from tilewright._ops.attention.qv import check_qv
from tilewright._ops.checks import (
    check_broadcast,
    check_optional,
    check_required,
    check_shape,
    check_tensor,
    check_writable,
)
from tilewright._ops.errors import ArgumentError

MAX_HEAD_SIZE = 512
MAX_LENGTH = 1 << 30  # positions, and sums of two of them, are 32-bit in the kernels

HALVES = (torch.float16, torch.bfloat16)
INPUT_DTYPES = (*HALVES, torch.float8_e4m3fn)
FLOATS = (torch.float32, *HALVES)
_INDICES = (torch.int32,)


def check_call(call: Call, dtypes: Sequence[torch.dtype] = INPUT_DTYPES) -> None:
    check_operands(call, dtypes)
    _check_sequences(call)
    _check_scores(call)
    if call.out is not None:
        _check_out(call, call.out)
    _check_append(call)
    if call.mods:
        check_mods(call)
    if call.dropout:
        _check_dropout(call)
    if call.qv is not None:
        check_qv(call, call.qv)


def check_operands(call: Call, dtypes: Sequence[torch.dtype]) -> None:
    q = check_tensor("q", call.q, dtypes)
    k = check_tensor("k", call.k, (q.dtype, torch.float8_e4m3fn) if q.dtype in HALVES else (q.dtype,), q.device)
    v = check_tensor("v", call.v, (k.dtype,), q.device)
    check_shape("q", q, (*(("batch", "length") if call.q_starts is None else ("total",)), "heads", "size"))
    check_optional("q_starts", call.q_starts, _INDICES, q.device, "batch + 1")
    if batch_size(call) < 0:
        raise ArgumentError("q_starts", "must hold at least one element")

    key_axes: tuple[int | str, ...]
    if call.k_starts is not None:
        key_axes = ("total",)
    elif call.page_table is not None:
        key_axes = ("pages", "page size")
    else:
        key_axes = (batch_size(call) if call.cache_rows is None else "cache rows", "length")
    check_shape("k", k, (*key_axes, "heads", q.shape[-1]))
    check_shape("v", v, (*k.shape[:-1], "value size"))

    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads and (kv_heads == 0 or heads % kv_heads):
        raise ArgumentError("k", f"has {kv_heads} heads, which must divide the {heads} query heads")
    for name, size in ("q", q.shape[-1]), ("v", v.shape[-1]):
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise ArgumentError(name, f"must have a head size from 1 to {MAX_HEAD_SIZE}, not {size}")
    allowed = dtypes if q.dtype == torch.float8_e4m3fn else (q.dtype,)
    if call.out_dtype is not None and call.out_dtype not in allowed:
        raise ArgumentError("out_dtype", f"must be {' or '.join(map(str, allowed))}, not {call.out_dtype}")


def _check_sequences(call: Call) -> None:
    batch, device = batch_size(call), call.q.device
    check_optional("k_starts", call.k_starts, _INDICES, device, batch + 1)
    for name in "q_lengths", "k_lengths", "k_padding", "cache_rows":
        check_optional(name, getattr(call, name), _INDICES, device, batch)
    table_rows = batch if call.cache_rows is None else "cache rows"
    check_optional("page_table", call.page_table, _INDICES, device, table_rows, "pages of a sequence")
    for name in "page_table", "cache_rows":
        indexed = call.page_table if name == "cache_rows" and call.page_table is not None else call.k
        if getattr(call, name) is not None and call.k_starts is not None:
            raise ArgumentError(name, "cannot be used with packed keys")
        if getattr(call, name) is not None and batch and key_capacity(call) and not indexed.shape[0]:
            raise ArgumentError(name, "points into a cache that is empty")
    for name, length in ("q", call.q.shape[-3]), ("k", key_capacity(call)):
        if length >= MAX_LENGTH:
            raise ArgumentError(name, f"must hold fewer than {MAX_LENGTH} tokens a sequence, not {length}")


def _check_scores(call: Call) -> None:
    batch, heads, kv_heads, device = batch_size(call), call.q.shape[-2], call.k.shape[-2], call.q.device
    for name, number in ("scale", call.scale or 0.0), ("softcap", call.softcap), ("v_scale", call.out_scale):
        if not abs(number) <= torch.finfo(torch.float32).max:
            raise ArgumentError(name, f"must be finite as a float32, not {number}")
    if call.softcap < 0:
        raise ArgumentError("softcap", f"must not be negative, but is {call.softcap}")
    if call.mask is not None:
        mask = check_tensor("mask", call.mask, (torch.bool,), device)
        if call.q_starts is not None or call.k_starts is not None:
            raise ArgumentError("mask", "cannot be used with packed sequences")
        check_broadcast("mask", mask, (batch, heads, call.q.shape[1], key_capacity(call)))
    check_optional("sink", call.sink, FLOATS, device, heads)
    for name in "alibi_slopes", "q_scale", "k_scale", "v_scale":
        if (factors := getattr(call, name)) is not None:
            shape = batch, heads if name == "alibi_slopes" else kv_heads
            check_broadcast(name, check_tensor(name, factors, (torch.float32,), device), shape)


def _check_dropout(call: Call) -> None:
    if not 0 <= call.dropout <= 1:
        raise ArgumentError("dropout", f"must be a probability, not {call.dropout}")
    if call.k.dtype == torch.float8_e4m3fn or call.qv is not None or call.new_k is not None or call.batch_invariant:
        raise ArgumentError("dropout", "cannot be used with float8 tensors, qv, appended keys or batch_invariant")
    check_required("rng_state", call.rng_state, (torch.int64,), call.q.device, 2)


def _check_out(call: Call, out: Tensor) -> None:
    check_required("out", out, (result_dtype(call),), call.q.device, *out_shape(call))
    check_writable("out", out)


def _check_append(call: Call) -> None:
    if call.new_k is None and call.new_v is None:
        for name in "new_starts", "rotary_cos", "rotary_sin", "rotary_positions":
            if getattr(call, name) is not None:
                raise ArgumentError(name, "needs keys and values to append")
        return
    if call.new_k is None or call.new_v is None:
        missing = "new_k" if call.new_k is None else "new_v"
        raise ArgumentError(missing, "is missing: keys and values are appended together")
    batch, device = batch_size(call), call.q.device
    if call.k_starts is not None:
        raise ArgumentError("new_k", "cannot be appended to packed keys")
    if call.k_lengths is None:
        raise ArgumentError("k_lengths", "is needed to append: it says where the new keys go")
    check_optional("new_starts", call.new_starts, _INDICES, device, batch + 1)
    tokens = (batch, "length") if call.new_starts is None else ("total",)
    check_required("new_k", call.new_k, (call.k.dtype,), device, *tokens, *call.k.shape[2:])
    new_v = check_tensor("new_v", call.new_v, (call.k.dtype,), device)
    check_shape("new_v", new_v, (*call.new_k.shape[:-1], call.v.shape[-1]))
    if call.new_starts is None and call.new_k.shape[1] > key_capacity(call):
        raise ArgumentError("new_k", f"has {call.new_k.shape[1]} tokens, but the cache holds {key_capacity(call)}")
    check_writable("k", call.k)
    check_writable("v", call.v)
    if call.rotary_cos is None and call.rotary_sin is None:
        if call.rotary_positions is not None:
            raise ArgumentError("rotary_positions", "needs the rotary tables")
        return
    if call.k.dtype != call.q.dtype:
        raise ArgumentError("rotary_cos", "needs queries of the cache's type; turn them and the keys beforehand")
    cos = check_tensor("rotary_cos", call.rotary_cos, tuple(dict.fromkeys((*FLOATS, call.q.dtype))), device)
    check_shape("rotary_cos", cos, ("positions", "pairs"))
    check_required("rotary_sin", call.rotary_sin, (cos.dtype,), device, *cos.shape)
    if not math.prod(cos.shape) or 2 * cos.shape[1] > call.q.shape[-1]:
        raise ArgumentError(
            "rotary_cos", f"must have rows of 1 to {call.q.shape[-1] // 2} pairs, but has shape {list(cos.shape)}"
        )
    check_optional("rotary_positions", call.rotary_positions, _INDICES, device, batch)


def check_merge(call: Merge) -> None:
    parts, part_lse, out = call
    check_required("parts", parts, (torch.float32,), None, "parts", "batch", "length", "heads", "size")
    check_required("part_lse", part_lse, (torch.float32,), parts.device, *parts.shape[:-1])
    check_required("out", out, FLOATS, parts.device, *parts.shape[1:])
    check_writable("out", out)
