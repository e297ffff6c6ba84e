"""From the router's choices to the plan of a layer: a stable counting sort of the (token, choice) pairs by expert.

Every block counts all pairs, so none waits for another, and then places its own share. The order is the same in each
run, which the weights' gradients and the rows that are kept for backward rely on.
"""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.common.block_scan import BlockScan
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.gemm.scheduler import TILE_FIELDS

_LOADS_AT_ONCE = 8


class Config(NamedTuple):
    id_dtype: str
    capacity: int  # a power of two, and no fewer than the experts or the threads
    threads: int

    @property
    def warps(self) -> int:
        return self.threads // 32


class Tables(NamedTuple):
    """A *row* is a pair's place in the sorted order. Pairs whose id is out of range have none."""

    rows: Any  # of each pair, or -1
    tokens: Any  # of each row
    ends: Any  # of each expert's rows
    tiles: Any  # two tables as `NGrouped` reads them: one for each product

    @staticmethod
    def parameters() -> "Tables":
        pairs = T.Tensor(T.dynamic("pairs"), "int32")
        tiles = T.Tensor((2, T.dynamic("tile_count"), TILE_FIELDS), "int32")
        return Tables(pairs, pairs, T.Tensor(T.dynamic("experts"), "int32"), tiles)


def sort_by_expert(config: Config) -> T.Program:
    """A warp places a `span` of pairs, which is a multiple of 32. The tables' tiles hold at most so many `..._rows`."""

    @T.prim_func
    def program(
        ids: T.Tensor(T.dynamic("pairs"), config.id_dtype, aligned=False),
        tables: Tables.parameters(),
        topk: T.int32,
        span: T.int32,
        first_rows: T.int32,
        second_rows: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(ids.shape[0], span * config.warps), threads=config.threads) as block:
            sort = _Sort(config, ids, tables, block * span * config.warps, positive(span))
            with T.ws(*range(config.threads // 128), auto_sync=False):
                sort.count()
                sort.scan((positive(first_rows), positive(second_rows)))
                sort.place(positive(topk))

    program.name = "moe_sort"
    return program


class _Sort:
    @T.macro
    def __init__(self, config: Config, ids: T.GlobalTensor, tables: Tables, first: T.Int, span: T.Int) -> None:
        self.config, self.ids, self.tables, self.first, self.span = config, ids, tables, first, span
        self.thread, self.block_scan = T.get_thread_binding(), BlockScan(config.threads)
        # Each expert's pairs in earlier blocks, in each warp's span, and in later blocks
        self.counts = T.alloc_shared((config.warps + 2, config.capacity), "int32", swizzle=0)

    @T.macro
    def _expert(self, pair: T.Int, given: T.Expr) -> T.Int:
        """Or -1."""
        return T.int32(given) if (pair < self.ids.shape[0]) & (given >= 0) & (given < self.tables.ends.shape[0]) else -1

    @T.macro
    def count(self) -> None:
        config, own = self.config, self.first + self.thread // 32 * self.span + self.thread % 32
        T.clear(self.counts)
        self.block_scan.sync()
        for pair in T.serial(own, own + self.span, 32, unroll=False):
            self._count(pair, self.ids[pair], self.thread // 32 + 1)
        end = self.first + config.warps * self.span
        for line, begin, stop in (0, 0, self.first), (config.warps + 1, end, self.ids.shape[0]):
            for start in T.serial(begin + self.thread, stop, _LOADS_AT_ONCE * config.threads, unroll=False):
                pairs = [start + step * config.threads for step in T.static_range(_LOADS_AT_ONCE)]
                given = [self.ids[pair] for pair in pairs]
                for pair, value in zip(pairs, given, strict=True):
                    if pair < stop:
                        self._count(pair, value, line)
        self.block_scan.sync()

    @T.macro
    def _count(self, pair: T.Int, given: T.Expr, line: T.Int) -> None:
        expert = self._expert(pair, given)
        if expert >= 0:
            T.atomic_add(self.counts[line, expert], 1)

    @T.macro
    def scan(self, tile_rows: tuple[T.Int, T.Int]) -> None:
        """Turns each warp's counts into its first rows. The first block writes the experts' ends and their tiles."""
        config, tables, lines = self.config, self.tables, T.static_range(self.config.warps + 2)
        rows, tiles = T.alloc_var("int32"), [T.alloc_var("int32") for _ in tile_rows]
        for first in T.serial(0, config.capacity, config.threads, unroll=False):
            expert = first + self.thread
            counts = [self.counts[line, expert] for line in lines]
            count = natural(sum(counts))
            before, total = self.block_scan.over_threads(count)
            begin, row = rows + before, T.alloc_var("int32", rows + before)
            rows += total
            for line in lines[1:-1]:
                row += counts[line - 1]
                self.counts[line, expert] = row
            if self.first == 0:
                tables.ends[expert] = begin + count
                for table, height in enumerate(tile_rows):
                    own = T.ceildiv(count, height)
                    before, total = self.block_scan.over_threads(own)
                    first_tile = tiles[table] + before
                    tiles[table] += total
                    for tile in T.serial(first_tile, first_tile + own, unroll=False):
                        self._list(table, tile, (expert, begin, begin + count, first_tile))
        if self.first == 0:
            for table, listed in enumerate(tiles):
                for tile in T.serial(listed + self.thread, tables.tiles.shape[1], config.threads, unroll=False):
                    self._list(table, tile, (0,) * TILE_FIELDS)
        self.block_scan.sync()

    def _list(self, table: int, tile: T.Int, entry: tuple[T.Int, ...]) -> None:
        for field, value in enumerate(entry):
            self.tables.tiles[table, tile, field] = value

    @T.macro
    def place(self, topk: T.Int) -> None:
        """Of 32 pairs at a time, each finds the lanes that chose its expert, bit by bit."""
        warp, lane = self.thread // 32, self.thread % 32
        for step in T.serial(0, self.span, 32, unroll=False):
            pair = natural(self.first + warp * self.span + step + lane)
            expert = self._expert(pair, self.ids[pair])
            peers = T.alloc_var("uint32", T.ballot(expert >= 0))
            for bit in T.static_range(self.config.capacity.bit_length() - 1):
                is_set = expert >> bit & 1 != 0
                voters = T.ballot(is_set)
                peers &= voters if is_set else ~voters
            rank = T.popcount(peers & (T.uint32(1) << T.uint32(lane)) - T.uint32(1))
            row = self.counts[warp + 1, expert] + rank if expert >= 0 else -1
            T.sync_warp()
            if expert >= 0 and rank == 0:
                self.counts[warp + 1, expert] = row + T.popcount(peers)
            T.sync_warp()
            self.tables.rows[pair] = row
            self.tables.tokens[row] = pair // topk
