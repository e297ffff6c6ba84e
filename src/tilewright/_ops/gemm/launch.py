"""The plan of a GEMM: one launch, with copies around it for whatever TMA cannot address."""

import math

import torch
from torch import Tensor

from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.sm90 import gemm
from tilewright._ops.gemm.call import Call
from tilewright._ops.gemm.heuristics import Shape, cache_hints, choose, clusters_needed
from tilewright._ops.plan import Plan
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import PIECE_BYTES, dtype_name, has_aligned_rows, has_whole_rows, padded_shape


def plan_gemm(plan: Plan, call: Call, out: Tensor) -> None:
    form, groups = call.form, call.groups
    add = out if call.accumulate else call.add
    if out.numel() == 0:
        return
    if call.a.shape[-1] == 0 or call.b.numel() == 0:
        _plan_without_terms(plan, call, add, out)
        return

    # TMA clips only along an axis that is not the contiguous one.
    either, by_depth = (True, False), form.startswith("depth")
    a, a_k_major = _operand(plan, call.a, either if form == "dense" else (not by_depth,))
    b, b_k_major = _operand(plan, call.b.mT, (False,) if by_depth else either)
    if groups is not None and not groups.is_contiguous():
        groups = plan.aligned_copy(groups)
    n, target = out.shape[-1], out
    if not has_whole_rows(out):
        target = plan.scratch(padded_shape(out.shape, out.dtype), out.dtype)
        if form in ("counts", "labels", "aligned_ends"):  # these leave some rows as they are
            plan.copy(out, target[..., :n])
    add_kind = "" if add is None else dtype_name(add.dtype)
    if call.accumulate and target is out and out.dtype == torch.float32:
        add, add_kind = None, "in place"
    elif call.accumulate and target is out:
        add_kind = "out"
    if add is not None:
        add = _stacked((plan.aligned_copy(add) if add.data_ptr() % PIECE_BYTES else add).expand(out.shape))
    in_pairs = add is not None and add.stride(2) == 1 and math.gcd(2, n, add.stride(0), add.stride(1)) == 2

    a, b, padded = _stacked(a), _stacked(b), _stacked(target)
    shape = Shape(padded.shape[1], n, call.a.shape[-1], max(len(b), len(padded)), call.expected_rows, call.alignment)
    dtypes = dtype_name(a.dtype), dtype_name(out.dtype)
    config = choose(
        form, *dtypes, a_k_major, b_k_major, add_kind, in_pairs, shape, plan.sms, bool(plan.options.sm_limit)
    )
    band_rows, streams_a, streams_b = cache_hints(config, shape, plan.sms)
    optional = {name: x for name, x in {"add": add, "groups": groups}.items() if x is not None}
    plan.launch(
        kernel_for(gemm, config),
        a=a,
        b=b,
        out=padded,
        alignment=call.alignment,
        blocks=_blocks(plan, config, shape),
        band_rows=band_rows,
        streams_a=streams_a,
        streams_b=streams_b,
        **optional,
    )
    if target is not out:
        plan.copy(target[..., :n], out)


def _stacked(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None]


def _operand(plan: Plan, tensor: Tensor, orders: tuple[bool, ...]) -> tuple[Tensor, bool]:
    """`tensor[..., rows, k]` as it lies in memory, and whether k is contiguous there. Copies if no order fits."""
    views = [(tensor if k_major else tensor.mT, k_major) for k_major in orders]
    for view, k_major in views:
        if has_aligned_rows(view):
            return view, k_major
    view, k_major = min(views, key=lambda pair: pair[0].stride(-1))
    return plan.aligned_copy(view), k_major


def _blocks(plan: Plan, config: Config, shape: Shape) -> int:
    clusters = clusters_needed(config, shape)
    if not config.tiling.spread:
        resident = plan.resident_clusters(kernel_for(gemm, config)) if config.cluster > 1 else None
        clusters = min(clusters, plan.sms // config.cluster, resident or plan.sms)
    return clusters * config.cluster


def _plan_without_terms(plan: Plan, call: Call, add: Tensor | None, out: Tensor) -> None:
    if call.groups is not None and call.form == "counts":
        plan.apply(_zero_counted_rows, out, call.groups)
    elif add is None:
        plan.apply(Tensor.zero_, out)
    elif add is not out:
        plan.copy(add, out)


def _zero_counted_rows(out: Tensor, counts: Tensor) -> None:
    is_counted = torch.arange(out.shape[1], device=out.device) < counts[:, None]
    out.masked_fill_(is_counted[..., None], 0)
