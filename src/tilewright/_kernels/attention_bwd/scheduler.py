"""Hands out tiles of keys, and says which blocks of queries each one meets.

Every index is drawn from a counter, a block's first one too. So whatever a tile waits for has a lower index, and is in
a block that runs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.block_lists import BlockLists
from tilewright._kernels.attention.seqlen import Keys, Queries, Sequences, block_range
from tilewright._kernels.attention.tile_scheduler import longest_first
from tilewright._kernels.attention.work import WorkQueue
from tilewright._kernels.attention_bwd.blocks import Blocks, find_in_order
from tilewright._kernels.attention_bwd.config import Config
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import BOOL, INT, UINT, is_given
from tilewright._kernels.common.pipeline import PipelineState


class KeyTile(NamedTuple):
    """A tile of keys, and the queries that it meets. Every field is an int32 that is not negative."""

    sequence: T.Int
    head: T.Int  # the first query head
    kv_head: T.Int
    q_batch: T.Int
    q_start: T.Int
    q_length: T.Int
    k_batch: T.Int
    k_start: T.Int
    k_length: T.Int
    first_key: T.Int  # within the sequence
    first_m: T.Int  # its blocks of queries, within the sequence, or their places in its list
    end_m: T.Int
    is_ascending: T.Int  # for these two, see `Step`
    rotation: T.Int
    line: T.Int  # of `BlockLists`
    prior_end_m: T.Int  # the tile before it meets the blocks below this one too
    q_block: T.Int  # the sequence's first, among all `Blocks` of queries
    k_block: T.Int  # this tile, among those of keys
    split: T.Int  # which share of the group's query heads it has
    splits: T.Int  # 0 if this is the end of all work


class Schedule(NamedTuple):
    workers: T.Int
    tiles: T.Int
    heads_per_tile: T.Int  # query heads; it divides the group
    heads_multiplier: T.Int  # with these two it is a `Divisor`
    heads_shift: T.Int
    is_ordered: T.Bool  # sums in global memory are made in the order of the keys, and of the heads
    heads_at_once: T.Int  # in tiles' shares of them
    alternates: T.Bool  # see `Step`
    period: T.Int  # of the rotation, in blocks of queries; 0 for none

    @staticmethod
    def parameters() -> "Schedule":
        return Schedule(INT, INT, INT, UINT, INT, BOOL, INT, BOOL, INT)

    @property
    def by_heads(self) -> Divisor:
        return Divisor(self.heads_per_tile, self.heads_multiplier, self.heads_shift)


class Step:
    """One query head's block of queries. For want of registers, a walk holds only how many steps are `left` after it.

    Tiles share their queries and dQ's sums in L2 only if they walk side by side. Causal tiles that start together do
    so from the last queries down. They end one after the other, so the next wave's tiles start one after the other and
    end together: those ascend. Tiles of a sliding window each *rotate* their walk, to start where the others now are.
    """

    def __init__(self, tile: KeyTile, schedule: Schedule, left: T.Expr, entry: T.Expr | None = None) -> None:
        self.tile, self.schedule, self.left, self.entry = tile, schedule, left, entry

    def head(self) -> T.Expr:
        return natural(self.tile.head + self.schedule.heads_per_tile - 1 - self.schedule.by_heads.remainder(self.left))

    def place(self) -> T.Expr:
        """In the tile's list."""
        return natural(self.schedule.by_heads.quotient(self.left))

    @T.macro
    def m(self) -> T.Expr:
        """The block of queries, within the sequence."""
        if self.entry is not None:
            return self.entry // 2
        tile, place = self.tile, self.place()
        rotated = tile.first_m + place + tile.rotation
        descending = rotated if rotated < tile.end_m else rotated - tile.end_m + tile.first_m
        return natural(tile.end_m - 1 - place if tile.is_ascending else descending)

    def is_partial(self) -> T.Bool:
        """Whether a list says that its mask must run."""
        return self.entry is not None and self.entry % 2 == 1


@T.macro
def steps(tile: KeyTile, schedule: Schedule, lists: BlockLists | None) -> Iterator[Step]:
    @T.macro
    def entry_of(left: T.Expr) -> T.Expr:
        assert lists is not None
        return lists.entry(tile.line, Step(tile, schedule, natural(T.max(left, 0))).place())

    left = T.alloc_var(T.int32, T.uniform(tile.end_m - tile.first_m) * schedule.heads_per_tile - 1)
    ahead = None if lists is None else T.alloc_var(T.int32, entry_of(left))
    while left >= 0:
        own, entry = natural(left), None if ahead is None else natural(T.uniform(ahead))
        left -= 1
        if ahead is not None:
            ahead = entry_of(left)
        yield Step(tile, schedule, own, entry)


@T.macro
def steps_left_in(tile: KeyTile, schedule: Schedule, first: T.Int, end: T.Int) -> tuple[T.Int, T.Int]:
    """The range of `Step.left` in which a tile with no list meets this range of blocks. It may wrap around."""
    first = T.clamp(first, tile.first_m, tile.end_m)
    count, length = T.clamp(end, first, tile.end_m) - first, tile.end_m - tile.first_m
    low = tile.end_m - first - count if tile.is_ascending else first - tile.first_m - tile.rotation
    begin = 0 if count == length else low + length if low < 0 else low
    end = begin + count - length if begin + count > length else begin + count
    return begin * schedule.heads_per_tile, end * schedule.heads_per_tile


def prior_turn(tile: KeyTile, step: Step, lists: BlockLists | None, block_n: int) -> T.Expr:
    """One more than the last tile before this that meets the step's queries; 0 if there is none."""
    if lists is not None:
        return lists.prior(tile.line, step.place())
    return T.if_then_else(step.m() < tile.prior_end_m, tile.first_key // block_n, 0)


@T.macro
def keeps_order(schedule: Schedule, sequences: Sequences) -> T.Expr:
    """Run by a whole warp. Where starts fall, a tile's forerunner may not exist, so nobody may wait."""
    starts, falls = sequences.k_starts, T.alloc_var(T.bool)
    if starts is not None and schedule.is_ordered and is_given(starts):
        for sequence in T.serial(T.thread_in_role() % 32, sequences.batch, 32):
            falls |= starts[sequence] > starts[sequence + 1]
    return schedule.is_ordered & ~T.warp_any(falls)


class Scheduler:
    """One thread runs it."""

    @T.macro
    def __init__(
        self,
        config: Config,
        sequences: Sequences,
        schedule: Schedule,
        lists: BlockLists | None,
        queue: WorkQueue,
        counter: T.GlobalTensor,
        order: T.GlobalTensor | None,
    ) -> None:
        """`counter[0]` is zero, and stays so."""
        self.config, self.sequences, self.schedule, self.lists = config, sequences, schedule, lists
        self.queue, self.counter, self.order, self.state = queue, counter, order, PipelineState(queue.pipeline)
        self.clock = T.alloc_var(T.int32)  # the blocks of queries that its tiles have met, modulo the period
        self.q_blocks = Blocks(sequences.q_starts, sequences.batch, sequences.max_seqlen_q, config.block_m)
        self.k_blocks = Blocks(sequences.k_starts, sequences.batch, sequences.max_seqlen_k, config.block_n)

    @T.macro
    def post_next(self) -> T.Expr:
        """Returns whether there was a tile."""
        self.queue.wait_for_room(self.state)
        has_tile = T.alloc_var(T.bool)
        while True:
            T.anew()
            index = T.atomic_add(self.counter[0], 1, return_prev=True)
            if index >= self.schedule.tiles:
                if index == self.schedule.tiles + self.schedule.workers - 1:
                    T.atomic_exchange(self.counter[0], 0)
                self._describe(splits=0)
                break
            has_tile = self._describe_tile(natural(index))
            if has_tile:
                break
        self.queue.publish(self.state)
        return has_tile

    def _describe(self, **fields: T.Int) -> None:
        self.queue.describe(self.state, **fields)

    @T.macro
    def _describe_tile(self, index: T.Expr) -> T.Expr:
        """Returns whether it has keys."""
        sequences, block_n = self.sequences, self.config.block_n
        splits = positive(natural(sequences.group) // positive(self.schedule.heads_per_tile))
        sequence, share, n, exists = self._locate(index, positive(sequences.kv_heads * splits))
        self._describe(sequence=sequence, head=share * self.schedule.heads_per_tile, kv_head=share // splits)
        self._describe(split=share % splits, splits=splits, first_key=n * block_n)
        self._describe(q_block=self.q_blocks.first(sequence), k_block=self.k_blocks.first(sequence) + n)
        queries, keys = sequences.queries(sequence), sequences.keys(sequence)
        self._describe(q_batch=queries.batch, q_start=queries.start, q_length=queries.length)
        self._describe(k_batch=keys.batch, k_start=keys.start, k_length=keys.length)
        if self.lists is None:
            first_m, end_m = self._met_blocks(queries, keys, n * block_n)
            self._describe(first_m=first_m, end_m=end_m, rotation=self._rotation(first_m, end_m))
            prior_first_m, prior_end_m = self._met_blocks(queries, keys, T.max(n - 1, 0) * block_n)
            self._describe(prior_end_m=prior_end_m if n > 0 and prior_end_m > prior_first_m else 0)
        else:
            line = self.lists.line(sequence, share * self.schedule.heads_per_tile, n)
            self._describe(line=line, first_m=0, end_m=self.lists.length(line))
        return exists & (n * block_n < keys.length)

    @T.macro
    def _rotation(self, first_m: T.Expr, end_m: T.Expr) -> T.Int:
        """At one time, all tiles are at blocks that lie whole periods apart."""
        rotation, period = T.alloc_var(T.int32), positive(self.schedule.period)
        if self.schedule.period > 0:
            rotation = period - natural(self.clock + first_m) % period
            self.clock = natural(self.clock + end_m - first_m) % period
        return rotation if rotation < end_m - first_m else 0

    @T.macro
    def _met_blocks(self, queries: Queries, keys: Keys, first_key: T.Expr) -> tuple[T.Expr, T.Expr]:
        window, last_key = self.sequences.window, T.min(first_key + self.config.block_n, keys.length) - 1
        first = T.max(window.first_query(first_key, queries.length, keys.length), 0)
        end = window.end_query(last_key, queries.length, keys.length)
        return block_range(natural(first), natural(end if end > first else 0), self.config.block_m)

    @T.macro
    def _locate(self, index: T.Expr, shares: T.Expr) -> tuple[T.Expr, T.Expr, T.Expr, T.Expr]:
        """A tile's sequence, its share of the heads, its block of keys, and whether there is such a tile."""
        blocks, is_packed = self.k_blocks, is_given(self.sequences.k_starts)
        sequence, first = T.alloc_var(T.int32), T.alloc_var(T.int32)
        if self.order is not None and is_packed:
            sequence, first = find_in_order(self.order, index // shares)
        sequence = natural(sequence)
        n_blocks, own = positive(T.max(blocks.owned_by(sequence), 1)), index - first * shares
        all_shares = positive(shares if is_packed else shares * self.sequences.batch)
        share, from_end = longest_first(natural(T.max(own, 0)), all_shares, n_blocks, self.schedule.heads_at_once)
        found = natural(T.max(share, 0))
        n, width = natural(n_blocks - 1 - from_end), positive(T.min(self.schedule.heads_at_once, all_shares))
        if self.lists is None:
            among_heads = n * width + width - 1 - natural(all_shares - 1 - found) % width
            wave = natural(among_heads) // positive(self.schedule.workers)
            self._describe(is_ascending=wave % 2 if self.schedule.alternates else 0)
        return sequence + found // shares, found % shares, n, (share >= 0) & (own >= 0)
