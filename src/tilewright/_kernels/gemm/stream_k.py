"""Stream-K that changes no bit: the last two waves of tiles are shared out evenly, by steps of k.

The tiles lie end to end, and each worker, a block or a cluster, takes an equal span of them. A span's first tile may be
one that another span ends in. Its worker then sums the *start* of that tile's k, at once, and hands its accumulator
over. The other comes to the tile last, and goes on from those sums. So each element is the same chain of steps as in a
whole tile. A span is at least a tile long, so the sums are there when they are needed.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import is_given
from tilewright._kernels.gemm.config import Config

FLAGS_PER_BLOCK = 16  # one for each 16 rows of a tile
LEAST_SAVED_BYTES = 512  # of k. A handover takes as long as a tile takes for so much.
_STRIP = 8  # columns that lie side by side in the scratch, so that a warp moves whole lines of its registers
_NEVER = 2**31 - 1


class StreamArguments(NamedTuple):
    """Without `sums`, all tiles stay whole."""

    sums: T.GlobalTensor
    flags: T.GlobalTensor  # zeros, and left so

    @staticmethod
    def parameters(config: Config) -> "StreamArguments":
        sums = T.Tensor((T.dynamic("handovers"), *handover_shape(config)), "float32")
        return StreamArguments._make((sums, T.Tensor(T.dynamic("flag_count"), "int32")))


def handover_shape(config: Config) -> tuple[int, int, int]:
    """Of one block's sums."""
    return config.tiling.block_n // _STRIP, config.tiling.block_m, _STRIP


class Piece(NamedTuple):
    """A range of a tile's k, which may end past the tile's."""

    tile: T.Int
    k_begin: T.Int = 0
    k_end: T.Int = _NEVER
    resumes: T.Bool = False  # from another worker's sums
    suspends: T.Bool = False  # and leaves the rest to another


class RoundRobin:
    """The workers take whole tiles in turn. `index` is that of this one's next."""

    @T.macro
    def __init__(self, config: Config) -> None:
        self.worker, self.workers = T.get_block_binding() // config.cluster, T.get_grid_extent() // config.cluster
        self.index = T.alloc_var("int32", self.worker)

    @T.macro
    def take(self) -> Piece:
        index = natural(self.index)
        self.index += self.workers
        return Piece(index)


class StreamK(RoundRobin):
    """Spans are numbered from the last worker, so that each waits only for a block that was started before it."""

    @T.macro
    def __init__(self, config: Config, arguments: StreamArguments, k: T.Int, count_tiles: Callable[[], T.Int]) -> None:
        RoundRobin.__init__(self, config)
        self.unit = config.split_size(k) if config.k_splits > 1 else config.tiling.block_k
        self.units = config.k_splits if config.k_splits > 1 else positive(T.ceildiv(k, self.unit))  # of a tile
        self.whole_tiles, self.span = T.alloc_var("int32", _NEVER), T.alloc_var("int32")
        if is_given(arguments.sums):
            tiles, workers = natural(count_tiles()), positive(self.workers)
            whole_tiles = (T.ceildiv(tiles, workers) - 2) * workers
            self.span = T.ceildiv(natural(tiles - whole_tiles) * self.units, workers)
            saved_bytes = (2 * self.units - self.span) * self.unit * config.operand_bytes
            if whole_tiles >= 0 and saved_bytes >= LEAST_SAVED_BYTES:
                self.whole_tiles = whole_tiles
                self._enter_span()

    def _span_begin(self) -> T.Expr:
        return natural((self.workers - 1 - self.worker) * self.span)

    @T.macro
    def _enter_span(self) -> None:
        if self.index >= self.whole_tiles:
            self.index = self.whole_tiles + self._span_begin() // self.units

    @T.macro
    def take(self) -> Piece:
        index, is_whole = natural(self.index), self.index < self.whole_tiles
        # The tile's units that lie before the span, and after it.
        before = 0 if is_whole else self._span_begin() - (index - self.whole_tiles) * self.units
        after = 0 if is_whole else self.units - before - self.span
        if is_whole:
            self.index += self.workers
            self._enter_span()
        else:
            self.index = index + 1 if after < 0 else _NEVER
        k_end = (self.units - T.max(before, 0)) * self.unit
        return Piece(index, T.max(after, 0) * self.unit, k_end, after > 0, before > 0)


class Handover:
    """Each warp passes its own registers to the same warp of the worker after it. A tile has so many `rows`."""

    def __init__(self, config: Config, arguments: StreamArguments) -> None:
        self.config, self.sums, self.flags = config, arguments.sums, arguments.flags

    def _flag(self, block: T.Int, first_row: T.Int) -> T.Int:
        return block * FLAGS_PER_BLOCK + first_row // 16 + T.thread_in_role() // 32

    @T.macro
    def give(self, rows: T.Int, first_row: T.Int, acc: T.RegisterTile) -> None:
        T.anew()
        block, sums = T.get_block_binding(), T.bounded(self.sums, 2, rows)
        for i, j in T.Parallel(*acc.shape):
            sums[block, j // _STRIP, first_row + i, j % _STRIP] = acc[i, j]
        T.sync_warp()
        if T.shuffle_elect(32):
            T.atomic_max(self.flags[self._flag(block, first_row)], 1, "release")
        T.sync_warp()

    @T.macro
    def take(self, rows: T.Int, first_row: T.Int, acc: T.RegisterTile) -> None:
        T.anew()
        block, sums = natural(T.get_block_binding() - self.config.cluster), T.bounded(self.sums, 2, rows)
        while T.warp_any(T.atomic_load(self.flags[self._flag(block, first_row)]) == 0):
            pass
        for i, j in T.Parallel(*acc.shape):
            acc[i, j] = sums[block, j // _STRIP, first_row + i, j % _STRIP]
        if T.shuffle_elect(32):
            T.atomic_exchange(self.flags[self._flag(block, first_row)], 0)
        T.sync_warp()
