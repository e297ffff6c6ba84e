"""The plan of a GEMM: one launch, with copies around it for whatever TMA cannot address."""

import math

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.gemm.config import BScales, Config, Tiling
from tilewright._kernels.gemm.grouping import BATCHED
from tilewright._kernels.gemm.sm90 import gemm
from tilewright._kernels.gemm.sm90_fp8 import fp8_gemm
from tilewright._kernels.gemm.sm90_gated_fp8 import gated_fp8_gemm
from tilewright._kernels.gemm.sm90_gather_k import gathering_gemm
from tilewright._kernels.gemm.sm90_swap_ab import swapped_gemm
from tilewright._kernels.gemm.sm90_swap_ab_fp8 import swapped_fp8_gemm
from tilewright._kernels.gemm.stream_k import FLAGS_PER_BLOCK, handover_shape
from tilewright._ops import counters
from tilewright._ops.gemm.call import Call, has_column_scales, whole_scales
from tilewright._ops.gemm.heuristics import UNTILED, Choice, Shape, cache_hints, choose, clusters_needed, k_splits
from tilewright._ops.plan import Plan
from tilewright._runtime.kernel import Kernel, kernel_for
from tilewright._runtime.tensors import VECTOR_BYTES, dtype_name, has_aligned_rows, has_whole_rows, padded_shape


def plan_gemm(plan: Plan, call: Call, out: Tensor, tiling: Tiling | None = None) -> None:
    """A `tiling` overrides the cost model's choice, so that others can be measured."""
    grouping, groups = call.grouping, call.groups
    n, k = out.shape[-1], call.a.shape[-1]
    if out.numel() == 0:
        return
    if k == 0 or call.b.numel() == 0:
        _plan_without_terms(plan, call, out)
        return

    # TMA clips only along an axis that is not the contiguous one, and `wgmma` cannot transpose FP8.
    (scales, b_scales), cuts_k = _scales(call), grouping.axis == "k"
    either = (True,) if scales else (True, False)
    a, b = (x[:1] if grouping is BATCHED and x.stride(0) == 0 else x for x in (call.a, call.b))
    a, a_k_major = operand(plan, a, either if grouping.is_dense else (not cuts_k,))
    b, b_k_major = operand(plan, b.mT, (False,) if cuts_k else either)
    if groups is not None and not groups.is_contiguous():
        groups = plan.aligned_copy(groups)
    target = out
    if not has_whole_rows(out):
        target = plan.scratch(padded_shape(out.shape, out.dtype), out.dtype)
        if not grouping.writes_all_rows:
            plan.copy(out, target[..., :n])
    add, add_kind = _addend(plan, call, out, target)

    kind = Config(
        grouping=grouping,
        dtype=dtype_name(a.dtype),
        out_dtype=dtype_name(out.dtype),
        a_k_major=a_k_major,
        b_k_major=b_k_major,
        add=add_kind,
        add_in_pairs=add is not None and add.stride(2) == 1 and math.gcd(2, n, add.stride(0), add.stride(1)) == 2,
        k_splits=k_splits(grouping, n, k * a.itemsize),
        tiling=UNTILED,
        b_scales=b_scales,
    )
    a, b, targets = stacked(a), stacked(b), stacked(target)
    shape = Shape(out.shape[-2], n, k, max(len(b), len(targets)), call.expected_rows, call.alignment)
    if grouping.sums_batches:
        shape = shape._replace(k=k * cdiv(len(b), len(targets)), groups=len(targets))
    choice = Choice(tiling) if tiling else choose(kind, shape, plan.sms, is_capped=plan.options.sm_limit > 0)
    config = kind._replace(tiling=choice.tiling)
    optional = {name: tensor for name, tensor in {"add": add, "groups": groups}.items() if tensor is not None}
    blocks = _blocks(plan, config, shape)
    plan.launch(
        gemm_kernel(config),
        a=a,
        b=b,
        out=targets,
        alignment=call.alignment,
        blocks=blocks,
        **cache_hints(config, shape, plan.sms)._asdict(),
        **optional,
        **scales,
        **_stream_arguments(plan, config, shape, blocks, choice.may_stream),
    )
    if target is not out:
        plan.copy(target[..., :n], out)


def gemm_kernel(config: Config) -> Kernel:
    if config.swap_ab:
        return kernel_for(swapped_fp8_gemm if config.is_scaled else swapped_gemm, config)
    if config.activation:
        return kernel_for(gated_fp8_gemm, config)
    return kernel_for(fp8_gemm if config.is_scaled else gathering_gemm if config.gathers else gemm, config)


def _scales(call: Call) -> tuple[dict[str, Tensor], BScales]:
    """The kernel's arguments, which are views with any strides, and its configuration's `b_scales`."""
    if call.b_scale is None:
        return {}, ""
    a_scale, b_scale = whole_scales(call)
    arguments = {"a_scale": stacked(a_scale), "b_scale": stacked(b_scale.mT)}
    if not has_column_scales(call.b, call.b_scale):
        return arguments, "block"
    return arguments, "epilogue" if call.b_scale.shape[-2] < b_scale.shape[-2] else "column"


def _addend(plan: Plan, call: Call, out: Tensor, target: Tensor) -> tuple[Tensor | None, str]:
    """The stack of matrices that the kernel loads and adds, if any, and its configuration's `add`."""
    if call.accumulate and target is out:
        return (None, "in place") if out.dtype == torch.float32 else (stacked(out), "out")
    add = out if call.accumulate else call.add
    if add is None:
        return None, ""
    if add.data_ptr() % VECTOR_BYTES:
        add = plan.aligned_copy(add if add.dim() else add[None])
    return stacked(add.expand(out.shape)), dtype_name(add.dtype)


def stacked(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None]


def operand(plan: Plan, tensor: Tensor, orders: tuple[bool, ...]) -> tuple[Tensor, bool]:
    """`tensor[..., rows, k]` as it lies in memory, and whether k is contiguous there. Copies if no order fits."""
    views = [(tensor if k_major else tensor.mT, k_major) for k_major in orders]
    for view, k_major in views:
        if has_aligned_rows(view):
            return view, k_major
    view, k_major = min(views, key=lambda pair: pair[0].stride(-1))
    return plan.aligned_copy(view), k_major


def _blocks(plan: Plan, config: Config, shape: Shape) -> int:
    clusters = clusters_needed(config, shape)
    return clusters * config.cluster if config.tiling.cluster_split_k else persistent_blocks(plan, config, clusters)


def _stream_arguments(
    plan: Plan, config: Config, shape: Shape, blocks: int, may_stream: bool
) -> dict[str, Tensor | None]:
    if not config.tiling.stream_k:
        return {}
    is_one_wave = clusters_needed(config, shape) * config.cluster <= blocks
    if not may_stream or is_one_wave or blocks * FLAGS_PER_BLOCK > counters.COUNT:
        return {"sums": None, "flags": None}
    return {"sums": plan.scratch((blocks, *handover_shape(config)), torch.float32), "flags": plan.counters()}


def persistent_blocks(plan: Plan, config: Config, clusters: int) -> int:
    """For so many tiles, where a cluster's count as one."""
    resident = plan.resident_clusters(gemm_kernel(config)) if config.cluster > 1 else None
    return min(clusters, plan.sms // config.cluster, resident or plan.sms) * config.cluster


def _plan_without_terms(plan: Plan, call: Call, out: Tensor) -> None:
    if call.groups is not None and call.grouping.is_masked:
        plan.apply(_zero_counted_rows, out, call.groups)
    elif call.add is not None:
        plan.copy(call.add, out)
    elif not call.accumulate:
        plan.apply(Tensor.zero_, out)


def _zero_counted_rows(out: Tensor, counts: Tensor) -> None:
    is_counted = torch.arange(out.shape[1], device=out.device) < counts[:, None]
    out.masked_fill_(is_counted[..., None], 0)
