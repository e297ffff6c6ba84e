"""A prefix sum over the warps of a whole block, with one barrier."""

import tilewright.language as T
from tilewright._kernels.common.scan import warp_scan


class BlockScan:
    """Calls take turns on two buffers, so they need no barrier between them."""

    @T.macro
    def __init__(self, threads: int) -> None:
        self.warps, self.barrier = threads // 32, T.alloc_named_barrier(threads)
        self.totals = T.alloc_shared((2, self.warps), T.int32, swizzle=0)
        self.turn = T.alloc_var(T.int32)

    def sync(self) -> None:
        """A barrier of the whole block, in whatever role."""
        T.sync_threads(self.barrier)

    @T.macro
    def over_warps(self, in_warp: T.Expr) -> tuple[T.Expr, T.Expr]:
        """The sum of each warp's value over the earlier warps, and over all."""
        warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
        self.turn ^= 1
        if lane == 0:
            self.totals[self.turn, warp] = in_warp
        self.sync()
        total = self.totals[self.turn, lane] if lane < self.warps else 0
        return T.warp_sum(total if lane < warp else 0), T.warp_sum(total)

    @T.macro
    def over_threads(self, count: T.Expr) -> tuple[T.Expr, T.Expr]:
        """The sum over the earlier threads, and over all."""
        in_lanes_before = warp_scan(count) - count
        in_warps_before, total = self.over_warps(T.warp_sum(count))
        return in_warps_before + in_lanes_before, total
