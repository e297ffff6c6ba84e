"""The scheduler for tiles of one query head, which the host has counted. One thread runs it.

Blocks draw tile indices. Each of the first `whole_tiles` is one tile of queries. The remaining tiles would leave the
last wave half empty, so as in stream-K their keys are laid end to end and cut into equal *shares*, one to an index.
"""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.block_lists import BlockLists
from tilewright._kernels.attention.seqlen import Keys, Queries, Sequences, TileShape, block_range
from tilewright._kernels.attention.work import WorkQueue
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import INT, is_given
from tilewright._kernels.common.pipeline import PipelineState


class Part(NamedTuple):
    """Which of a tile's blocks of keys to take, from the fraction begin / whole to end / whole."""

    begin: T.Int
    end: T.Int
    whole: T.Int


class Scheduler:
    """What all schedulers do: describe a tile, and draw the next index."""

    def __init__(self, tile: TileShape, sequences: Sequences, queue: WorkQueue, counters: T.GlobalTensor) -> None:
        """`counters` are zeros, and stay so. The first hands out tile indices."""
        self.tile, self.sequences, self.queue, self.counters = tile, sequences, queue, counters
        self.state = PipelineState(queue.pipeline)
        self.workers = T.get_grid_extent() // tile.cluster

    def describe(self, **fields: T.Int) -> None:
        self.queue.describe(self.state, **fields)

    def describe_queries(self, queries: Queries) -> None:
        self.describe(q_batch=queries.batch, q_start=queries.start, q_span=queries.span, q_length=queries.length)

    @T.macro
    def describe_keys(
        self, keys: Keys, first_seen: T.Expr, end_seen: T.Expr, part: Part | None, listed: T.Expr | None = None
    ) -> None:
        """With a count of `listed` blocks, keys are places in the list."""
        block_n = self.tile.block_n
        self.describe(k_batch=keys.batch, k_start=keys.start, first_seen=first_seen)
        low, high = block_range(first_seen, end_seen, block_n) if listed is None else (0, listed)
        if part is not None:
            each, rest = natural(high - low) // part.whole, natural(high - low) % part.whole
            low, high = [low + each * at + natural(rest * at) // part.whole for at in (part.begin, part.end)]
        # A tile that sees no key meets one block of an empty sequence, which spares all roles a special case.
        self.describe(k_length=keys.length if high > low else 0)
        self.describe(lowest_key=low * block_n, highest_key=T.max(high - 1, low) * block_n)

    @T.macro
    def draw(self, count: T.Int) -> T.Expr:
        """One thread takes the next of `count` indices. Each worker starts with its own, and draws after each."""
        drawn = T.atomic_add(self.counters[0], 1, return_prev=True)
        if drawn == count - 1:
            T.atomic_exchange(self.counters[0], 0)
        return self.workers + drawn

    def back_and_forth(self, index: T.Expr) -> T.Expr:
        """A worker's next index in a fixed order, which evens out tiles that get shorter."""
        return index + 2 * (self.workers - natural(index) % positive(self.workers)) - 1


@T.macro
def longest_first(index: T.Expr, heads: T.Expr, m_blocks: T.Expr, at_once: T.Int) -> tuple[T.Int, T.Expr]:
    """The head and the block of rows with this index, or the head -1 beyond the last.

    Heads go in groups of `at_once`, whose keys stay in L2. A group starts with its last rows, which see the most keys
    under a causal mask. Groups are counted from the end, so the work ends with a full one, and many short tiles.
    """
    width, left = positive(T.min(at_once, heads)), heads * m_blocks - 1 - index
    first_head = natural(T.max(left, 0)) // positive(width * m_blocks) * width
    own_width, place = positive(T.min(width, heads - first_head)), natural(T.max(left, 0) - first_head * m_blocks)
    return heads - 1 - first_head - place % own_width if left >= 0 else -1, place // own_width


class Division(NamedTuple):
    """How the host has divided the tiles."""

    workers: T.Int  # blocks, or clusters
    tiles: T.Int
    whole_tiles: T.Int
    shares: T.Int
    heads_at_once: T.Int
    # How many tiles a block draws before it needs them. With 1 it draws as late as it can, and with 0 never: tiles then
    # go round in a fixed order.
    look_ahead: T.Int

    @staticmethod
    def parameters() -> "Division":
        return Division(*[INT] * len(Division._fields))


class TileScheduler(Scheduler):
    @T.macro
    def run(
        self,
        division: Division,
        split_kv: bool,
        lists: BlockLists | None = None,
        nearly_loaded: T.Mbarrier | None = None,
    ) -> None:
        """A loader may arrive on a work's `nearly_loaded`."""
        self.lists = lists
        index, count = T.alloc_var(T.int32, T.get_block_binding() // self.tile.cluster), division.whole_tiles
        while index < count + division.shares:
            T.anew()
            if split_kv:
                self._post_share(division, natural(index))
            else:
                self.queue.wait_for_room(self.state)
                self.describe(splits=1)
                self._post(division, natural(index), None)
            if division.look_ahead > 0:
                self._wait_until_wanted(division.look_ahead, nearly_loaded)
                index = self.draw(count + division.shares)
            else:
                index = self.back_and_forth(index)
        self.queue.wait_for_room(self.state)
        self.describe(splits=0)
        self.queue.publish(self.state)

    @T.macro
    def _wait_until_wanted(self, look_ahead: T.Int, nearly_loaded: T.Mbarrier | None) -> None:
        """A tile that is drawn early is one that an idle block lacks."""
        earlier = PipelineState(self.queue.pipeline)
        earlier.stage, earlier.phase = self.state.stage, self.state.phase
        if nearly_loaded is not None and look_ahead == 1:
            earlier.skip(2 * WorkQueue.STAGES - 1)  # to the last work: stage and phase repeat after two rounds
            T.mbarrier_wait_parity(nearly_loaded[earlier.stage], earlier.phase)
        else:
            earlier.skip(WorkQueue.STAGES - 1 - look_ahead)
            self.queue.wait_for_room(earlier)

    @T.macro
    def _post_share(self, division: Division, index: T.Expr) -> None:
        """On a line where a tile is `shares` long, a share is as long as there are tiles to share."""
        whole, shares = division.whole_tiles, positive(T.max(division.shares, 1))
        is_share, share = index >= whole, natural(T.max(index - whole, 0))
        length = positive(division.tiles - whole if is_share else shares)
        for tile in range(share * length // shares, natural((share + 1) * length - 1) // shares + 1):
            T.anew()
            start = natural(tile * shares)
            first_share, last_share = start // length, natural(start + shares - 1) // length
            self.queue.wait_for_room(self.state)
            self.describe(splits=last_share - first_share + 1, first_partial=first_share + tile, partial=share + tile)
            part = Part(T.max(share * length - start, 0), T.min((share + 1) * length - start, shares), shares)
            self._post(division, natural(whole + tile if is_share else index), part)

    @T.macro
    def _post(self, division: Division, tile: T.Expr, part: Part | None) -> None:
        sequences, block_m = self.sequences, self.tile.block_m
        sequence, head, m_block = self._locate(tile, division.heads_at_once)
        first_row = natural(m_block * block_m)
        self.describe(sequence=sequence, head=head, kv_head=sequences.by_group.quotient(head), first_row=first_row)
        queries = sequences.queries(sequence)
        self.describe_queries(queries)
        if first_row < queries.span:
            keys = sequences.keys(sequence)
            first_seen, end_seen = sequences.seen_keys(queries, keys, first_row, first_row + block_m - 1)
            listed = None if self.lists is None else self.lists.length(self.lists.line(sequence, head, m_block))
            self.describe_keys(keys, first_seen, end_seen, part, listed)
            self.queue.publish(self.state)

    @T.macro
    def _locate(self, tile: T.Expr, heads_at_once: T.Int) -> tuple[T.Expr, T.Expr, T.Expr]:
        """A tile's sequence, its head and its block of rows."""
        sequences, starts = self.sequences, self.sequences.q_starts
        heads = positive(sequences.kv_heads * sequences.group)
        sequence, index = T.alloc_var(T.int32), T.alloc_var(T.int32, tile)
        all_heads = T.alloc_var(T.int32, sequences.batch * heads)
        m_blocks = T.alloc_var(T.int32, T.ceildiv(natural(sequences.max_seqlen_q), self.tile.block_m))
        if starts is not None and is_given(starts):
            beyond = T.alloc_var(T.int32, sequences.batch)
            while beyond - sequence > 1:
                middle = (sequence + beyond) >> 1
                if self._first_m_block(starts, middle) * heads <= tile:
                    sequence = middle
                else:
                    beyond = middle
            first = self._first_m_block(starts, sequence)
            index, all_heads = T.max(tile - first * heads, 0), heads
            m_blocks = T.max(self._first_m_block(starts, sequence + 1) - first, 1)
        head, m_block = longest_first(natural(index), positive(all_heads), positive(m_blocks), heads_at_once)
        # The tiles before the first sequence or behind the last belong to nobody.
        is_stray = head < 0 or (starts is not None and tile < self._first_m_block(starts, sequence) * heads)
        head = natural(T.max(head, 0))
        return sequence + head // heads, head % heads, m_blocks if is_stray else m_block

    def _first_m_block(self, starts: T.GlobalTensor, sequence: T.Expr) -> T.Expr:
        """Packed sequences number their blocks of rows without a scan: each gets a spare block, which may be empty."""
        return natural(T.clamp(starts[sequence], 0, self.sequences.max_seqlen_q)) // self.tile.block_m + sequence
