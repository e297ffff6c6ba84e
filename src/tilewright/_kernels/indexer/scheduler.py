"""Deals the scoring out evenly, as in stream-K, from lengths that only the GPU knows.

A tile is `block_q` neighbouring queries of one sequence, with all the blocks of keys that any of them sees. The
tiles' blocks are laid end to end and cut into equal shares. Each thread block measures the whole line by itself.
"""

from collections.abc import Iterator
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.block_scan import BlockScan
from tilewright._kernels.indexer.config import BLOCK_N

TILE_COST = 1  # in blocks of keys. It also spreads the tiles that see nothing.


class Ranges(NamedTuple):
    """The keys that each query sees. `starts` may have no elements, and then reads as zero."""

    starts: T.GlobalTensor
    ends: T.GlobalTensor
    keys: T.Expr
    width: T.Expr
    relative: T.Expr  # 1 or 0: whether a row's columns count from its start

    @T.macro
    def of(self, sequence: T.Int, query: T.Int) -> tuple[T.Expr, T.Expr, T.Expr]:
        """The start, the end, and the key of column 0. A query that does not exist sees nothing."""
        start, end = T.clamp(self.starts[sequence, query], 0, self.keys), self.ends[sequence, query]
        origin = start * self.relative
        return start, T.min(end, origin + T.min(self.width, self.keys - origin)), origin

    def row(self, sequence: T.Int, query: T.Int) -> T.Expr:
        return T.assume_within(sequence * self.ends.shape[1] + query, 0)


class WorkTile(NamedTuple):
    sequence: T.Int
    query: T.Int
    first_block: T.Int
    blocks: T.Int


NO_MORE_WORK = WorkTile(0, 0, 0, 0)


class Scheduler:
    def __init__(self, ranges: Ranges, block_q: int) -> None:
        self.ranges, self.block_q = ranges, block_q
        sequences, queries = ranges.ends.shape
        self.tiles_per_sequence = T.assume_within(T.ceildiv(queries, block_q), 1)
        self.tiles = sequences * self.tiles_per_sequence
        self.share = T.alloc_shared(3, T.int32)  # its first tile, how far into that it starts, and its length

    @T.macro
    def tile(self, index: T.Expr, by_warp: bool = False) -> WorkTile:
        """With `by_warp`, all lanes ask for the same tile, and each reads one query's range."""
        sequence = T.assume_within(index, 0) // self.tiles_per_sequence
        query = T.assume_within(index - sequence * self.tiles_per_sequence, 0) * self.block_q
        low, high = T.alloc_var(T.int32, self.ranges.keys), T.alloc_var(T.int32)
        lanes = self.block_q if by_warp else 1
        for offset in T.static_range(0, self.block_q, lanes):  # all loads start together
            start, end, _ = self.ranges.of(sequence, query + offset + T.thread_in_role() % lanes)
            if start < end:
                low, high = T.min(low, start), T.max(high, end)
        for bit in T.static_range(lanes.bit_length() - 1):
            low, high = T.min(low, T.shfl_xor(low, 1 << bit)), T.max(high, T.shfl_xor(high, 1 << bit))
        if lanes > 1:  # ptxas cannot see that the lanes agree, and would keep nothing in uniform registers
            low, high = T.shfl_sync(low, 0), T.shfl_sync(high, 0)
        first = T.assume_within(low, 0) // BLOCK_N
        return WorkTile(sequence, query, first, T.max(T.ceildiv(T.assume_within(high, 0), BLOCK_N) - first, 0))

    @T.macro
    def find_share(self, threads: int) -> T.Expr:
        """All the block's threads run this, each on a run of tiles. Returns the length of the whole line."""
        run = T.ceildiv(self.tiles, threads)
        index, cost = T.alloc_var(T.int32, T.thread_in_role() * run), T.alloc_var(T.int32)
        for own in T.serial(index, T.min(index + run, self.tiles), unroll=False):
            cost += self.tile(own).blocks + TILE_COST
        scan = BlockScan(threads)
        before, total = scan.over_threads(cost)
        size = T.ceildiv(T.assume_within(total, 0), T.assume_within(T.get_grid_extent(), 1))
        begin = T.min(T.get_block_binding() * size, total - 1)
        skipped = T.alloc_var(T.int32, begin - before)
        if 0 <= skipped < cost:
            while run > 1:
                length = self.tile(index).blocks + TILE_COST
                if skipped < length:
                    break
                index, skipped = index + 1, skipped - length
            self.share[0], self.share[1] = index, skipped
            self.share[2] = T.min(size, total - T.get_block_binding() * size)
        scan.sync()
        return total

    @T.macro
    def work(self) -> Iterator[WorkTile]:
        """The parts of tiles in this block's share, but for the empty ones. One warp runs this."""
        index, skipped, left = [T.alloc_var(T.int32, self.share[word]) for word in T.static_range(3)]
        while left > 0:
            tile = self.tile(index, by_warp=True)
            blocks = T.min(tile.blocks - skipped, left)
            if blocks > 0:
                yield WorkTile(tile.sequence, tile.query, tile.first_block + skipped, blocks)
            index, skipped, left = index + 1, 0, left - blocks - TILE_COST
