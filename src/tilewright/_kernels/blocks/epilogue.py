"""Sends an accumulator to global memory by TMA, one panel at a time."""

from collections.abc import Iterator
from typing import Any

import tilewright.language as T

PANEL_BYTES = 128


def panels(columns: int, dtype: Any) -> Iterator[tuple[int, int]]:
    """The first column and the width of each panel: 128 bytes wide, then narrower ones for the rest."""
    first = 0
    while first < columns:
        width = min(PANEL_BYTES // T.dtype(dtype).bytes, 1 << (columns - first).bit_length() - 1)
        yield first, width
        first += width


class Epilogue:
    """Staging for `groups` warpgroups, each with `depth` panels of 64 rows, so that stores overlap the next panel."""

    @T.macro
    def __init__(self, groups: int, depth: int, dtype: Any) -> None:
        self.depth, self.dtype = depth, dtype
        self.staging = T.alloc_shared((groups * depth, 64, PANEL_BYTES // T.dtype(dtype).bytes), dtype)
        self.turn = T.alloc_var("int32")

    @T.macro
    def store(self, group: Any, values: Any, target: Any, add: bool = False) -> None:
        """One warpgroup writes or adds a slice of a fragment, 64 rows high, to a region of the same shape."""
        for first, width in panels(values.shape[1], self.dtype):
            panel = T.overlay(self.staging[group * self.depth + self.turn], (64, width), self.dtype)
            self.turn = 0 if self.turn == self.depth - 1 else self.turn + 1
            if T.elect():
                T.tma_store_wait(self.depth - 1)
            T.sync_threads()
            T.copy(values[:, first : first + width], panel)
            T.fence_proxy_async()
            T.sync_threads()
            if T.elect():
                T.tma_store(panel, target[..., first : first + width], add=add)

    @T.macro
    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if T.elect():
            T.tma_store_wait(0)
