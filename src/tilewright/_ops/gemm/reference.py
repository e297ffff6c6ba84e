"""The products in plain PyTorch: what runs where our kernels do not, and what the tests compare them with."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._kernels.gemm.grouping import K_GROUPED_BY_SIZE, Grouping
from tilewright._ops.gemm.call import Call, has_column_scales, whole_scales

_CHUNK_ELEMENTS = 1 << 26


def _spans(grouping: Grouping, groups: Tensor, length: int, alignment: int) -> Iterator[slice]:
    position = 0
    for given in groups.tolist():
        begin = position
        position = min(max(begin + given if grouping is K_GROUPED_BY_SIZE else given, begin), length)
        position = min(round_up(position, alignment), length)
        yield slice(begin, position)
    if grouping.is_ragged:
        yield slice(position, length)


def _dense_gemms(
    grouping: Grouping, a: Tensor, b: Tensor, groups: Any, alignment: int
) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Each dense product, after the index of its place in the result."""
    if grouping.is_batched:
        yield from zip(range(len(b)), a.expand(len(b), -1, -1), b, strict=True)
    elif grouping.is_dense:
        yield slice(None), a, b
    elif grouping.is_masked:
        for group, count in enumerate(groups.clamp(min=0).tolist()):
            yield (group, slice(count)), a[group, :count], b[group]
    elif grouping.labels_rows:
        for block, group in enumerate(groups[::alignment].tolist()):
            if 0 <= group < len(b):
                rows = slice(block * alignment, (block + 1) * alignment)
                yield rows, a[rows], b[group]
    elif grouping.axis == "k":
        for group, span in enumerate(_spans(grouping, groups, a.shape[1], 1)):
            yield group, a[:, span], b[span]
    else:
        for group, rows in enumerate(_spans(grouping, groups, len(a), alignment)):
            yield (rows, a[rows], b[group]) if group < len(b) else (rows, a[rows, :0], b.new_empty(0, b.shape[2]))


def _joined_along_k(a: Tensor, b: Tensor, parts: int) -> Iterator[tuple[Any, Tensor, Tensor]]:
    for part in range(parts):
        share = slice(part * cdiv(len(a), parts), (part + 1) * cdiv(len(a), parts))
        yield part, a[share].transpose(0, 1).flatten(1), b[share].flatten(0, 1)


def widened(values: Tensor, scales: Tensor | None, run: tuple[int, int], wide: torch.dtype) -> Tensor:
    """A matrix times its scales, each of which covers a `run` of rows and columns."""
    if scales is None:
        return values.to(wide)
    rows, columns = values.shape
    return values.to(wide) * scales.repeat_interleave(run[0], 0)[:rows].repeat_interleave(run[1], 1)[:, :columns]


def reference(call: Call, out: Tensor) -> None:
    """Sums in float32, or in float64 if `out` has that type."""
    wide = torch.promote_types(out.dtype, torch.float32)
    add = out if call.accumulate else call.add
    gemms = _dense_gemms(call.grouping, call.a, call.b, call.groups, call.alignment)
    if call.grouping.sums_batches:
        gemms = _joined_along_k(call.a, call.b, len(out))
    scales: Iterator[tuple[Any, Any, Any]] = repeat((None, None, None))
    b_run = SCALE_BLOCK, SCALE_BLOCK
    if call.b_scale is not None:  # groups cut the scales as they cut the operands
        scales = _dense_gemms(call.grouping, *whole_scales(call), call.groups, call.alignment)
        b_run = SCALE_BLOCK, 1 if has_column_scales(call.b, call.b_scale) else SCALE_BLOCK
    for (place, left, right), (_, left_scales, right_scales) in zip(gemms, scales, strict=False):
        right, step = widened(right, right_scales, b_run, wide), max(_CHUNK_ELEMENTS // max(*right.shape, 1), 1)
        for first in range(0, len(left), step):
            rows = slice(first, first + step)
            row_scales = None if left_scales is None else left_scales[rows]
            acc = widened(left[rows], row_scales, (1, SCALE_BLOCK), wide) @ right
            out[place][rows] = acc if add is None else acc + add.expand(out.shape)[place][rows]
