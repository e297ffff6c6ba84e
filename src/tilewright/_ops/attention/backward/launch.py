"""The plan of attention's backward pass: a pass over the queries, the main kernel, and another over the queries."""

from dataclasses import replace

import torch
from torch import Tensor

from tilewright._kernels.attention.seqlen import count_blocks
from tilewright._kernels.attention_bwd.config import LINE, SLAB, Config, whole_slabs
from tilewright._kernels.attention_bwd.postprocess import postprocess_kernel, sink_kernel
from tilewright._kernels.attention_bwd.preprocess import lse_kernel, preprocess_kernel
from tilewright._kernels.attention_bwd.sm90_bwd import backward_kernel
from tilewright._kernels.common.softmax import LOG2_E
from tilewright._ops.attention.arguments import addressable, batched, scoring, sequences, shape_of, wide_sink
from tilewright._ops.attention.backward import heuristics
from tilewright._ops.attention.backward.call import Backward, forward_call, learned_slots
from tilewright._ops.attention.call import batch_size, score_scale
from tilewright._ops.attention.heuristics import Shape
from tilewright._ops.attention.mods.launch import Bindings
from tilewright._ops.plan import Plan
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import has_whole_rows, padded_shape


def plan_backward(
    plan: Plan,
    call: Backward,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dsink: Tensor | None,
    delta: Tensor | None,
    *of_learned: Tensor,
) -> None:
    forward = forward_call(call)
    for gradient in of_learned:
        plan.apply(Tensor.zero_, gradient)
    if not call.q.numel() or not batch_size(forward):
        for result in dq, dk, dv, dsink, delta:
            if result is not None:
                plan.apply(Tensor.zero_, result)
        return
    mods = Bindings(plan, forward, dict(zip(learned_slots(call), of_learned, strict=True)))
    shape = shape_of(forward, mods)
    config = heuristics.base_config(shape, call.deterministic)
    schedule = heuristics.divide(
        shape, config, max(plan.sms - call.spare_sms, 1), call.deterministic, mods.differs_by_head
    )
    is_ordered = bool(schedule.is_ordered)
    config = replace(config, splits_heads=bool(schedule.heads_per_tile < shape.group))

    where = sequences(forward, shape, config.tables)
    if listed_mask := mods.listed_mask(config.block_m, config.block_n, config.tables, where, is_ordered):
        config = replace(config, functions=config.functions._replace(listed_mask=listed_mask))
    lse_unit = 1.0 if config.functions.score_mods else LOG2_E
    stats, sums = _scratch(plan, shape, config)
    order = {"order": plan.scratch((shape.batch, 2), torch.int32) if shape.k_is_packed else None}
    order = {} if config.tables == "none" else order
    dout = batched(addressable(plan, call.dout), 4)
    if delta is not None and shape.q_is_packed:
        plan.apply(Tensor.zero_, delta)
    rows = {
        name: x if x is None else batched(x, 3)
        for name, x in (("lse", call.lse), ("dlse", call.dlse), ("delta", delta))
    }
    plan.launch(
        kernel_for(preprocess_kernel, config.dtype, config.head_dim_v, config.block_m, config.block_n, config.tables),
        o=batched(addressable(plan, call.o), 4),
        dout=dout,
        stats=stats,
        lse_unit=lse_unit,
        is_ordered=is_ordered,
        **rows,
        **order,
        **sums,
        **where,
    )

    has_unseen_keys = call.k_lengths is not None or call.k_padding is not None
    targets = {"dq": _target(plan, dq, dq.dtype, is_cleared=False)}
    for name, gradient in ("dk", dk), ("dv", dv):
        dtype = torch.float32 if config.splits_heads else gradient.dtype
        targets[name] = _target(plan, gradient, dtype, is_cleared=config.splits_heads or has_unseen_keys)
    views = {name: batched(target, 4) for name, target in targets.items()}
    if dk.numel():
        arguments: dict[str, object] = {name: batched(addressable(plan, getattr(call, name)), 4) for name in "qkv"}
        arguments |= {"dout": dout, "counter": plan.counters(), "scale_log2": score_scale(forward) * LOG2_E}
        arguments |= where | order | scoring(forward) | mods.arguments | schedule._asdict()
        for part, first_slab in heuristics.launches(config):
            own: dict[str, Tensor | None] = {"dk": views["dk"], **sums} if part.dk_columns else {}
            own |= {"dv": views["dv"]} if part.dv_columns else {}
            own |= {"dkv_turns": _dkv_turns(plan, shape, config, is_ordered)} if config.splits_heads else {}
            if part.block_m != config.block_m and not first_slab:
                dv_stats = plan.scratch((*_blocks(shape, part), 2 * part.block_m), torch.float32)
                kernel = kernel_for(lse_kernel, part.block_m, config.tables)
                plan.launch(kernel, lse=rows["lse"], stats=dv_stats, lse_unit=lse_unit, **where)
            own["stats"] = stats if part.block_m == config.block_m else dv_stats
            if part.dk_columns and first_slab and is_ordered:
                plan.apply(Tensor.zero_, sums["dq_turns"])
            plan.launch(kernel_for(backward_kernel, part), first_slab=first_slab, **arguments, **own)

    spare = {"dk": None, "dv": None} if config.splits_heads else {"dk": views["dk"], "dv": views["dv"]}
    plan.launch(
        kernel_for(
            postprocess_kernel, config.dtype, whole_slabs(config.head_dim) // SLAB, config.block_m, config.tables
        ),
        dq=views["dq"],
        scale=score_scale(forward),
        **(spare if config.tables == "all" else {}),
        **sums,
        **where,
    )
    if dsink is not None:
        plan.launch(
            kernel_for(sink_kernel, config.block_m),
            stats=stats,
            sink=wide_sink(plan, call.sink),
            dsink=dsink,
            lse_unit=lse_unit,
        )
    for target, gradient in zip(targets.values(), (dq, dk, dv), strict=True):
        if target is not gradient:
            plan.copy(target[..., : gradient.shape[-1]], gradient)


def _blocks(shape: Shape, config: Config) -> tuple[int, int]:
    return shape.heads, count_blocks(shape.q_is_packed, shape.batch, shape.max_seqlen_q, config.block_m)


def _scratch(plan: Plan, shape: Shape, config: Config) -> tuple[Tensor, dict[str, Tensor]]:
    blocks = _blocks(shape, config)
    lines = whole_slabs(config.head_dim) * config.block_m // LINE
    stats, dq_sums = plan.scratches([(*blocks, 2 * config.block_m), (*blocks, lines, LINE)], [torch.float32] * 2)
    return stats, {"dq_sums": dq_sums, "dq_turns": plan.scratch(blocks, torch.int32)}


def _target(plan: Plan, gradient: Tensor, dtype: torch.dtype, is_cleared: bool) -> Tensor:
    """The gradient, or scratch of a type and with rows that TMA can write."""
    target = gradient
    if dtype != gradient.dtype or not has_whole_rows(gradient):
        target = plan.scratch(padded_shape(gradient.shape, gradient.dtype), dtype)
    if is_cleared:
        plan.apply(Tensor.zero_, target)
    return target


def _dkv_turns(plan: Plan, shape: Shape, config: Config, is_ordered: bool) -> Tensor | None:
    if not is_ordered:
        return None
    n_blocks = count_blocks(shape.k_is_packed, shape.batch, shape.max_seqlen_k, config.block_n)
    turns = plan.scratch((shape.kv_heads, n_blocks, 4 * config.consumers), torch.int32)
    plan.apply(Tensor.zero_, turns)
    return turns
