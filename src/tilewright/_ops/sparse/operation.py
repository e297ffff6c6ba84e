"""Sparse attention as flat functions of tensors and scalars: a shape function, the operation and its `out=` form."""

import math

import torch
from torch import Tensor

from tilewright._kernels.sparse import VALUES
from tilewright._ops.errors import ArgumentError
from tilewright._ops.route import has_kernels, note_fallback, served
from tilewright._ops.sparse.arguments import ROW_ALIGNMENT, check_arguments
from tilewright._ops.sparse.plan import prepare, recall
from tilewright._ops.sparse.reference import reference_into

Results = tuple[Tensor, Tensor, Tensor]


def empty_results(q: Tensor, out: Tensor | None = None) -> Results:
    """Unwritten `out`, `max_logits` and `lse` for these queries."""
    queries, heads, _ = q.shape
    max_logits = q.new_empty(queries, heads, dtype=torch.float32)
    return q.new_empty(queries, heads, VALUES) if out is None else out, max_logits, torch.empty_like(max_logits)


def forward(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, lengths: Tensor | None, sink: Tensor | None, base_2: bool
) -> Results:
    """`out`, `max_logits` and `lse`; with `base_2` the last two are logarithms in that base."""
    return _run(None, q, kv, indices, scale, lengths, sink, base_2)


def forward_into(
    out: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
    base_2: bool,
) -> tuple[Tensor, Tensor]:
    """Like `forward`, but fills `out` and returns the other two."""
    _, max_logits, lse = _run(out, q, kv, indices, scale, lengths, sink, base_2)
    torch.autograd.graph.increment_version(out)
    return max_logits, lse


def _run(
    out: Tensor | None,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
    base_2: bool,
) -> Results:
    key, launch = recall(out, q, kv, indices, scale, lengths, sink, base_2)
    if launch is None:
        check_arguments(q, kv, indices, scale, lengths, sink, out)
    if out is not None and _overlaps_any(out, q, kv, indices, lengths, sink):
        apart, max_logits, lse = _run(None, q, kv, indices, scale, lengths, sink, base_2)
        return out.copy_(apart), max_logits, lse
    results = out, max_logits, lse = empty_results(q, out)
    if launch is None and not lse.numel():
        return results
    out_at, q_at, kv_at = out.data_ptr(), q.data_ptr(), kv.data_ptr()
    if (out_at | q_at | kv_at) % ROW_ALIGNMENT:
        name = "q" if q_at % ROW_ALIGNMENT else "kv" if kv_at % ROW_ALIGNMENT else "out"
        raise ArgumentError(name, "must start on a 16-byte boundary")
    if launch is None and not has_kernels(q.device):
        note_fallback(q.device)
        reference_into(*results, q, kv, indices, scale, lengths, sink)
        return (out, max_logits.div_(math.log(2)), lse.div_(math.log(2))) if base_2 else results
    launch = launch or prepare(key, results, q, kv, indices, scale, lengths, sink, base_2)
    lengths_at, sink_at = 0 if lengths is None else lengths.data_ptr(), 0 if sink is None else sink.data_ptr()
    launch(out_at, max_logits.data_ptr(), lse.data_ptr(), q_at, kv_at, indices.data_ptr(), lengths_at, sink_at)
    served["kernel"] += 1
    return results


def _overlaps_any(out: Tensor, *inputs: Tensor | None) -> bool:
    for tensor in inputs:
        if tensor is not None and torch._C._is_alias_of(out, tensor):  # type: ignore[attr-defined]
            (start, end), (other_start, other_end) = _span(out), _span(tensor)
            if start < other_end and other_start < end:
                return True
    return False


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
