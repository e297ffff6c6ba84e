"""Accumulator promotion for FP8.

The 8-bit tensor cores keep only 14 bits of a running sum, and cut off the rest, so a long sum of values with one sign
comes out too small. At fixed keys the accumulator is therefore added to a total in true float32, and starts again.
Registers are full, so the total lies in shared memory, or for wide heads in global scratch.
"""

import tilewright.language as T
from tilewright._kernels.attention.config import STRIP, Config
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.common.softmax import OnlineSoftmax

INTERVAL = 2048  # keys, rounded up to whole blocks


class Promotion:
    """Each thread reads back only what it wrote. The last strip holds the `row_max` that the total stands under."""

    def __init__(self, config: Config, scratch: T.GlobalTensor) -> None:
        self.config, self.interval = config, T.ceildiv(INTERVAL, config.block_n) * config.block_n
        if config.promotion == "shared":
            self.total = T.alloc_shared(config.strips_shape, T.float32, swizzle=0).region
        else:
            self.total = scratch[T.get_block_binding(), :, :, :]

    def interval_start(self, key: T.Expr) -> T.Expr:
        """Keys are walked downwards, so a sum is promoted after the block at this key."""
        return T.assume_within(key, 0) // self.interval * self.interval

    @T.macro
    def add_total(
        self, consumer: T.Int, softmax: OnlineSoftmax, acc_o: T.RegisterTile, key: T.Expr, highest: T.Expr
    ) -> None:
        """Adds what was promoted before the block at `key`, if anything was."""
        if self.interval_start(highest) > key:
            T.anew()
            top, alpha, columns = consumer * WARPGROUP_M, T.alloc_fragment(WARPGROUP_M, T.float32), acc_o.shape[1]
            for i in T.Parallel(WARPGROUP_M):
                alpha[i] = softmax.weight(self.total[-1, top + i, 0], softmax.row_max[i])
            width = 32 if self.config.promotion == "global" else 16
            for first in T.static_range(0, columns, width):
                for i, j in T.Parallel(WARPGROUP_M, min(width, columns - first)):
                    stored = self.total[(first + j) // STRIP, top + i, j % STRIP]
                    acc_o[i, first + j] = T.fma(stored, alpha[i], acc_o[i, first + j])
                T.sync_warp()  # or ptxas issues all the loads at once, and spills

    @T.macro
    def promote(
        self, consumer: T.Int, softmax: OnlineSoftmax, acc_o: T.RegisterTile, key: T.Expr, highest: T.Expr
    ) -> None:
        """The accumulator then counts as empty."""
        self.add_total(consumer, softmax, acc_o, key, highest)
        T.anew()
        top = consumer * WARPGROUP_M
        for i, j in T.Parallel(*acc_o.shape):
            self.total[j // STRIP, top + i, j % STRIP] = acc_o[i, j]
        for i in T.Parallel(WARPGROUP_M):
            self.total[-1, top + i, 0] = softmax.row_max[i]
        T.sync_warp()
