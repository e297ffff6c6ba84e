"""The launches that gated layers are made of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.common.activation import Activation
from tilewright._kernels.gemm import gather
from tilewright._kernels.gemm.config import SCALE_BLOCK, Config, Tiling
from tilewright._kernels.gemm.grouping import DENSE, K_GROUPED, N_GROUPED
from tilewright._kernels.gemm.scheduler import TILE_FIELDS
from tilewright._kernels.moe import activation_backward, combine, dispatch, sort
from tilewright._ops.gemm.call import Call as Product
from tilewright._ops.gemm.checks import FP8
from tilewright._ops.gemm.heuristics import RASTER_M, Shape, clusters_needed
from tilewright._ops.gemm.launch import gemm_kernel, operand, persistent_blocks, plan_gemm, stacked
from tilewright._ops.moe import heuristics
from tilewright._ops.moe.checks import scale_shape
from tilewright._ops.plan import Plan
from tilewright._ops.quantize.call import Call as Quantize
from tilewright._ops.quantize.launch import plan_quantize
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import VECTOR_BYTES, dtype_name, has_aligned_rows, reach


class Rows(NamedTuple):
    """A row for each token or each pair, with scales if they are FP8."""

    values: Tensor
    scales: Tensor | None = None


class Weights(NamedTuple):
    """One stack of matrices `[groups, features, k]`, or the gate's and that of `up`."""

    matrices: tuple[Tensor, ...]
    scale: Tensor | None = None
    bias: Tensor | None = None  # [groups, stacks, features]


def whole_scale(scale: Tensor | None, matrices: Tensor) -> Tensor | None:
    return None if scale is None else stacked(scale.expand(scale_shape(matrices)))


def packed(plan: Plan, tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return plan.copy(tensor, plan.scratch(tensor.shape, tensor.dtype))


def input_rows(plan: Plan, x: Tensor, is_fp8: bool = False) -> Rows:
    if not is_fp8:
        return Rows(
            x if has_aligned_rows(x) and x.stride(0) > 0 and reach(x) <= gather.LARGEST else plan.aligned_copy(x)
        )
    values, scales = plan.scratches([x.shape, (cdiv(x.shape[1], SCALE_BLOCK), len(x))], [FP8, torch.float32])
    plan_quantize(plan, Quantize(x), values, scales.T)
    return Rows(values, scales.T)


def plan_sort(plan: Plan, ids: Tensor, load: heuristics.Load, tilings: tuple[Tiling, Tiling]) -> sort.Tables:
    """The tables of tiles are for these two products."""
    pairs, experts = load.pairs, load.groups
    heights = dict(zip(("first_rows", "second_rows"), map(heuristics.tile_rows, tilings), strict=True))
    most_tiles = min(pairs // min(heights.values()) + experts, pairs)
    shapes = (pairs,), (pairs,), (experts,), (2, most_tiles, TILE_FIELDS)
    tables = sort.Tables(*plan.scratches(shapes, [torch.int32] * 4))
    threads = 1024 if pairs > 4096 and experts <= 1024 else 256
    config = sort.Config(dtype_name(ids.dtype), max(1 << (experts - 1).bit_length(), threads), threads)
    span = round_up(cdiv(pairs, plan.sms * config.warps), 32)
    flat = (ids if ids.is_contiguous() else packed(plan, ids)).view(-1)
    kernel = kernel_for(sort.sort_by_expert, config)
    plan.launch(kernel, ids=flat, topk=ids.shape[1], span=span, **heights, **tables._asdict())
    return tables


def plan_dispatch(plan: Plan, x: Tensor, tables: sort.Tables, out: Tensor) -> Tensor:
    """`x` is from `input_rows`. Returns `out`, which has a row for each pair."""
    plan.launch(kernel_for(dispatch.dispatch, dtype_name(x.dtype)), x=x, rows=tables.rows.view(len(x), -1), values=out)
    return out


def plan_product(
    plan: Plan,
    rows: Rows,
    weights: Weights,
    out: Rows,
    load: heuristics.Load,
    tiling: Tiling,
    *,
    tiles: Tensor | None = None,
    listed: Tensor | None = None,
    activation: Activation | None = None,
    preactivation: Tensor | None = None,
) -> None:
    """`out = rows[listed] @ weights.T`, for the groups whose `tiles` the sort has listed, or else for one."""
    first, a_k_major = operand(plan, weights.matrices[0], (True,) if load.is_fp8 else (True, False))
    others = [operand(plan, matrices, (a_k_major,))[0] for matrices in weights.matrices[1:]]
    features, k = weights.matrices[0].shape[1:]
    config = Config(
        grouping=DENSE if tiles is None else N_GROUPED,
        dtype=dtype_name(first.dtype),
        out_dtype=dtype_name(out.values.dtype),
        a_k_major=a_k_major,
        b_k_major=True,
        add="" if weights.bias is None else dtype_name(weights.bias.dtype),
        add_in_pairs=False,
        k_splits=1,
        tiling=tiling,
        b_scales="column" if load.is_fp8 else "",
        gathers="" if listed is None else "b",
        swap_ab=True,
        activation=activation,
        keeps_preactivation=preactivation is not None,
    )
    optional = {
        "a_up": others[0] if others else None,
        "listed": listed,
        "tiles": tiles,
        "a_scale": weights.scale,
        "b_scale": None if rows.scales is None else rows.scales[None],
        "bias": weights.bias,
        "out_scale": out.scales,
        "preactivation": None if preactivation is None else preactivation.transpose(0, 1),
    }
    tiles_n = cdiv(load.pairs, heuristics.tile_rows(tiling)) if tiles is None else len(tiles)
    weight_bytes = load.busy_groups * config.a_matrices * features * k * config.operand_bytes
    plan.launch(
        gemm_kernel(config),
        a=first,
        b=rows.values[None],
        out=out.values[None],
        blocks=persistent_blocks(plan, config, tiles_n * cdiv(features, tiling.block_m * tiling.cluster_m)),
        raster_n=RASTER_M,
        evict_a_first=heuristics.evicts_weights_first(load, tiling, weight_bytes),
        **{name: tensor for name, tensor in optional.items() if tensor is not None},
    )


def plan_combine(plan: Plan, values: Tensor, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """`rows` is `[tokens, topk]`."""
    target = out if has_aligned_rows(out) else plan.scratch(out.shape, out.dtype)
    at_once = min(1 << (rows.shape[1] - 1).bit_length(), 8)
    config = combine.Config(dtype_name(out.dtype), "" if weights is None else dtype_name(weights.dtype), at_once)
    optional = {} if weights is None else {"weights": weights}
    plan.launch(kernel_for(combine.combine, config), values=values, rows=rows, out=target, **optional)
    if target is not out:
        plan.copy(target, out)


def plan_activation_backward(plan: Plan, activation: Activation, **tensors: Tensor) -> None:
    weight_dtype = dtype_name(tensors["weights"].dtype) if "weights" in tensors else ""
    config = activation_backward.Config(dtype_name(tensors["gradient"].dtype), activation, weight_dtype)
    plan.launch(kernel_for(activation_backward.activation_backward, config), **tensors)


def plan_weight_gradient(
    plan: Plan, by_pair: Tensor, other: Tensor, listed: Tensor | None, ends: Tensor, out: Tensor
) -> None:
    """`out[expert] = by_pair[rows].T @ other[listed[rows]]`, over the expert's rows. Without a list it is sorted."""
    gathers: Any = "b" if out.stride(2) == 1 else "a"
    a, b, out = (by_pair, other, out) if gathers == "b" else (other, by_pair, out.mT)
    if listed is None:
        plan_gemm(plan, Product(a.T, b, K_GROUPED.name, ends), out)
        return
    dtype, tiling = dtype_name(out.dtype), heuristics.gradient_tiling(gathers, plan.sms)
    config = Config(K_GROUPED, dtype, dtype, False, False, "", False, 1, tiling, gathers=gathers)
    clusters = clusters_needed(config, Shape(out.shape[1], out.shape[2], len(by_pair), len(out)))
    plan.launch(
        gemm_kernel(config),
        a=a[None],
        b=b[None],
        out=out,
        groups=ends,
        listed=listed,
        alignment=1,
        blocks=persistent_blocks(plan, config, clusters),
        raster_m=RASTER_M,
        evict_a_first=False,
        evict_b_first=False,
    )
