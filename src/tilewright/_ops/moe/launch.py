"""The plans of gated layers. A layer of experts is a sort, two products, and a weighted sum."""

import torch
from torch import Tensor

from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._kernels.gemm.grouping import K_GROUPED
from tilewright._kernels.moe.sort import Tables
from tilewright._ops.gemm.call import Call as Product
from tilewright._ops.gemm.checks import FP8
from tilewright._ops.gemm.launch import plan_gemm, stacked
from tilewright._ops.moe import heuristics, products, wide_fp8
from tilewright._ops.moe.call import Gated, GatedBackward, Layer, LayerBackward, activation_of, halves
from tilewright._ops.moe.heuristics import Load
from tilewright._ops.moe.products import Rows, Weights, input_rows, packed, plan_product, whole_scale
from tilewright._ops.plan import Plan
from tilewright._runtime.tensors import has_aligned_rows


def _load(plan: Plan, call: Layer | LayerBackward) -> Load:
    return Load(len(call.x), call.ids.numel(), len(call.gate_up), call.gate_up.dtype == FP8, plan.sms)


def _gate_and_up(call: Layer | Gated, bias: Tensor | None) -> Weights:
    matrices = halves(stacked(call.gate_up), 1, call.interleaved).unbind(1)
    bias = None if bias is None else stacked(halves(bias, -1, call.interleaved))
    return Weights(matrices, whole_scale(call.gate_up_scale, call.gate_up), bias)


def _by_pair(plan: Plan, rows: Rows, tables: Tables, room: Tensor | None) -> tuple[Rows, Tensor | None]:
    """The tokens' rows, and the list by which a product gathers them. If there is `room`, they are sorted into it."""
    if room is None:
        return rows, tables.tokens
    return Rows(products.plan_dispatch(plan, rows.values, tables, room)), None


def plan_layer(plan: Plan, call: Layer, out: Tensor, preactivation: Tensor | None) -> None:
    if call.ids.numel() == 0:
        plan.apply(Tensor.zero_, out)
        return
    load, (_, d, f) = _load(plan, call), call.down.shape
    dispatches, second = heuristics.dispatches(load, f), heuristics.second_tiling(load, d, f)
    gathering = heuristics.first_tiling(load, f, is_gated=True, quantizes=load.is_fp8)
    first = heuristics.sorted_gated_tiling(load, f) if dispatches else gathering
    tables = products.plan_sort(plan, call.ids, load, (first, second))
    shapes = (load.pairs, d), (load.pairs, f), (f // SCALE_BLOCK, load.pairs) if load.is_fp8 else (1,)
    results, values, scales = plan.scratches(shapes, [out.dtype, call.down.dtype, torch.float32])
    hidden = Rows(values, scales.T if load.is_fp8 else None)
    if call.gate_up_bias is None and heuristics.prefers_wide_fp8(load):
        wide_fp8.plan_gate_and_up(plan, call, wide_fp8.plan_dispatch(plan, call, tables), hidden, tables.ends)
    else:
        rows, listed = _by_pair(plan, input_rows(plan, call.x, load.is_fp8), tables, results if dispatches else None)
        plan_product(
            plan,
            rows,
            _gate_and_up(call, call.gate_up_bias),
            hidden,
            load,
            first,
            tiles=tables.tiles[0],
            listed=listed,
            activation=activation_of(call),
            preactivation=preactivation,
        )
    if call.down_bias is None and heuristics.prefers_wide_fp8(load):
        wide_fp8.plan_down(plan, call, hidden, results, tables.ends)
    else:
        bias = None if call.down_bias is None else call.down_bias[:, None]
        down = Weights((call.down,), whole_scale(call.down_scale, call.down), bias)
        plan_product(plan, hidden, down, Rows(results), load, second, tiles=tables.tiles[1])
    products.plan_combine(plan, results, tables.rows.view(call.ids.shape), call.weights, out)


def plan_layer_backward(
    plan: Plan,
    call: LayerBackward,
    of_x: Tensor | None,
    of_gate_up: Tensor | None,
    of_down: Tensor | None,
    of_weights: Tensor,
    of_bias: Tensor | None,
) -> None:
    """The sort runs again, which costs less than keeping its tables would."""
    if call.ids.numel() == 0:
        for result in of_x, of_gate_up, of_down, of_bias:
            if result is not None:
                plan.apply(Tensor.zero_, result)
        return
    load, (_, d, f), dtype = _load(plan, call), call.down.shape, call.x.dtype
    dispatches, second = heuristics.dispatches(load, f), heuristics.second_tiling(load, d, 2 * f)
    first = heuristics.second_tiling(load, f, d) if dispatches else heuristics.first_tiling(load, f, is_gated=False)
    tables = products.plan_sort(plan, call.ids, load, (first, second))
    hidden, of_pre = plan.scratch((load.pairs, f), dtype), plan.scratch((load.pairs, 2, f), dtype)
    by_pair = plan.scratch((load.pairs, d), dtype) if dispatches or of_x is not None else None
    room = by_pair if dispatches else None  # for the gradient, then for x, and last for the gradient of x
    gradient, listed = _by_pair(plan, input_rows(plan, call.gradient), tables, room)
    plan_product(
        plan, gradient, Weights((call.down.mT,)), Rows(hidden), load, first, tiles=tables.tiles[0], listed=listed
    )
    products.plan_activation_backward(
        plan,
        activation_of(call),
        gradient=hidden,
        preactivation=packed(plan, call.preactivation),
        of_preactivation=of_pre,
        rows=tables.rows,
        weights=packed(plan, call.weights).view(-1),
        of_weights=of_weights.view(-1),
    )
    of_pre = (packed(plan, of_pre.mT) if call.interleaved else of_pre).view(load.pairs, 2 * f)
    if of_down is not None:
        products.plan_weight_gradient(plan, hidden, gradient.values, listed, tables.ends, of_down.mT)
    if of_gate_up is not None:
        x, listed = _by_pair(plan, input_rows(plan, call.x), tables, room)
        products.plan_weight_gradient(plan, of_pre, x.values, listed, tables.ends, of_gate_up)
    if of_bias is not None:
        ones = plan.scratch((load.pairs, 8), dtype)
        plan.apply(lambda tensor: tensor.fill_(1), ones)
        plan_gemm(plan, Product(ones[:, :1].T, of_pre, K_GROUPED.name, tables.ends), of_bias[:, None])
    if of_x is not None and by_pair is not None:
        plan_product(
            plan, Rows(of_pre), Weights((call.gate_up.mT,)), Rows(by_pair), load, second, tiles=tables.tiles[1]
        )
        products.plan_combine(plan, by_pair, tables.rows.view(call.ids.shape), None, of_x)


def plan_gated(plan: Plan, call: Gated, out: Tensor, preactivation: Tensor | None) -> None:
    if out.numel() == 0:
        return
    load = Load(len(out), len(out), 1, call.gate_up.dtype == FP8, plan.sms)
    x = input_rows(plan, call.x, load.is_fp8)
    target = out if has_aligned_rows(out) else plan.scratch(out.shape, out.dtype)
    if call.bias is None and heuristics.prefers_wide_fp8(load):
        wide_fp8.plan_gate_and_up(plan, call, x, Rows(target))
    else:
        weights, tiling = _gate_and_up(call, call.bias), heuristics.sorted_gated_tiling(load, out.shape[1])
        plan_product(
            plan, x, weights, Rows(target), load, tiling, activation=activation_of(call), preactivation=preactivation
        )
    if target is not out:
        plan.copy(target, out)


def plan_gated_backward(plan: Plan, call: GatedBackward, result: Tensor) -> None:
    if result.numel():
        tensors = {"gradient": packed(plan, call.gradient), "preactivation": packed(plan, call.preactivation)}
        products.plan_activation_backward(plan, activation_of(call), **tensors, of_preactivation=result)
