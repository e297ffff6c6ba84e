"""Hints, which never change a result. Those without a use here are accepted, so that TileLang's programs run."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from tilewright._ir.buffers import Buffer, Scope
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
    """Describes a layout for `T.annotate_layout`. The compiler chooses its own."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any] | None = None, **details: Any) -> None:
        self.shape = shape


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    for buffer in layout_map:
        if isinstance(buffer, Buffer) and buffer.scope is Scope.GLOBAL:
            raise KernelError(f"a layout on the global tensor `{buffer.name}` is not supported; index it as it lies")


def no_effect(*arguments: Any, **keywords: Any) -> None:
    """A hint that the compiler has no use for."""
