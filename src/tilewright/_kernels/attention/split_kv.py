"""Split-KV for the tiles of a last wave, which have few splits each. It needs no second kernel.

A partial result is stored in strips of some columns, in which its rows lie end to end. One more strip holds each row's
maximum and sum. Nobody waits: the last block to finish a tile combines them all, in the order of the keys.
"""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import STRIP, Config
from tilewright._kernels.attention.partials import Partials
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.parameters import table
from tilewright._kernels.common.softmax import OnlineSoftmax, Partial


class Scratch(NamedTuple):
    counters: T.GlobalTensor  # zeros, which the kernel leaves as zeros
    strips: T.GlobalTensor
    partials: Partials | None
    promoted: T.GlobalTensor

    @staticmethod
    def parameters(config: Config) -> "Scratch":
        strips = T.Tensor((T.dynamic("strips_count"), *config.strips_shape), T.float32) if config.split_kv else None
        partials = Partials.parameters(config.out_columns) if config.pack_gqa else None
        promoted = T.Tensor((T.dynamic("promoted_count"), *config.strips_shape), T.float32)
        counters = table("counters", 1, T.int32, True)
        return Scratch._make((counters, strips, partials, promoted if config.promotion == "global" else None))


@T.macro
def is_last_split(counters: T.GlobalTensor, counter: T.Int, splits: T.Int, shared: T.SharedTile, word: T.Int) -> T.Expr:
    """A warpgroup counts the partial result that it has stored. Its threads hear the count through a shared word."""
    T.sync_threads()
    if T.elect():
        arrived = T.atomic_add(counters[counter], 1, "acq_rel", return_prev=True) + 1
        if arrived == splits:
            T.atomic_exchange(counters[counter], 0)
        shared[word] = arrived
    T.sync_threads()
    return T.uniform(shared[word] - splits) == 0


class SplitKV:
    @T.macro
    def __init__(self, config: Config, scratch: Scratch) -> None:
        """From the second on, `counters` say how many splits of each consumer's rows have arrived."""
        self.config, self.strips, self.counters = config, scratch.strips, scratch.counters
        self.arrivals = T.alloc_shared(config.consumers, T.int32)

    def _place(self, partial: T.Int) -> T.Expr:
        return partial * self.config.cluster + T.block_rank_in_cluster()

    @T.macro
    def complete(self, consumer: T.Int, work: Work, softmax: OnlineSoftmax, acc_o: T.RegisterTile) -> T.Expr:
        """Returns whether `acc_o` is whole, and so to be stored."""
        is_whole = T.alloc_var(T.bool, True)
        if T.uniform(work.splits) > 1:
            self._store(consumer, work, softmax, acc_o)
            counter = 1 + self._place(work.first_partial) * self.config.consumers + consumer
            is_whole = is_last_split(self.counters, counter, work.splits, self.arrivals, consumer)
            if is_whole:
                softmax.clear()
                T.clear(acc_o)
                for split in T.serial(T.uniform(work.splits), unroll=False):
                    T.anew()
                    self._combine(consumer, work.first_partial + split, softmax, acc_o)
        return is_whole

    @T.macro
    def _store(self, consumer: T.Int, work: Work, softmax: OnlineSoftmax, acc_o: T.RegisterTile) -> None:
        strips, place, start = self.strips, self._place(work.partial), consumer * WARPGROUP_M
        last = strips.shape[1] - 1
        for i, j in T.Parallel(*acc_o.shape):
            strips[place, j // STRIP, start + i, j % STRIP] = acc_o[i, j]
        for i in T.Parallel(WARPGROUP_M):
            strips[place, last, start + i, 0] = softmax.row_max[i]
            strips[place, last, start + i, 1] = softmax.row_sum[i]

    @T.macro
    def _combine(self, consumer: T.Int, partial: T.Expr, softmax: OnlineSoftmax, acc_o: T.RegisterTile) -> None:
        """Takes in all of a consumer's rows, some columns at a time, or the loads would fill the registers."""
        config, place, start, columns = self.config, self._place(partial), consumer * WARPGROUP_M, acc_o.shape[1]
        other = Partial(T.alloc_fragment(WARPGROUP_M, T.float32), T.alloc_fragment(WARPGROUP_M, T.float32))
        for i in T.Parallel(WARPGROUP_M):
            other.row_max[i] = self.strips[place, -1, start + i, 0]
            other.row_sum[i] = self.strips[place, -1, start + i, 1]
        ours, theirs = softmax.combine(other)
        spare = config.registers.consumer - (columns + config.block_n) // 2
        width = 64 if spare >= 96 else 16 if config.consumers == 3 or config.is_fp8 else 32
        for first in T.static_range(0, columns, width):
            for i, j in T.Parallel(WARPGROUP_M, min(width, columns - first)):
                stored = self.strips[place, (first + j) // STRIP, start + i, (first + j) % STRIP]
                acc_o[i, first + j] = acc_o[i, first + j] * ours[i] + stored * theirs[i]
            if columns > 128:  # or ptxas issues the next columns' loads here too, and spills
                T.anew()
                T.sync_threads()
