"""The indexer in plain PyTorch: the form for devices without kernels."""

import math

import torch
from torch import Tensor

from tilewright._ops.indexer.call import ScoresCall, TopKCall, unpack

CHUNK_ELEMENTS = 1 << 24  # the rows of one pass make about this many


def _chunks(rows: int, elements_per_row: int) -> list[slice]:
    step = max(CHUNK_ELEMENTS // max(elements_per_row, 1), 1)
    return [slice(first, first + step) for first in range(0, rows, step)]


def _sequence(call: ScoresCall, sequence: int) -> tuple[Tensor, Tensor | float]:
    """Its keys and their scales, in float32. A page that the cache lacks holds zeros."""
    if call.page_table is None:
        return call.k.float(), 1.0 if call.k_scale is None else call.k_scale
    pages, count = call.page_table[sequence], call.k.shape[0]
    held = call.k[pages.clamp(0, count - 1)] if count else call.k.new_zeros(len(pages), *call.k.shape[1:])
    keys, scales = unpack(held.masked_fill_(((pages < 0) | (pages >= count)).view(-1, 1, 1, 1), 0))
    return keys.float().flatten(0, 1), scales.flatten()


def scores_reference(call: ScoresCall, out: Tensor) -> None:
    if call.clean:
        out.fill_(-math.inf)
    if not call.keys or not out.numel():
        return
    queries, (heads, head_dim) = call.q.shape[-3], call.q.shape[-2:]
    ends = call.ends.reshape(-1, 1).clamp(max=call.keys)
    starts = torch.zeros_like(ends) if call.starts is None else call.starts.reshape(-1, 1).clamp(0, call.keys)
    q, columns = call.q.reshape(-1, heads, head_dim), torch.arange(out.shape[1], device=out.device)
    for sequence in range(call.rows // queries):
        keys, scales = _sequence(call, sequence)
        for part in _chunks(queries, heads * call.keys + out.shape[1]):
            rows = slice(sequence * queries + part.start, sequence * queries + min(part.stop, queries))
            scores = (q[rows].float() @ keys.T).relu_().mul_(call.weights[rows, :, None]).sum(1) * scales
            key = columns + starts[rows] * call.relative
            is_seen = (key >= starts[rows]) & (key < ends[rows])
            out[rows] = torch.where(is_seen, scores.gather(1, key.clamp(max=call.keys - 1)), out[rows])


def _slots(positions: Tensor, tables: Tensor, page_size: int) -> Tensor:
    tables = torch.nn.functional.pad(tables.long(), (0, 1), value=-1)
    slots = tables.gather(1, (positions // page_size).clamp(0, tables.shape[1] - 1)) * page_size + positions % page_size
    return slots.masked_fill_((positions < 0) | (slots < 0) | (slots >= 2**31), -1)


def topk_reference(call: TopKCall, out: Tensor) -> None:
    (rows, width), device = call.scores.shape, out.device
    columns, count = torch.arange(width, device=device), min(call.topk, width)
    out.fill_(-1)
    for part in _chunks(rows, width):
        scores = call.scores[part].float()
        start = 0 if call.starts is None else call.starts[part, None].clamp(0, width)
        is_seen = (columns >= start) & (columns < (width if call.ends is None else call.ends[part, None]))
        # Integers in the scores' order, and the column to part equal ones: `torch.topk` takes any of those.
        magnitude = scores.abs().view(torch.int32).long()
        keys = torch.where(scores < 0, -magnitude, magnitude).masked_fill_(scores.isnan(), 2**31 - 1)
        best = (keys * 2**31 - columns).masked_fill_(~is_seen, -(2**62)).topk(count, sorted=False).indices
        best = best.masked_fill_(~is_seen.expand_as(scores).gather(1, best), width).sort().values
        positions = (best - start).masked_fill_(best == width, -1)
        if call.page_table is not None and call.page_size is not None:
            sequences = torch.arange(rows, device=device)[part] // (rows // len(call.page_table))
            positions = _slots(positions, call.page_table[sequences], call.page_size)
        out[part, :count] = positions
