"""The exact top k of each row, in the order of their columns, from one read of the scores.

1. A sample of the row gives a threshold that a few more than k scores are likely to reach.
2. One pass gathers those candidates in shared memory. A cluster's blocks share this pass.
3. A radix select among the candidates finds the k-th largest, and all before it are written out.

The sample decides only the time. If the candidates are too few or too many, step 3 runs on the row itself.
"""

import math
from collections.abc import Callable

import tilewright.language as T
from tilewright._kernels.common.parameters import table
from tilewright._kernels.indexer.config import TopKConfig
from tilewright._kernels.indexer.radix_select import VECTOR, RadixSelect, Scores, from_key, to_key

CAPACITY = 8192  # candidates
CANDIDATES_PER_STEP = 4096
FEWEST_SAMPLES = 2048
LONG_ROWS = 1 << 18, 1 << 19  # from each of these lengths on, the sample is twice as large
SIGMAS = 4  # the threshold's margin, in standard deviations of the sample's count


def topk_kernel(config: TopKConfig) -> T.Program:
    """`starts`, `ends` and `page_table` may have no elements. `aligned` is as in `Scores`, and may have none too."""
    rows, width, count, aligned_rows = T.dynamic("rows width count aligned_rows")
    out_row, scores_row = T.dynamic("out_row scores_row", T.int64)
    aligned_row = T.dynamic("aligned_row", T.int64, multiple=VECTOR)
    aligned_shape = aligned_rows, T.dynamic("aligned_width", multiple=VECTOR)

    @T.prim_func
    def topk(
        out: T.StridedTensor((rows, count), (out_row, 1), T.int32, aligned=False),
        scores: T.StridedTensor((rows, width), (scores_row, 1), config.dtype, aligned=False),
        aligned: T.StridedTensor(aligned_shape, (aligned_row, 1), config.dtype),
        starts: table("starts", 1, T.int32),
        ends: table("ends", 1, T.int32),
        page_table: table("table", 2, T.int32),
        page_size: T.int32,
        rows_per_sequence: T.int32,
    ) -> None:
        with T.ClusterKernel(rows * config.cluster, cluster_dims=config.cluster, threads=config.threads) as block:
            T.annotate_min_blocks_per_sm(config.blocks_per_sm)
            with T.replicated(*T.static_range(config.threads // 128), auto_sync=False):
                row, top = block // config.cluster, TopK(config)
                T.wait_for_prior_grid()
                start = T.clamp(starts[row], 0, width)
                end = T.clamp(ends[row], start, width) if ends.shape[0] > 0 else width
                top.run(Scores(scores, aligned, row, start, end, vectors=4), out)
                if page_size > 0 and top.rank == 0:
                    top.sync()
                    sequence = row // rows_per_sequence
                    to_slots(out, row, page_table, sequence, T.assume_within(page_size, 1), config.threads)

    return topk


class TopK:
    @T.macro
    def __init__(self, config: TopKConfig) -> None:
        self.threads, self.cluster, self.lookahead = config.threads, config.cluster, config.prefetch_steps
        self.rank = T.block_rank_in_cluster() if config.cluster > 1 else 0
        self.select = RadixSelect(config.threads)
        self.values = T.alloc_shared((1, CAPACITY), T.float32, swizzle=0)
        self.columns = T.alloc_shared(CAPACITY, T.int32, swizzle=0)
        self.counts = T.alloc_shared(1, T.int32)

    def sync(self) -> None:
        self.select.scan.sync()

    def candidates(self, count: T.Int, per_step: int) -> Scores:
        return Scores(
            self.values, self.values, 0, 0, count, max(per_step // (self.threads * VECTOR), 1), is_padded=True
        )

    @T.macro
    def run(self, scores: Scores, out: T.GlobalTensor) -> None:
        row, length, count = scores.row, T.assume_within(scores.end - scores.start, 0), out.shape[1]
        if length <= count:
            for i in T.serial(T.get_thread_binding() if self.rank == 0 else count, count, self.threads, unroll=False):
                out[row, i] = i if i < length else -1
        else:
            size = T.ceildiv(length, self.cluster * 512) * 512
            first = scores.start + T.min(self.rank * size, length)
            own = scores._replace(start=first, end=first + T.min(size, scores.end - first))
            threshold = T.alloc_var(T.float32, -math.inf)
            if length > CAPACITY:
                threshold = self.estimate(scores, own, count)
            found = self.filter(own, threshold)
            if self.rank == 0:
                if count <= found <= CAPACITY:
                    self.write(
                        self.candidates(found, CANDIDATES_PER_STEP),
                        lambda index: self.columns[index] - scores.start,
                        out,
                        row,
                    )
                else:
                    self.write(scores._replace(vectors=2), lambda index: index - scores.start, out, row)

    @T.macro
    def prefetch(self, scores: Scores, base: T.Int, steps: range) -> None:
        """Keeps memory busy while the block counts and waits."""
        size = self.threads * scores.vectors * VECTOR
        if T.get_thread_binding() == 0:
            for step in T.static_range(steps.start, steps.stop):
                first = base + step * size
                T.tma_prefetch(scores.data[scores.row, first], T.min(size, scores.end - first))

    @T.macro
    def estimate(self, scores: Scores, own: Scores, count: T.Expr) -> T.Expr:
        """The sample is short runs at nearly even distances. Their jitter keeps it out of step with any period."""
        length = T.assume_within(scores.end - scores.start, CAPACITY)
        doublings = sum(T.int32(length >= long) for long in LONG_ROWS)
        samples, distance = FEWEST_SAMPLES << doublings, length // (FEWEST_SAMPLES // VECTOR) >> doublings
        for done in T.serial(0, samples, FEWEST_SAMPLES, unroll=False):
            places = [done + i + T.get_thread_binding() for i in T.static_range(0, FEWEST_SAMPLES, self.threads)]
            runs = [place // VECTOR for place in places]
            firsts = [scores.start + run * distance + (run * 157 % 256 * (distance - VECTOR) >> 8) for run in runs]
            sample = [scores.data[scores.row, first + T.get_thread_binding() % VECTOR] for first in firsts]
            for place, value in zip(places, sample, strict=True):
                self.values[0, place] = value
        self.prefetch(own, own.origin, range(self.lookahead))  # only now, or the sample would wait for all of this
        self.sync()
        expected = T.float32(count) * T.float32(samples) * T.fast_rcp(T.float32(length))
        rank = T.min(T.int32(expected + SIGMAS * expected * T.rsqrt(expected)) + SIGMAS, samples)
        return from_key(self.select.find_cut(self.candidates(samples, FEWEST_SAMPLES), rank, slack=rank >> 2).key)

    @T.macro
    def filter(self, scores: Scores, threshold: T.Expr) -> T.Expr:
        """Gathers the cluster's candidates in its first block, and returns their number."""

        @T.macro
        def keep(position: T.Expr, value: T.Expr, column: T.Expr) -> None:
            self.values[0, position], self.columns[position] = value, column

        def prefetch(base: T.Expr) -> None:
            self.prefetch(scores, base, range(self.lookahead, self.lookahead + 1))

        found = self.select.compact(scores, lambda value, _: ~(value < threshold), keep, CAPACITY, prefetch)  # NaN too
        if self.cluster == 1:
            self.pad(found)
            self.sync()
            return found
        lane = T.get_thread_binding() % 32
        if T.get_thread_binding() == 0:
            self.counts[0] = found
        T.cluster_sync()
        theirs = T.remote(self.counts, lane % self.cluster)[0] if lane < self.cluster else 0
        before, total = T.warp_sum(theirs if lane < self.rank else 0), T.warp_sum(theirs)
        if self.rank == 0:
            self.pad(total)
        elif total <= CAPACITY:
            values, columns = T.remote(self.values, 0), T.remote(self.columns, 0)
            for i in T.serial(T.get_thread_binding(), found, self.threads, unroll=False):
                values[0, before + i], columns[before + i] = self.values[0, i], self.columns[i]
        T.cluster_sync()
        return T.uniform(total)

    @T.macro
    def pad(self, found: T.Expr) -> None:
        """Ties go to the lower index, so the padding is never taken."""
        span = self.candidates(found, CANDIDATES_PER_STEP).span
        end = T.min(T.ceildiv(T.assume_within(found, 0), span) * span, CAPACITY)
        for i in T.serial(found + T.get_thread_binding(), end, self.threads, unroll=False):
            self.values[0, i] = -math.inf

    @T.macro
    def write(self, scores: Scores, column_of: Callable[[T.Expr], T.Expr], out: T.GlobalTensor, row: T.Int) -> None:
        cut, last = self.select.find_cut(scores, out.shape[1]), T.alloc_var(T.int32, scores.end)

        @T.macro
        def note_last(position: T.Expr, _: T.Expr, index: T.Expr) -> None:
            if position == cut.ties - 1:
                self.counts[0] = index

        @T.macro
        def store(position: T.Expr, _: T.Expr, index: T.Expr) -> None:
            out[row, position] = column_of(index)

        if cut.surplus > 0:  # equal scores lie across the cut, and those up to the index `last` are taken
            self.select.compact(scores, lambda value, _: to_key(value) == cut.key, note_last)
            self.sync()
            last = self.counts[0]
        self.select.compact(scores, lambda value, index: to_key(value) + T.uint32(index > last) <= cut.key, store)


@T.macro
def to_slots(
    out: T.GlobalTensor, row: T.Int, page_table: T.GlobalTensor, sequence: T.Int, page_size: T.Expr, threads: int
) -> None:
    """Turns a row's positions into slots of the cache, and into -1 where the table names none."""
    for i in T.serial(T.get_thread_binding(), out.shape[1], threads, unroll=False):
        position = out[row, i]
        if position >= 0:
            index = T.assume_within(position, 0) // page_size
            slot = T.int64(page_table[sequence, index]) * page_size + (position - index * page_size)
            out[row, i] = T.int32(slot) if index < page_table.shape[1] and 0 <= slot < 2**31 else -1
