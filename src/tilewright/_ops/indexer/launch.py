"""The plans of the indexer: one launch each. Small operands that TMA cannot load are copied first, but no cache."""

import math
from functools import partial

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.indexer.config import BLOCK_N
from tilewright._kernels.indexer.radix_select import VECTOR
from tilewright._kernels.indexer.sm90_scores import scores_kernel
from tilewright._kernels.indexer.topk import topk_kernel
from tilewright._ops.checks import check_addresses
from tilewright._ops.indexer.call import ScoresCall, TopKCall, unpack
from tilewright._ops.indexer.heuristics import choose_scores, choose_topk
from tilewright._ops.plan import Plan
from tilewright._ops.route import STREAM_BYTES
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import dtype_name, has_aligned_rows


def _loadable(plan: Plan, tensor: Tensor) -> Tensor:
    return tensor if has_aligned_rows(tensor) else plan.aligned_copy(tensor)


def _padded(plan: Plan, tensor: Tensor, axis: int, size: int) -> Tensor:
    """A contiguous copy, with zeros up to `size` on one axis."""
    padded = plan.scratch((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]), tensor.dtype)
    plan.apply(Tensor.zero_, padded)
    plan.copy(tensor, padded.narrow(axis, 0, tensor.shape[axis]))
    return padded


def _queries(plan: Plan, call: ScoresCall, heads: int) -> tuple[Tensor, Tensor]:
    """`q` and `weights`, with a row for each query and so many heads."""
    q = call.q if call.q.dim() == 4 else call.q[None]
    has_rows = 1 in q.shape[:2] or q.stride(0) == q.shape[1] * q.stride(1)
    if q.shape[2] != heads or not has_rows or not has_aligned_rows(q):
        q = _padded(plan, q, 2, heads)
    weights = _loadable(plan, call.weights) if call.weights.shape[1] == heads else _padded(plan, call.weights, 1, heads)
    return q.flatten(0, 1), weights


def _keys(plan: Plan, call: ScoresCall) -> tuple[Tensor, Tensor]:
    """The keys and their scales, in pages."""
    if call.page_table is not None:
        check_addresses(k=call.k)
        k = call.k if call.k.shape[0] else _padded(plan, call.k, 0, 1)
        return unpack(k[0][None] if k.shape[0] == 1 else k)  # a lone page may have any stride, which `view` refuses
    if (k_scale := call.k_scale) is None:
        plan.apply(partial(Tensor.fill_, value=1), k_scale := plan.scratch((call.keys,), torch.float32))
    return _loadable(plan, call.k)[None], _loadable(plan, k_scale)[None]


def plan_scores(plan: Plan, call: ScoresCall, out: Tensor) -> None:
    if not out.numel() or not call.keys:
        if call.clean:
            plan.apply(partial(Tensor.fill_, value=-math.inf), out)
        return
    starts, ends = (x if x is None or x.dim() == 2 else x[None] for x in (call.starts, call.ends))
    assert ends is not None
    heads, head_dim = round_up(call.q.shape[-2], 8), call.q.shape[-1]
    page_size = 0 if call.page_table is None else call.k.shape[1]
    config = choose_scores(ends.shape[1], heads, head_dim, dtype_name(out.dtype), page_size)
    (q, weights), (k, k_scale) = _queries(plan, call, heads), _keys(plan, call)
    plan.launch(
        kernel_for(scores_kernel, config),
        out=out,
        q=q.unflatten(1, (-1, config.head_run)).transpose(0, 1),
        weights=weights,
        k=k,
        k_scale=k_scale,
        page_table=call.page_table,
        starts=starts,
        ends=ends,
        keys=call.keys,
        relative=int(call.relative),
        clean=int(call.clean),
        stream_blocks=STREAM_BYTES // (BLOCK_N * call.k.shape[-1]) if ends.shape[1] <= config.block_q else 0,
        blocks=min(plan.sms, call.rows * cdiv(call.keys, BLOCK_N)),
    )


def plan_topk(plan: Plan, call: TopKCall, out: Tensor) -> None:
    if not out.numel():
        return
    scores, (rows, width) = call.scores, call.scores.shape
    if scores.stride(1) != 1 and width > 1:
        scores = plan.aligned_copy(scores)
    plan.launch(
        kernel_for(topk_kernel, choose_topk(rows, width, dtype_name(scores.dtype), plan.sms)),
        out=out,
        scores=scores,
        aligned=scores[:, : width // VECTOR * VECTOR] if has_aligned_rows(scores) else None,
        starts=call.starts,
        ends=call.ends,
        page_table=call.page_table,
        page_size=call.page_size or 0,
        rows_per_sequence=1 if call.page_table is None else rows // call.page_table.shape[0],
    )
