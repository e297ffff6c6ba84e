"""Split-KV: the partial results of tiles whose keys several blocks share, in global scratch.

A partial result is stored in strips of some columns, in which its rows lie end to end. One more strip holds each row's
maximum and sum. Nobody waits: the last block to finish a tile combines them all, in the order of the keys.
"""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.parameters import table
from tilewright._kernels.attention.promotion import promoted_shape
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.softmax import LOWEST, OnlineSoftmax, Partial


def partial_shape(config: Config) -> tuple[int, int, int]:
    """A warp reads whole lines: of 8 rows of an accumulator, or of the one row that it combines when they are few."""
    strip = 32 if config.pack_gqa else 8
    return T.ceildiv(config.head_dim_v, strip) + 1, config.decode_rows or config.block_m, strip


class Scratch(NamedTuple):
    counters: T.GlobalTensor  # zeros, which the kernel leaves as zeros
    partials: T.GlobalTensor
    promoted: T.GlobalTensor

    @staticmethod
    def parameters(config: Config) -> "Scratch":
        partials = T.Tensor((T.dynamic("partial_count"), *partial_shape(config)), T.float32)
        promoted = T.Tensor((T.dynamic("promoted_count"), *promoted_shape(config)), T.float32)
        tensors = partials if config.split_kv else None, promoted if config.promotion == "global" else None
        return Scratch._make((table("counters", 1, T.int32), *tensors))


def _partials_at_once(config: Config) -> int:
    """Of how many the registers hold a row. A persistent block also keeps the state of its loop in them."""
    if config.consumers == 3 or config.q_in_regs:
        return 4
    if config.head_dim_v <= 128:
        return 16
    return 8 if config.decode_rows else 4


class SplitKV:
    @T.macro
    def __init__(self, config: Config, scratch: Scratch) -> None:
        """From the second on, `counters` say how many splits of each consumer's rows have arrived."""
        self.config, self.partials, self.counters = config, scratch.partials, scratch.counters
        self.strip = self.partials.shape[-1]
        self.arrivals = T.alloc_shared(config.consumers, T.int32)

    def _place(self, partial: T.Int) -> T.Expr:
        return partial * self.config.cluster + T.block_rank_in_cluster()

    @T.macro
    def store(self, consumer: T.Int, rows: Rows, softmax: OnlineSoftmax, acc_o: T.RegisterTile) -> None:
        place, start, last = self._place(rows.work.partial), consumer * WARPGROUP_M, self.partials.shape[1] - 1
        partials = T.bounded(self.partials, 2, start + rows.count()) if self.config.pack_gqa else self.partials
        for i, j in T.Parallel(*acc_o.shape):
            partials[place, j // self.strip, start + i, j % self.strip] = acc_o[i, j]
        for i in T.Parallel(WARPGROUP_M):
            partials[place, last, start + i, 0] = softmax.row_max[i]
            partials[place, last, start + i, 1] = softmax.row_sum[i]

    @T.macro
    def is_last(self, consumer: T.Int, work: Work) -> T.Expr:
        """Counts a partial result that has been stored."""
        T.sync_threads()
        if T.elect():
            counter = 1 + self._place(work.first_partial) * self.config.consumers + consumer
            arrived = T.atomic_add(self.counters[counter], 1, "acq_rel", return_prev=True) + 1
            if arrived == work.splits:
                T.atomic_exchange(self.counters[counter], 0)
            self.arrivals[consumer] = arrived
        T.sync_threads()
        return T.uniform(self.arrivals[consumer] - work.splits) == 0

    @T.macro
    def combine(self, consumer: T.Int, partial: T.Expr, softmax: OnlineSoftmax, acc_o: T.RegisterTile) -> None:
        """Takes in all of a consumer's rows, some columns at a time, or the loads would fill the registers."""
        config, place, start, columns = self.config, self._place(partial), consumer * WARPGROUP_M, acc_o.shape[1]
        other = Partial(T.alloc_fragment(WARPGROUP_M, T.float32), T.alloc_fragment(WARPGROUP_M, T.float32))
        for i in T.Parallel(WARPGROUP_M):
            other.row_max[i] = self.partials[place, -1, start + i, 0]
            other.row_sum[i] = self.partials[place, -1, start + i, 1]
        ours, theirs = softmax.combine(other)
        spare = config.registers.consumer - (columns + config.block_n) // 2
        spare -= config.head_dim // 4 if config.pack_gqa and config.q_in_regs else 0
        width = 64 if spare >= 96 else 16 if config.consumers == 3 or config.is_fp8 else 32
        for first in T.static_range(0, columns, width):
            for i, j in T.Parallel(WARPGROUP_M, min(width, columns - first)):
                stored = self.partials[place, (first + j) // self.strip, start + i, (first + j) % self.strip]
                acc_o[i, first + j] = acc_o[i, first + j] * ours[i] + stored * theirs[i]
            if columns > 128:  # or ptxas issues the next columns' loads here too, and spills
                T.anew()
                T.sync_threads()

    @T.macro
    def combine_rows(self, row: T.Expr, work: Work, softmax: OnlineSoftmax, acc_o: T.RegisterTile) -> None:
        """Takes in one row of all splits for each warp. Latency is all that counts, so many are loaded at once.

        Each lane works out the weight of one split.
        """
        (rows, width), weight, cluster = acc_o.shape, T.alloc_var(T.float32), self.config.cluster
        first, count, at_once = work.first_partial, T.uniform(work.splits), _partials_at_once(self.config)
        partials = T.bounded(self.partials, 0, self._place(first + count))
        for done in T.serial(0, count, at_once, unroll=False):
            start = T.assume_within(self._place(first + done), 0, 1 << 30)
            stored = [T.alloc_fragment(acc_o.shape, T.float32) for _ in T.static_range(at_once)]
            for lane, fragment in enumerate(stored):
                for i, j in T.Parallel(rows, width):
                    fragment[i, j] = partials[start + lane * cluster, j // self.strip, row + i, j % self.strip]
            others = Partial(T.alloc_fragment((rows, 32), T.float32), T.alloc_fragment((rows, 32), T.float32))
            for i, lane in T.Parallel(rows, 32):
                own, counts = start + lane * cluster, lane < T.min(count - done, at_once)
                others.row_max[i, lane] = partials[own, -1, row + i, 0] if counts else LOWEST
                others.row_sum[i, lane] = partials[own, -1, row + i, 1] if counts else 0.0

            ours, theirs = softmax.combine_many(others)
            for i, lane in T.Parallel(rows, 32):
                weight = theirs[i, lane]
            weights = [T.shfl_sync(weight, lane) for lane in T.static_range(at_once)]
            for i, j in T.Parallel(rows, width):
                terms = [fragment[i, j] * factor for fragment, factor in zip(stored, weights, strict=True)]
                acc_o[i, j] = sum(terms, acc_o[i, j] * ours[i])
