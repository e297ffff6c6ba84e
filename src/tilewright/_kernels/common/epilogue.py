"""Sends an accumulator to global memory by TMA, one panel at a time."""

from collections.abc import Iterator

import tilewright.language as T

PANEL_BYTES = 128


def panels(columns: int, dtype: T.DType | str) -> Iterator[tuple[int, int]]:
    """The first column and the width of each panel: 128 bytes wide, then narrower ones for the rest."""
    first = 0
    while first < columns:
        width = min(PANEL_BYTES // T.dtype(dtype).bytes, 1 << (columns - first).bit_length() - 1)
        yield first, width
        first += width


class Epilogue:
    """Staging for `groups` warpgroups, each with `depth` panels of 64 rows, so that stores overlap the next panel.

    With `by_warp`, each warp sends the 16 rows that it holds of an accumulator, and waits for no other.
    """

    @T.macro
    def __init__(
        self, groups: int, depth: int, dtype: T.DType | str, by_warp: bool = False, over: T.SharedTile | None = None
    ) -> None:
        """The staging lies `over` that tile, if one is given."""
        self.depth, self.dtype = depth, dtype
        self.threads, self.sync = (32, T.sync_warp) if by_warp else (128, T.sync_threads)
        shape = groups * depth, 64, PANEL_BYTES // T.dtype(dtype).bytes
        self.staging = T.alloc_shared(shape, dtype) if over is None else T.overlay(over, shape, dtype)
        self.turn = T.alloc_var("int32")

    @T.macro
    def store(
        self, group: T.Int, values: T.Tile, target: T.Tile, add: bool = False, eviction: str | None = None
    ) -> None:
        """One warpgroup writes or adds a slice of a fragment, 64 rows high, to a region of the same shape.

        The region may be wider, to fill its last panel, if the columns that it has more lie beyond its tensor.
        """
        height = self.threads // 2
        # Through a shuffle, so that ptxas keeps TMA's operands in uniform registers.
        top = T.shfl_sync(T.thread_in_role() // 32, 0) % 4 * 16 if self.threads == 32 else 0
        for first, width in panels(target.shape[-1], self.dtype):
            panel = T.overlay(self.staging[group * self.depth + self.turn], (64, width), self.dtype)
            if self.threads == 32 and width < self.staging.shape[2]:  # in a narrow panel, warps' rows lie elsewhere
                self._drain()
            self.turn = 0 if self.turn == self.depth - 1 else self.turn + 1
            if T.shuffle_elect(self.threads):
                T.tma_store_wait(self.depth - 1)
            self.sync()
            filled = min(width, values.shape[1] - first)
            T.copy(values[:, first : first + filled], panel[:, :filled])
            T.fence_proxy_async()
            self.sync()
            if T.shuffle_elect(self.threads):
                part = (
                    target[top : top + height, first : first + width]
                    if height < 64
                    else target[..., first : first + width]
                )
                T.tma_store(panel[top : top + height, :], part, add=add, eviction_policy=eviction)
        if self.threads == 32 and target.shape[-1] % self.staging.shape[2]:
            self._drain()

    def _drain(self) -> None:
        self.finish()
        T.sync_threads()

    @T.macro
    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if T.shuffle_elect(self.threads):
            T.tma_store_wait(0)
