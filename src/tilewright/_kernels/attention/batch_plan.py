"""Plans a batch on the GPU from its real lengths: any mix of decoding sequences and prompt chunks.

A tile's rows are the query heads that share a key head. Each sequence joins one of three *lines*:

- DECODE: its queries fit one tile, so it is bound by reading its keys. These keys are laid end to end and cut into
  equal shares, as in stream-K. A share is read by one block for each key head, so that together they read whole tokens.
- LONG and SHORT: it has several tiles, and is bound by the tensor cores. Blocks draw these one by one, the long ones
  first. Where that would leave multiprocessors idle, each long tile's keys are split.

Decoding gets as many blocks as it has of all the steps. A block can read twice its fair part of the bandwidth, so
they keep memory busy while the other blocks multiply. Every block works out the same plan, by itself.
"""

from collections.abc import Iterable
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.seqlen import Keys, Queries, Sequences, TileShape, block_range
from tilewright._kernels.attention.work import read_lazily, write_fields
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import INT
from tilewright._kernels.common.scan import warp_reduce, warpgroup_reduce, warpgroup_scan

DECODE, LONG, SHORT = range(3)
RUNS = 128  # each thread of the planning warpgroup measures a run of neighbouring sequences

_SATURATING = 0.42  # so large a part of the multiprocessors uses all of memory's bandwidth
_SHORTEST_SHARE = 256  # keys
_SPLIT_KEYS, _COMBINE_KEYS = 384, 64  # what it costs to leave a partial result, and to take one in


class Budget(NamedTuple):
    workers: T.Expr  # blocks, or clusters
    max_partials: T.Expr  # with 0, no tile's keys are split
    l2_keys: T.Expr  # how many keys and values of one head stay in L2

    @staticmethod
    def parameters() -> "Budget":
        return Budget(INT, INT, INT)


class Measure(NamedTuple):
    queries: Queries
    keys: Keys
    m_blocks: T.Expr  # 0 if there is no such sequence
    first_steps: T.Expr  # the blocks of keys of its first tile
    steps: T.Expr  # and of its longest
    decodes: T.Expr


class Totals(NamedTuple):
    decode_steps: T.Expr  # of one key head
    share_steps: T.Expr
    shares: T.Expr
    split_steps: T.Expr  # a tile with more steps is split, and one with more than half as many is long
    long_tiles: T.Expr  # each split counts
    short_tiles: T.Expr
    leading_tiles: T.Expr  # the long tiles, if they start before the shares
    decode_partials: T.Expr


class BatchPlan:
    def __init__(self, tile: TileShape, sequences: Sequences, budget: Budget) -> None:
        self.tile, self.sequences, self.budget = tile, sequences, budget
        self.line_ends = T.alloc_shared((3, RUNS), T.int32, swizzle=0)  # where each run ends on each line
        self.words = T.alloc_shared(len(Totals._fields), T.int32)
        self.totals = read_lazily(Totals, self.words)

    def run_length(self) -> T.Expr:
        return T.ceildiv(natural(self.sequences.batch), RUNS)

    @T.macro
    def measure(self, sequence: T.Expr) -> Measure:
        sequences = self.sequences
        queries, keys = sequences.queries(sequence), sequences.keys(sequence)
        rows = natural(queries.span * sequences.group) if sequence < sequences.batch else 0
        m_blocks = T.ceildiv(rows, self.tile.block_m)
        tokens = sequences.by_group.quotient(self.tile.block_m - 1) + 1
        first_steps = self._steps(queries, keys, 0, tokens - 1)
        last_steps = self._steps(queries, keys, T.max(queries.length - tokens, 0), queries.length - 1)
        decodes = (m_blocks == 1) & (self.budget.max_partials > 0)
        return Measure(queries, keys, m_blocks, first_steps, T.max(first_steps, last_steps), decodes)

    @T.macro
    def _steps(self, queries: Queries, keys: Keys, first_token: T.Int, last_token: T.Int) -> T.Expr:
        low, high = block_range(*self.sequences.seen_keys(queries, keys, first_token, last_token), self.tile.block_n)
        return T.max(high - low, 1)

    @T.macro
    def line_of(self, measure: Measure, split_steps: T.Expr) -> T.Int:
        return DECODE if measure.decodes else LONG if 2 * measure.steps > split_steps else SHORT

    @T.macro
    def extent(self, measure: Measure, split_steps: T.Expr) -> T.Expr:
        """How much of its line a sequence takes: steps, or tiles."""
        tiles = measure.m_blocks * self.sequences.kv_heads * self.splits(measure, split_steps)
        return measure.steps if measure.decodes else tiles

    def splits(self, measure: Measure, split_steps: T.Expr) -> T.Expr:
        return T.ceildiv(natural(measure.steps), positive(split_steps))

    def _own_run(self) -> Iterable[T.Expr]:
        first = T.thread_in_role() * self.run_length()
        return T.serial(first, T.min(first + self.run_length(), self.sequences.batch), unroll=False)

    @T.macro
    def make(self) -> None:
        """Run by a whole warpgroup."""
        decode_steps, longest = T.alloc_var(T.int32), T.alloc_var(T.int32)
        tile_steps, padded_steps = T.alloc_var(T.float32), T.alloc_var(T.float32)
        for sequence in self._own_run():
            measure = self.measure(sequence)
            if measure.decodes:
                decode_steps += measure.steps
            elif measure.m_blocks > 0:
                tiles = T.float32(measure.m_blocks * self.sequences.kv_heads)
                tile_steps += tiles * T.float32(measure.first_steps + measure.steps) * 0.5
                padded_steps += tiles * T.float32(measure.steps)
                longest = T.max(longest, measure.steps)
        self.line_ends[DECODE, T.thread_in_role()], decode_steps = warpgroup_scan(decode_steps)
        longest = warpgroup_reduce(longest, T.max)
        if T.uniform(longest) > 0:
            tile_steps, padded_steps = warpgroup_reduce(tile_steps), warpgroup_reduce(padded_steps)
        all_decode_steps = T.float32(decode_steps) * T.float32(self.sequences.kv_heads)
        all_steps = all_decode_steps + tile_steps
        decode_partials = self._cut_shares(decode_steps, all_decode_steps * T.fast_rcp(T.max(all_steps, 1.0)))
        if T.uniform(longest) > 0:
            room, fair_steps = self.budget.max_partials - decode_partials, all_steps / T.float32(self.budget.workers)
            self._list_tiles(
                self._best_split(longest, tile_steps, padded_steps, fair_steps, room), longest, room, fair_steps
            )
        elif T.elect():
            write_fields(Totals, self.words, split_steps=1, long_tiles=0, short_tiles=0, leading_tiles=0)
        T.sync_threads()

    @T.macro
    def _cut_shares(self, steps: T.Expr, part_of_all: T.Expr) -> T.Int:
        """Returns how many partial results the shares need: at most two for each block."""
        heads, workers = positive(self.sequences.kv_heads), positive(self.budget.workers)
        fair = natural(T.int32(T.float32(workers) * part_of_all + 0.01)) // heads
        saturating = T.ceildiv(natural(T.int32(T.float32(workers) * _SATURATING)), heads)
        wanted = positive(T.max(T.min(T.max(fair, saturating), workers // heads), 1))
        share_steps = positive(T.max(T.ceildiv(natural(steps), wanted), T.ceildiv(_SHORTEST_SHARE, self.tile.block_n)))
        shares = T.ceildiv(natural(steps), share_steps)
        partials = 2 * shares * heads if shares > 1 else 0
        if T.elect():
            write_fields(Totals, self.words, decode_steps=steps, share_steps=share_steps, shares=shares)
            write_fields(Totals, self.words, decode_partials=partials)
        return partials

    @T.macro
    def _best_split(
        self, longest: T.Expr, tile_steps: T.Expr, padded_steps: T.Expr, fair_steps: T.Expr, room: T.Expr
    ) -> T.Expr:
        """Lane n estimates when the batch would end, in steps, if the longest tile had n + 1 splits."""
        splits, block_n = T.thread_in_role() % 32 + 1, self.tile.block_n
        steps = T.float32(T.ceildiv(natural(longest), splits))
        tiles = padded_steps / steps
        waves = T.ceil(tiles / T.float32(self.budget.workers) - 0.01)
        end = T.max(T.max(fair_steps, steps), waves * steps * tile_steps / padded_steps)
        overhead = (waves * _SPLIT_KEYS + T.float32(splits) * _COMBINE_KEYS) / block_n
        cost = end if splits == 1 else end + overhead if tiles <= T.float32(room) else 1e9
        best = warp_reduce(T.int32(T.min(cost, 1e7)) * 32 + splits - 1, T.min) % 32 + 1
        return T.ceildiv(natural(longest), best)

    @T.macro
    def _list_tiles(self, wished_steps: T.Expr, longest: T.Expr, room: T.Expr, fair_steps: T.Expr) -> None:
        """Each long tile has a place for a partial result. If they are too many, tiles are split less."""
        split_steps, thread = T.alloc_var(T.int32, wished_steps), T.thread_in_role()
        while True:
            long_tiles, short_tiles = T.alloc_var(T.int32), T.alloc_var(T.int32)
            for sequence in self._own_run():
                measure = self.measure(sequence)
                line, extent = self.line_of(measure, split_steps), self.extent(measure, split_steps)
                long_tiles += extent if line == LONG else 0
                short_tiles += extent if line == SHORT else 0
            self.line_ends[LONG, thread], long_tiles = warpgroup_scan(long_tiles)
            self.line_ends[SHORT, thread], short_tiles = warpgroup_scan(short_tiles)
            if T.elect():
                # One wave of tiles that take nearly all the time must not wait for the shares.
                leads = (long_tiles <= self.budget.workers) & (T.float32(split_steps) > 0.6 * fair_steps)
                write_fields(Totals, self.words, split_steps=split_steps, leading_tiles=long_tiles if leads else 0)
                write_fields(Totals, self.words, long_tiles=long_tiles, short_tiles=short_tiles)
            if T.uniform(T.int32((long_tiles <= room) | (split_steps >= longest))) != 0:
                break
            split_steps = T.min(split_steps + T.ceildiv(natural(split_steps), 2), longest)
