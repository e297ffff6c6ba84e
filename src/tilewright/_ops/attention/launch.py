"""The plans of attention: at most an append, then one launch, and a second that combines split tiles."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.attention.append_kv import append_kernel
from tilewright._kernels.attention.combine import combine_kernel
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.epilogue import Results
from tilewright._kernels.attention.merge import merge_kernel
from tilewright._kernels.attention.partials import Partials
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.attention.sm90_decode import decode_kernel
from tilewright._kernels.attention.sm90_fwd import forward_kernel
from tilewright._kernels.attention.sm90_hdim512 import wide_head_kernel
from tilewright._kernels.common.combine import combining_blocks
from tilewright._kernels.common.divisor import Divisor
from tilewright._ops.attention import division, heuristics
from tilewright._ops.attention.arguments import (
    SCALES,
    addressable,
    batched,
    group_arguments,
    scoring,
    sequences,
    shape_of,
    wide_sink,
)
from tilewright._ops.attention.call import Call, Merge, batch_size, key_capacity
from tilewright._ops.attention.heuristics import Shape
from tilewright._ops.attention.mods.launch import Bindings
from tilewright._ops.attention.qv import plan_qv
from tilewright._ops.plan import Plan
from tilewright._ops.route import L2_BYTES, STREAM_BYTES
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import dtype_name, has_whole_rows, padded_shape


def plan_attention(plan: Plan, call: Call, out: Tensor, lse: Tensor | None) -> None:
    if call.new_k is not None:
        call = _plan_append(plan, call)
    if not out.numel() or not batch_size(call):
        return
    if call.qv is not None:
        plan_qv(plan, call, call.qv, out, lse)
        return
    mods = Bindings(plan, call)
    shape = shape_of(call, mods)
    config, schedule, partials = _choose(shape, plan.sms, call.spare_sms)
    where = sequences(call, shape, config.tables)
    if listed_mask := mods.listed_mask(config.block_m, config.block_n, config.tables, where):
        config = replace(config, functions=config.functions._replace(listed_mask=listed_mask))

    target = out
    if not has_whole_rows(out):
        target = plan.scratch(padded_shape(out.shape, out.dtype), out.dtype)
        if call.q_starts is not None:  # rows of no sequence keep what they hold
            plan.copy(out, target[..., : out.shape[-1]])
    arguments = _operands(plan, call, shape, config) | where | _scoring(plan, call, config) | mods.arguments
    arguments |= {"out": batched(target, 4), "lse": None if lse is None else batched(lse, 3)}
    arguments |= _scratch(plan, shape, config, schedule, partials)
    build = decode_kernel if config.decodes else wide_head_kernel if config.cluster > 1 else forward_kernel
    plan.launch(kernel_for(build, config), **arguments, **schedule)
    if config.pack_gqa and partials and not (config.decodes and arguments["counters"] is not None):
        shared = {name: arguments.get(name) for name in (*Results._fields, *Partials._fields)}
        blocks = combining_blocks(min(shape.likely_max_seqlen_q * shape.group, WARPGROUP_M), config.out_columns)
        kernel = kernel_for(combine_kernel, config.out_dtype, config.out_columns)
        plan.launch(kernel, **shared, **group_arguments(shape.group), blocks=blocks)
    if target is not out:
        plan.copy(target[..., : out.shape[-1]], out)


def _scratch(plan: Plan, shape: Shape, config: Config, schedule: dict[str, Any], partials: int) -> dict[str, Any]:
    if config.decodes:
        needs_counters = partials > 0 and division.last_split_combines(shape, config, schedule["places"])
    else:
        needs_counters = partials > 0 or config.pack_gqa or schedule["look_ahead"] > 0
    arguments: dict[str, Any] = {"counters": plan.counters() if needs_counters else None}
    if config.pack_gqa:
        rows = min(shape.max_seqlen_q * shape.group, config.block_m)
        shapes = Partials.shapes(partials, rows, config.out_columns)
        tensors = plan.scratches(shapes, (torch.float32, torch.float32, torch.int32)) if partials else [None] * 3
        arguments |= zip(Partials._fields, tensors, strict=True)
    if config.split_kv:
        size = partials * config.cluster, *config.strips_shape
        arguments["strips"] = plan.scratch(size, torch.float32) if partials else None
    if config.promotion == "global":
        size = schedule["workers"] * config.cluster, *config.strips_shape
        arguments["promoted"] = plan.scratch(size, torch.float32)
    return arguments


def _choose(shape: Shape, sms: int, spare_sms: int) -> tuple[Config, dict[str, Any], int]:
    """The configuration, its schedule's arguments, and how many partial results it may leave."""
    schedule, sms = heuristics.choose_schedule(shape, sms, is_persistent=spare_sms > 0), max(sms - spare_sms, 1)
    if schedule == "decode":
        places = division.decode_places(shape, sms)
        config = heuristics.decode_config(shape, shares_sms=places * shape.kv_heads > sms)
        return config, {"places": places}, places * shape.kv_heads if places > shape.batch else 0
    if schedule == "batch":
        config = heuristics.batch_config(shape)
        workers = max(sms // config.cluster, 1)
        partials, l2_keys = division.most_partials(shape, config, workers), L2_BYTES // shape.token_bytes
        return config, {"workers": workers, "max_partials": partials, "l2_keys": l2_keys}, partials
    config = heuristics.tiles_config(shape, sms)
    divided: Any = division.divide_tiles(shape, config, sms)
    # With tables, one kernel serves all lengths.
    config = replace(config, split_kv=config.tables == "all" or divided.shares > 0)
    return config, divided._asdict(), divided.shares + divided.tiles - divided.whole_tiles


def _operands(plan: Plan, call: Call, shape: Shape, config: Config) -> dict[str, Any]:
    arguments: dict[str, Any] = {"q": batched(addressable(plan, call.q), 4)}
    for name, tensor in ("k", call.k), ("v", call.v):
        arguments[name] = batched(tensor if config.loader == "elements" else addressable(plan, tensor), 4)
    if config.loader != "tma":
        _, multiplier, shift = Divisor.of(shape.page_size)
        arguments |= {"page_table": call.page_table, "page_size": shape.page_size}
        arguments |= {"page_multiplier": multiplier, "page_shift": shift}
    is_read_once = shape.max_seqlen_q * shape.group <= config.block_m
    kv_bytes = shape.batch * shape.kv_heads * shape.seen_keys * shape.token_bytes
    return arguments | {"evict_first": is_read_once and kv_bytes < STREAM_BYTES}


def _scoring(plan: Plan, call: Call, config: Config) -> dict[str, Any]:
    arguments = scoring(call) | {"empty_lse": call.empty_lse}
    if config.tables == "all":
        arguments["sink"] = wide_sink(plan, call.sink)
    for name in SCALES if config.descale else ():
        factors = getattr(call, name)
        arguments[name] = None if factors is None else factors.expand(batch_size(call), call.k.shape[-2])
    return arguments


def _plan_append(plan: Plan, call: Call) -> Call:
    """Returns the call that follows, with the turned queries and the new lengths."""
    assert call.new_k is not None and call.new_v is not None
    q, cos, new_lengths = call.q, call.rotary_cos, plan.scratch((batch_size(call),), torch.int32)
    rotary: dict[str, Any] = {}
    if cos is not None:
        q = plan.scratch(q.shape, q.dtype)
        rotary = {"q": batched(call.q, 4), "turned_q": batched(q, 4), "q_starts": call.q_starts}
        rotary |= {"cos": cos, "sin": call.rotary_sin, "positions": call.rotary_positions}
    plan.launch(
        kernel_for(append_kernel, dtype_name(call.k.dtype), None if cos is None else dtype_name(cos.dtype)),
        k=call.k,
        v=call.v,
        new_k=batched(call.new_k, 4),
        new_v=batched(call.new_v, 4),
        lengths=call.k_lengths,
        new_lengths=new_lengths,
        new_starts=call.new_starts,
        cache_rows=call.cache_rows,
        page_table=call.page_table,
        blocks=max(batch_size(call), call.new_k.shape[:-2].numel(), 0 if cos is None else q.shape[:-2].numel()),
        max_seqlen_k=key_capacity(call),
        interleaved=int(call.rotary_interleaved),
        queries_advance=int(call.queries_advance),
        **rotary,
    )
    return call._replace(q=q, k_lengths=new_lengths)


def plan_merge(plan: Plan, call: Merge, out: Tensor, lse: Tensor) -> None:
    plan.launch(
        kernel_for(merge_kernel, dtype_name(out.dtype)), parts=call.parts, part_lse=call.part_lse, out=out, lse=lse
    )
