"""The plans of FP8 layers with many rows to an expert. A tile's rows are tokens, as in `tw.grouped_matmul`."""

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.gemm.config import SCALE_BLOCK, Config
from tilewright._kernels.gemm.grouping import DENSE, M_GROUPED_ALIGNED
from tilewright._kernels.moe.dispatch import dispatch_fp8
from tilewright._kernels.moe.sort import Tables
from tilewright._ops.gemm.call import Call as Product
from tilewright._ops.gemm.checks import FP8
from tilewright._ops.gemm.heuristics import Shape, cache_hints, clusters_needed
from tilewright._ops.gemm.launch import gemm_kernel, operand, persistent_blocks, plan_gemm, stacked
from tilewright._ops.moe import heuristics
from tilewright._ops.moe.call import Gated, Layer, activation_of
from tilewright._ops.moe.products import Rows, whole_scale
from tilewright._ops.plan import Plan
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import dtype_name, has_aligned_rows

_GROUPING = M_GROUPED_ALIGNED  # with an alignment of 1. It leaves the rows past the last expert's alone.


def plan_dispatch(plan: Plan, call: Layer, tables: Tables) -> Rows:
    x, (pairs, d) = call.x, (call.ids.numel(), call.x.shape[1])
    values, scales = plan.scratches([(pairs, d), (cdiv(d, SCALE_BLOCK), pairs)], [FP8, torch.float32])
    plan.launch(
        kernel_for(dispatch_fp8, dtype_name(x.dtype)),
        x=x if has_aligned_rows(x) else plan.aligned_copy(x),
        rows=tables.rows.view(call.ids.shape),
        values=values,
        scales=scales,
    )
    return Rows(values, scales.T)


def plan_gate_and_up(plan: Plan, call: Layer | Gated, rows: Rows, out: Rows, ends: Tensor | None = None) -> None:
    """`out.scales`, if it has any, lie column by column."""
    assert rows.scales is not None
    weights, _ = operand(plan, stacked(call.gate_up), (True,))
    groups, n, k = weights.shape
    shape = Shape(len(rows.values), n, k, groups)
    config = Config(
        grouping=DENSE if ends is None else _GROUPING,
        dtype=dtype_name(FP8),
        out_dtype=dtype_name(out.values.dtype),
        a_k_major=True,
        b_k_major=True,
        add="",
        add_in_pairs=False,
        k_splits=1,
        tiling=heuristics.wide_fp8_tiling(shape.n, ends is not None, plan.sms),
        b_scales="block",
        activation=activation_of(call),
    )
    optional = {"groups": ends, "out_scale": None if out.scales is None else out.scales.T}
    plan.launch(
        gemm_kernel(config),
        a=rows.values[None],
        b=weights,
        out=out.values[None],
        a_scale=rows.scales[None],
        b_scale=whole_scale(call.gate_up_scale, call.gate_up),
        alignment=1,
        blocks=persistent_blocks(plan, config, clusters_needed(config, shape)),
        **cache_hints(config, shape, plan.sms)._asdict(),
        **{name: tensor for name, tensor in optional.items() if tensor is not None},
    )


def plan_down(plan: Plan, call: Layer, rows: Rows, out: Tensor, ends: Tensor) -> None:
    scale = whole_scale(call.down_scale, call.down)
    assert scale is not None
    plan_gemm(
        plan, Product(rows.values, call.down.mT, _GROUPING.name, ends, a_scale=rows.scales, b_scale=scale.mT), out
    )
