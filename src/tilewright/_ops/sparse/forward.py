"""Sparse attention as flat functions of tensors and scalars: a shape function, the operation and its `out=` form."""

import math

import torch
from torch import Tensor

from tilewright._ops.errors import ArgumentError
from tilewright._ops.route import note_fallback
from tilewright._ops.sparse.arguments import ROW_ALIGNMENT, VALUE_SIZE, check_arguments
from tilewright._ops.sparse.reference import reference_into

Results = tuple[Tensor, Tensor, Tensor]


def empty_results(q: Tensor) -> Results:
    """Unwritten `out`, `max_logits` and `lse` for these queries."""
    return q.new_empty((*q.shape[:2], VALUE_SIZE)), *empty_statistics(q)


def empty_statistics(q: Tensor) -> tuple[Tensor, Tensor]:
    max_logits = q.new_empty(q.shape[:2], dtype=torch.float32)
    return max_logits, torch.empty_like(max_logits)


def forward(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, lengths: Tensor | None, sink: Tensor | None, base_2: bool
) -> Results:
    """`out`, `max_logits` and `lse`; with `base_2` the last two are logarithms in that base."""
    check_arguments(q, kv, indices, scale, lengths, sink, None)
    results = empty_results(q)
    _fill(*results, q, kv, indices, scale, lengths, sink, base_2)
    return results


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
    check_arguments(q, kv, indices, scale, lengths, sink, out)
    statistics = empty_statistics(q)
    _fill(out, *statistics, q, kv, indices, scale, lengths, sink, base_2)
    return statistics


def _fill(out, max_logits, lse, q, kv, indices, scale, lengths, sink, base_2) -> None:  # type: ignore[no-untyped-def]
    for name, tensor in ("q", q), ("kv", kv), ("out", out):
        if tensor.data_ptr() % ROW_ALIGNMENT and tensor.numel():
            raise ArgumentError(name, "must start on a 16-byte boundary")
    note_fallback(q.device)
    reference_into(out, max_logits, lse, q, kv, indices, scale, lengths, sink)
    if base_2:
        max_logits /= math.log(2)
        lse /= math.log(2)
