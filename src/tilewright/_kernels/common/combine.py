"""The second kernel of split-KV: it combines a tile's partial results, always in the same order.

Each partial result has its blocks, and those of a tile share its output. So each reads about as much as one partial
holds, however many splits there are. Where splits are many, several lanes divide them.

Instructions set this kernel's pace. So a thread takes several vectors of a row, and nothing is checked that the first
kernel has worked out.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.integers import natural
from tilewright._kernels.common.softmax import LOWEST

THREADS, VECTOR = 128, 8
_PANEL = 8 * VECTOR  # the columns that neighbouring threads read together
_MOST_SCRATCH_ROWS = 1 << 20  # of all partials; a GPU of 132 multiprocessors has under 70,000
_MOST_WAYS_LOG2 = 4


class Statistics(NamedTuple):
    """Of a row over some keys, of which one with the score x had the weight exp(scale * (x - offset))."""

    offset: T.Expr
    row_sum: T.Expr
    factor: T.Float = 1.0  # by which the stored sums must still be multiplied
    row_max: T.Expr | None = None


class Share(NamedTuple):
    """A warpgroup's part of a tile's output: one of so many `parts`."""

    part: T.Int
    parts: T.Int
    at_once: int  # partials that a thread loads together


WHOLE = Share(0, 1, 8)  # for a warpgroup that has the registers of a consumer


def block_share(splits: T.Int, rank: T.Int) -> Share:
    """This block belongs to the split `rank`, and the grid's second axis counts such blocks."""
    blocks = T.get_grid_extent(1)
    return Share(rank * blocks + T.get_block_binding(1), T.max(splits, 1) * blocks, 4)


def thread_rows(width: int, dtype: T.DType | str) -> T.RegisterTile:
    """A fragment in which each thread holds the row of its own index. Unlike a local array, it moves in vectors."""
    return T.alloc_fragment((128, width), dtype, layout=T.row_layout((128, width), 1, width))


def _panels(columns: int) -> int:
    """From each of so many neighbouring panels, a thread takes one vector."""
    return 1 if columns <= 64 else 2 if columns < 512 else 4


def _row_threads(columns: int) -> int:
    return int(T.ceildiv(columns, _panels(columns) * _PANEL)) * _PANEL // VECTOR


def combining_blocks(rows: int, columns: int) -> int:
    """For each partial result of this size: enough for one turn of their loop."""
    return int(T.ceildiv(rows * _row_threads(columns), 2 * THREADS))


def combining_turns(rows: int, columns: int, splits: int) -> int:
    """How often one warpgroup would wait for memory, if it combined a whole tile."""
    ways = 1 << sum(splits > WHOLE.at_once << n for n in range(_MOST_WAYS_LOG2))
    return int(T.ceildiv(rows * _row_threads(columns) * ways, THREADS) * T.ceildiv(splits, WHOLE.at_once * ways))


def as_rows(scratch: T.GlobalTensor) -> T.GlobalTensor:
    """[partials, rows, columns] as a matrix with no end."""
    return T.make_tensor(scratch.address, (_MOST_SCRATCH_ROWS, scratch.shape[2]), scratch.dtype)


@T.macro
def _load_vector(rows: T.GlobalTensor, row: T.Expr, column: T.Expr) -> T.RegisterTile:
    loaded = thread_rows(VECTOR, rows.dtype)
    for thread, n in T.Parallel(*loaded.shape):
        loaded[thread, n] = rows[row, column + n]
    return loaded


class Sum:
    """A thread's vectors of a row, summed over some partials under one `offset`."""

    @T.macro
    def __init__(self, columns: list[T.Expr], scale_log2: T.Expr) -> None:
        self.scale_log2, self.columns = scale_log2, columns
        self.vectors = [thread_rows(VECTOR, T.float32) for _ in columns]
        self.offset, self.row_sum = T.alloc_var(T.float32, LOWEST), T.alloc_var(T.float32)
        self.row_max = T.alloc_var(T.float32, -math.inf)
        for vector in self.vectors:
            T.clear(vector)

    @T.macro
    def _rescale(self, offset: T.Expr) -> None:
        alpha = T.exp2((self.offset - offset) * self.scale_log2)
        self.offset, self.row_sum = offset, self.row_sum * alpha
        for vector in self.vectors:
            for thread, n in T.Parallel(*vector.shape):
                vector[thread, n] *= alpha

    @T.macro
    def add(self, sums: T.GlobalTensor, rows: list[T.Expr], statistics: list[Statistics], live: list[T.Expr]) -> None:
        """A row that is not `live` must be that of some other partial of the tile."""
        loaded = [[_load_vector(sums, row, column) for column in self.columns] for row in rows]
        self._rescale(reduce(T.max, [each.offset for each in statistics], self.offset))
        for vectors, each, counts in zip(loaded, statistics, live, strict=True):
            alpha = T.exp2((each.offset - self.offset) * self.scale_log2) if counts else 0.0
            self.row_sum += alpha * each.row_sum
            if each.row_max is not None:
                self.row_max = T.max(self.row_max, each.row_max)
            weight = alpha * each.factor
            for total, vector in zip(self.vectors, vectors, strict=True):
                for thread, n in T.Parallel(*total.shape):
                    added = total[thread, n] + weight * vector[thread, n]  # which may be 0 times infinity
                    total[thread, n] = added if counts else total[thread, n]

    @T.macro
    def add_lanes(self, levels: T.Int) -> None:
        """Over each 2**levels neighbouring lanes."""
        joint = T.alloc_var(T.float32, self.offset)
        for level in T.serial(levels, unroll=False):
            joint = T.max(joint, T.shfl_xor(joint, 1 << level))
            self.row_max = T.max(self.row_max, T.shfl_xor(self.row_max, 1 << level))
        self._rescale(joint)
        for level in T.serial(levels, unroll=False):
            self.row_sum += T.shfl_xor(self.row_sum, 1 << level)
            for vector in self.vectors:
                for thread, n in T.Parallel(*vector.shape):
                    vector[thread, n] += T.shfl_xor(vector[thread, n], 1 << level)

    @T.macro
    def store(self, out: T.GlobalTensor, place: tuple[T.Int, T.Int, T.Int], factor: T.Float, writes: T.Expr) -> None:
        first = place[0] if writes else -1
        for column, vector in zip(self.columns, self.vectors, strict=True):
            for thread, n in T.Parallel(*vector.shape):
                out[first, place[1], place[2], column + n] = vector[thread, n] * factor


@T.macro
def combine(
    sums: T.GlobalTensor,
    rows: T.Int,
    splits: T.Int,
    share: Share,
    scale_log2: T.Expr,
    place_of: Callable[[T.Expr], T.Int],
    statistics_of: Callable[[T.Expr, T.Expr], Statistics],
) -> Iterator[tuple[T.Expr, T.Expr, Sum]]:
    """Yields a row, whether this thread is to store its columns of it, and their sums over all of the tile's splits.

    A split lies in `sums[place_of(split)]`. `statistics_of` takes a row of `as_rows`, and this thread's first column.
    """
    row_threads, panels = _row_threads(sums.shape[2]), _panels(sums.shape[2])
    ways_log2 = sum(T.int32(splits > share.at_once << n) for n in T.static_range(_MOST_WAYS_LOG2))
    end = rows * row_threads << ways_log2
    for first in T.serial(share.part * THREADS, end, share.parts * THREADS, unroll=False):
        index = first + T.thread_in_role()
        own, way = natural(T.min(index, end - 1) >> ways_log2), index & (1 << ways_log2) - 1
        row, left = own // row_threads, own % row_threads // 8 * panels * _PANEL + own % 8 * VECTOR
        total = Sum([left + panel * _PANEL for panel in T.static_range(panels)], scale_log2)
        for done in T.serial(0, splits, share.at_once << ways_log2, unroll=False):
            ranks = [done + way + (n << ways_log2) for n in T.static_range(share.at_once)]
            places = [place_of(T.min(split, splits - 1)) * sums.shape[1] + row for split in ranks]
            places = [T.assume_within(place, 0, _MOST_SCRATCH_ROWS - 1) for place in places]
            statistics = [statistics_of(place, left) for place in places]
            total.add(as_rows(sums), places, statistics, [split < splits for split in ranks])
        if ways_log2 > 0:
            total.add_lanes(ways_log2)
        yield row, (way == 0) & (index < end), total
