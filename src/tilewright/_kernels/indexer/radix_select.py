"""A whole block finds the k-th largest of a range of scores, and lists in order those that pass a test.

Each warpgroup runs this as a copy of a replicated role.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.block_scan import BlockScan
from tilewright._kernels.common.scan import warp_scan

DIGIT_BITS = 11
BINS = 1 << DIGIT_BITS
VECTOR = 4  # neighbouring scores of one thread
WARP_VECTOR = 32 * VECTOR
_ZERO, _SIGN_OFF, _NAN = 0x8000_0000, 0x7FFF_FFFF, 0x7F80_0001


@T.macro
def to_key(score: T.Expr, less: T.Int = 0) -> T.Expr:
    """A uint32 that is smaller for a better score, as `torch.topk` has them: both zeros are equal, and NaN is best."""
    magnitude, zero = T.min(T.reinterpret(score, T.uint32) & _SIGN_OFF, _NAN), T.uint32(_ZERO) - less
    return zero + magnitude if score < 0 else zero - magnitude


@T.macro
def from_key(key: T.Expr) -> T.Expr:
    return T.reinterpret(key if key > T.uint32(_ZERO) else T.uint32(_ZERO) - key, T.float32)


class Chunk(NamedTuple):
    """A thread's part of a step through the scores. Bit i of `live` tells whether `values[i]` is in the range."""

    base: T.Expr  # where the block's step starts
    values: list[T.Expr]
    indices: list[T.Expr]
    live: T.Expr


class Scores(NamedTuple):
    """`data[row, start:end]`, in global or shared memory. `aligned` is as much of `data` as whole vectors can read."""

    data: T.GlobalTensor | T.SharedTile
    aligned: T.GlobalTensor | T.SharedTile
    row: T.Int
    start: T.Int
    end: T.Int
    vectors: int  # that a thread takes in one step: at most 4
    is_padded: bool = False  # with -inf, to whole runs of a warp. It then starts at 0, and needs no masks.

    @property
    def span(self) -> int:
        """A warp's run."""
        return self.vectors * WARP_VECTOR

    @property
    def origin(self) -> T.Expr:
        """Where the first step starts: on a line, so that no warp's load touches more of those than it must."""
        return T.assume_within(self.start, 0) // 64 * 64

    @T.macro
    def chunks(self, threads: int) -> Iterator[Chunk]:
        """All the block's threads make the same steps, in which each warp has a run of its own."""
        span, count, thread = self.span, self.vectors * VECTOR, T.get_thread_binding()
        tile = T.alloc_fragment((4, span), T.float32, layout=T.row_layout((4, span), 32, VECTOR))
        values, origin = T.alloc_local(count, T.float32), self.origin
        T.clear(values)
        for step in T.serial(T.ceildiv(T.assume_within(self.end - origin, 0), threads * count), unroll=False):
            base = origin + step * threads * count
            of_group, of_warp = base + thread // 128 * 4 * span, base + thread // 32 * span
            first = of_warp + thread % 32 * VECTOR
            indices = [first + i // VECTOR * WARP_VECTOR + i % VECTOR for i in T.static_range(count)]
            if of_group < self.end:
                if self.is_padded or T.min(of_group + 4 * span, self.end) <= self.aligned.shape[1]:
                    for warp, i in T.Parallel(4, span):
                        tile[warp, i] = self.aligned[self.row, of_group + warp * span + i]
                    for warp, i in T.Parallel(4, span):
                        values[i // WARP_VECTOR * VECTOR + i % VECTOR] = tile[warp, i]
                else:
                    for i, index in enumerate(indices):
                        values[i] = self.data[self.row, index]
            live = T.alloc_var(T.int32, (1 << count) - 1)
            if self.is_padded:
                live = live if of_warp < self.end else 0
            elif of_warp < self.start or self.end < of_warp + span:
                live = 0
                for i in T.static_range(0, count, VECTOR):
                    low, high = T.clamp(self.start - indices[i], 0, VECTOR), T.clamp(self.end - indices[i], 0, VECTOR)
                    live |= (1 << high) - (1 << low) << i
            yield Chunk(base, [values[i] for i in T.static_range(count)], indices, live)


class Cut(NamedTuple):
    """Of the `ties + surplus` scores in the bin that ends with `key`, `ties` complete the count that was asked for."""

    key: T.Expr
    ties: T.Expr
    surplus: T.Expr


class RadixSelect:
    @T.macro
    def __init__(self, threads: int) -> None:
        """A barrier must pass before its first use."""
        self.threads, self.scan = threads, BlockScan(threads)
        # A spare bin takes what does not count, which costs less than a branch.
        # Only for unsigned counts does ptxas merge the lanes that add 1 to the same bin.
        self.histogram = T.alloc_shared(BINS + VECTOR, T.uint32, swizzle=0)
        self.found = T.alloc_shared(3, T.int32)
        for first in T.static_range(0, BINS, threads):
            self.histogram[first + T.get_thread_binding()] = 0
        if T.get_thread_binding() == 0:
            self.histogram[BINS] = 0

    @T.macro
    def find_cut(self, scores: Scores, count: T.Int, slack: T.Int = 0) -> Cut:
        """Narrows the bin of the `count`-th best score by a digit a pass, until its surplus is at most `slack`.

        The last digit is short, so its histogram reaches past the bin. Those scores are worse, and change nothing.
        """
        low, bits_left = T.alloc_var(T.uint32), T.alloc_var(T.int32, 32 - DIGIT_BITS)
        wanted, surplus = T.alloc_var(T.int32, count), T.alloc_var(T.int32)
        while True:
            shift = T.uint32(T.assume_within(bits_left, 0, 32 - DIGIT_BITS))
            for chunk in scores.chunks(self.threads):
                if chunk.live != 0:
                    for i, value in enumerate(chunk.values):
                        place = T.min(to_key(value, less=low) >> shift, BINS)  # better scores wrap, and land there too
                        T.atomic_add(self.histogram[place if scores.is_padded or chunk.live & 1 << i != 0 else BINS], 1)
            digit, wanted, surplus = self._find_bin(wanted)
            low += T.uint32(digit) << shift
            if surplus <= slack or bits_left == 0:
                break
            bits_left = T.max(bits_left - DIGIT_BITS, 0)
        return Cut(low + (T.uint32(1) << T.assume_within(bits_left, 0, 32 - DIGIT_BITS)) - 1, wanted, surplus)

    @T.macro
    def _find_bin(self, wanted: T.Expr) -> list[T.Expr]:
        """The bin of the `wanted`-th best, its rank there, and how many follow it. Clears the histogram."""
        run, thread = BINS // self.threads, T.get_thread_binding()
        tile = T.alloc_fragment((128, run), T.uint32, layout=T.row_layout((128, run), 1, run))
        counts = T.alloc_local(run, T.int32)
        self.scan.sync()
        for owner, i in T.Parallel(128, run):
            tile[owner, i] = self.histogram[(thread // 128 * 128 + owner) * run + i]
        for owner, i in T.Parallel(128, run):
            counts[i] = tile[owner, i]
            self.histogram[(thread // 128 * 128 + owner) * run + i] = 0
        own = sum((counts[i] for i in T.static_range(1, run)), counts[0])
        in_warp = T.warp_sum(own)
        in_warps_before, _ = self.scan.over_warps(in_warp)
        if in_warps_before < wanted <= in_warps_before + in_warp:  # only this warp needs a scan
            rank = T.alloc_var(T.int32, wanted - in_warps_before - warp_scan(own) + own)
            for i in T.static_range(run):
                if 0 < rank <= counts[i]:
                    self.found[0], self.found[1], self.found[2] = thread * run + i, rank, counts[i] - rank
                rank -= counts[i]
        self.scan.sync()
        return [self.found[word] for word in T.static_range(3)]

    @T.macro
    def compact(
        self,
        scores: Scores,
        test: Callable[[T.Expr, T.Expr], T.Expr],
        emit: Callable[[T.Expr, T.Expr, T.Expr], None],
        room: T.Int | None = None,
        each_step: Callable[[T.Expr], None] | None = None,
    ) -> T.Expr:
        """Calls `emit(position, score, index)` where `test(score, index)` holds, and returns how often it does.

        Positions follow the order of the indices. If more than `room` pass, only some of them are emitted.
        """
        total = T.alloc_var(T.int32)
        for chunk in scores.chunks(self.threads):
            if each_step is not None:
                each_step(chunk.base)
            passed, vectors = T.alloc_var(T.int32), range(scores.vectors)
            for i, (value, index) in enumerate(zip(chunk.values, chunk.indices, strict=True)):
                if test(value, index):
                    passed |= 1 << i
            passed &= chunk.live
            # A warp has at most 128 in each vector, so one scan serves four vectors, a byte each.
            counts = sum((T.uint32(T.popcount(passed & 15 << VECTOR * v)) << 8 * v for v in vectors), T.uint32(0))
            through = warp_scan(counts)
            in_lanes_before, in_warp = through - counts, T.shfl_sync(through, 31)
            in_warps_before, in_step = self.scan.over_warps(T.warp_sum(T.popcount(passed)))
            first = total + in_warps_before
            total += in_step
            if passed != 0 and (room is None or total <= room):
                for v in T.static_range(scores.vectors):
                    position = T.alloc_var(T.int32, first + T.int32(in_lanes_before >> 8 * v & 255))
                    for i in T.static_range(VECTOR * v, VECTOR * (v + 1)):
                        if passed & 1 << i != 0:
                            emit(T.assume_within(position, 0), chunk.values[i], chunk.indices[i])
                            position += 1
                    first += T.int32(in_warp >> 8 * v & 255)
        return T.uniform(total)
