"""The second kernel of split-KV: it combines a tile's partial results, always in the same order.

Each partial result has its blocks, and those of a tile share its output. So each reads about as much as one partial
holds, however many splits there are. A thread owns 8 columns of a row. Where splits are many, several lanes divide them.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.softmax import LOWEST

THREADS, COLUMNS = 256, 8
_AT_ONCE = 4  # partials that a thread loads together
_MOST_WAYS_LOG2 = 4


class Partial(NamedTuple):
    """Some columns of a row, summed over some keys. A score x had the weight exp(scale * (x - offset))."""

    sums: T.RegisterTile
    offset: T.Expr
    row_sum: T.Expr
    factor: T.Float = 1.0  # by which `sums` must still be multiplied
    row_max: T.Expr | None = None


def thread_rows(width: int, dtype: T.DType | str, threads: int = 128) -> T.RegisterTile:
    """A fragment in which each thread holds the row of its own index. Unlike a local array, it moves in vectors."""
    return T.alloc_fragment((threads, width), dtype, layout=T.row_layout((threads, width), 1, width))


def combining_blocks(rows: int, columns: int) -> int:
    """For each partial result of this size."""
    return int(T.ceildiv(rows * columns, 4 * THREADS * COLUMNS))


@T.macro
def load_sums(sums: T.GlobalTensor, place: T.Int, row: T.Expr, column: T.Expr) -> T.RegisterTile:
    loaded = thread_rows(COLUMNS, sums.dtype, THREADS)
    for thread, n in T.Parallel(*loaded.shape):
        loaded[thread, n] = sums[place, row, column + n]
    return loaded


class Sum:
    """A `Partial` that takes others in."""

    @T.macro
    def __init__(self, scale_log2: T.Expr) -> None:
        self.scale_log2, self.acc = scale_log2, thread_rows(COLUMNS, T.float32, THREADS)
        self.offset, self.row_sum = T.alloc_var(T.float32, LOWEST), T.alloc_var(T.float32)
        self.row_max = T.alloc_var(T.float32, -math.inf)
        T.clear(self.acc)

    @T.macro
    def rescale(self, offset: T.Expr) -> None:
        alpha = T.exp2((self.offset - offset) * self.scale_log2)
        self.offset, self.row_sum = offset, self.row_sum * alpha
        for thread, n in T.Parallel(*self.acc.shape):
            self.acc[thread, n] *= alpha

    @T.macro
    def add(self, partials: list[Partial], live: list[T.Expr]) -> None:
        """One that is not `live` must hold zeros."""
        offsets = [partial.offset if counts else LOWEST for partial, counts in zip(partials, live, strict=True)]
        self.rescale(reduce(T.max, offsets, self.offset))
        for partial, counts, offset in zip(partials, live, offsets, strict=True):
            alpha = T.exp2((offset - self.offset) * self.scale_log2)
            self.row_sum += alpha * partial.row_sum
            if partial.row_max is not None:
                self.row_max = T.max(self.row_max, partial.row_max if counts else -math.inf)
            weight = alpha * partial.factor
            for thread, n in T.Parallel(*self.acc.shape):
                self.acc[thread, n] += weight * partial.sums[thread, n]

    @T.macro
    def add_lane(self, distance: T.Expr) -> None:
        self.rescale(T.max(self.offset, T.shfl_xor(self.offset, distance)))
        self.row_max = T.max(self.row_max, T.shfl_xor(self.row_max, distance))
        self.row_sum += T.shfl_xor(self.row_sum, distance)
        for thread, n in T.Parallel(*self.acc.shape):
            self.acc[thread, n] += T.shfl_xor(self.acc[thread, n], distance)


@T.macro
def combine(
    splits: T.Expr,
    rank: T.Expr,
    shape: tuple[T.Int, T.Int],
    scale_log2: T.Expr,
    place_of: Callable[[T.Expr], T.Int],
    load: Callable[[T.Int, T.Expr, T.Expr], Partial],
) -> Iterator[tuple[T.Expr, T.Expr, T.Expr, Sum]]:
    """Yields a row, a column, whether this thread is to write them, and their sum over all of a tile's splits.

    This block belongs to the split `rank`, and the grid's second axis counts such blocks. `shape` is the tile's, with
    no rows for a partial that is not in use. `load(place_of(split), row, column)` gives zeros for the place -1.
    """
    blocks, vectors = T.get_grid_extent(1), T.assume_within(shape[1] // COLUMNS, 1)
    ways_log2 = sum(T.int32(splits > _AT_ONCE << n) for n in T.static_range(_MOST_WAYS_LOG2))
    start, end = (rank * blocks + T.get_block_binding(1)) * THREADS, shape[0] * vectors << ways_log2
    for first in T.serial(start, end, T.max(splits, 1) * blocks * THREADS, unroll=False):
        index = first + T.get_thread_binding()
        vector, way = T.assume_within(index >> ways_log2, 0), index & (1 << ways_log2) - 1
        row, column, total = vector // vectors, vector % vectors * COLUMNS, Sum(scale_log2)
        for done in T.serial(0, splits, _AT_ONCE << ways_log2, unroll=False):
            ranks = [done + way + (n << ways_log2) for n in T.static_range(_AT_ONCE)]
            live = [(own < splits) & (index < end) for own in ranks]
            places = [place_of(own) if counts else -1 for own, counts in zip(ranks, live, strict=True)]
            total.add([load(place, row, column) for place in places], live)
        for level in T.serial(ways_log2, unroll=False):
            total.add_lane(1 << level)
        yield row, column, (way == 0) & (index < end), total
