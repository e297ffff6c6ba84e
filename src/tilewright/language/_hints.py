"""Hints, which never change a result. Those without a use here are accepted, so that TileLang's programs run."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any

import numpy as np

from tilewright._ir import arith, layouts
from tilewright._ir.buffers import Buffer, Scope, flattened
from tilewright._ir.dtypes import int32, int64
from tilewright._ir.expr import Expr, Var, evaluate
from tilewright._ir.layout_fitting import layout_of_holders
from tilewright._ir.source import KernelError
from tilewright.language._scopes import current

_KEYWORDS = {
    *("annotations", "batch", "coalesced_width", "disable_tma", "eviction_policy", "explicit", "group", "k_pack"),
    *("loop_layout", "order", "prefer_async", "prefer_instruction", "scope", "stage", "sync", "unroll_factor"),
    "use_tma",
}


def ignore(hints: Mapping[str, Any]) -> None:
    """Checks that a call's remaining keywords are hints."""
    if unknown := hints.keys() - _KEYWORDS:
        raise KernelError(f"this call has no keyword `{min(unknown)}`")


class GemmWarpPolicy(IntEnum):
    """How warps share an accumulator. `FullRow` gives each warp whole rows, which makes row reductions cheap."""

    Square = 0
    FullRow = 1
    FullCol = 2


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Starts the grid's blocks in panels of this many rows or columns, so that they share more of the L2 cache."""
    if order not in ("row", "col", "column") or int(panel_size) < 0:
        raise KernelError(f'T.use_swizzle takes a size and the order "row" or "column", not {panel_size}, {order!r}')
    current().program.raster = (int(order == "row"), int(panel_size)) if enable and panel_size else None


class Layout:
    """`forward_fn` maps an element's indices to those of its place, in a row-major array that holds just as many."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any] | None = None, **details: Any) -> None:
        self.shape, self.forward_fn, self._details = shape, forward_fn, details


def _fragment_layout(fragment: Buffer, hint: Layout) -> layouts.Layout | None:
    """A `T.Fragment` maps an element to its thread and its register. Any that we cannot express is ignored."""
    parts = [hint._details.get(name) for name in ("forward_thread_fn", "forward_index_fn")]
    indices = [Var("index", int32, (0, size - 1)) for size in fragment.shape]
    every = dict(zip(indices, np.indices(fragment.shape, np.int32).reshape(len(indices), -1), strict=True))
    with suppress(Exception):
        places = hint.forward_fn(*indices) if hint.forward_fn else [part(*indices) for part in parts if part]
        thread, register = (evaluate(arith.lift(x), every) + np.zeros(math.prod(fragment.shape), int) for x in places)
        return layout_of_holders(fragment.shape, thread, register)
    return None


def _placement(tensor: Buffer, layout: Any) -> Callable[[Sequence[Expr]], Expr]:
    forward = layout.forward_fn if isinstance(layout, Layout) else layout
    if not callable(forward) or not all(isinstance(size, int) for size in tensor.shape):
        raise KernelError(f"a layout on the global tensor `{tensor.name}` needs a function, and sizes that are known")

    def place(indices: Sequence[Expr]) -> list[Expr]:
        result = forward(*indices)
        return [arith.cast(index, int64) for index in (result if isinstance(result, tuple | list) else [result])]

    anywhere = place([Var("index", int32, (0, size - 1)) for size in tensor.shape])
    shape = [index.hi + 1 for index in anywhere]
    if math.prod(shape) != math.prod(tensor.shape) or any(index.lo for index in anywhere):
        raise KernelError(f"this layout spreads {tensor!r} over {shape}, which is another number of elements")
    return lambda indices: flattened(place(indices), shape)


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """A hint for on-chip tiles. It does move the elements of a global tensor."""
    for buffer, layout in layout_map.items():
        if isinstance(buffer, Buffer) and buffer.scope is Scope.GLOBAL:
            buffer.placement = _placement(buffer, layout)
        elif isinstance(buffer, Buffer) and buffer.scope is Scope.FRAGMENT and isinstance(layout, Layout):
            buffer.hinted_layout = _fragment_layout(buffer, layout)


def no_effect(*arguments: Any, **keywords: Any) -> None:
    """A hint that the compiler has no use for."""
