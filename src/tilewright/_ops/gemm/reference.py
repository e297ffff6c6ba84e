"""The products in plain PyTorch: what runs where our kernels do not, and what the tests compare them with."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import round_up
from tilewright._kernels.gemm.grouping import K_GROUPED_BY_SIZE, Grouping
from tilewright._ops.gemm.call import Call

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
    if grouping.is_dense:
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


def reference(call: Call, out: Tensor) -> None:
    """Sums in float32, or in float64 if `out` has that type."""
    wide = torch.promote_types(out.dtype, torch.float32)
    add = out if call.accumulate else call.add
    for place, left, right in _dense_gemms(call.grouping, call.a, call.b, call.groups, call.alignment):
        right, step = right.to(wide), max(_CHUNK_ELEMENTS // max(*right.shape, 1), 1)
        for first in range(0, len(left), step):
            rows = slice(first, first + step)
            acc = left[rows].to(wide) @ right
            out[place][rows] = acc if add is None else acc + add.expand(out.shape)[place][rows]
