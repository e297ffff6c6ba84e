"""Deals the blocks of the decoding schedule out to the sequences, by their real lengths.

The grid is [key heads, places]. Each sequence has one place, and a part of the spare places by its part of all the
keys. Every block works out the same plan, by itself.
"""

from collections.abc import Iterator

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Keys, Queries, Sequences, block_range
from tilewright._kernels.attention.work import Work, read_lazily, write_fields
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.scan import warpgroup_scan

MOST_SPLIT_SEQUENCES = 128  # a thread measures each. A larger batch has no spare places.
SHORTEST_SPLIT = 128  # keys
_HEAVIEST = 1 << 23  # keeps the sum of the weights in 32 bits


class DecodePlan:
    def __init__(self, config: Config, sequences: Sequences) -> None:
        self.config, self.sequences = config, sequences
        self.words = T.alloc_shared(len(Work._fields), T.int32, swizzle=0)
        self.work = read_lazily(Work, self.words)  # of this block's first tile; its `splits` are 0 if it has none
        self.pitch = T.alloc_shared(1, T.int32)  # the rows from one of its tiles to the next

    @T.macro
    def make(self) -> None:
        """Run by a warpgroup. A barrier must pass before anyone reads the plan."""
        sequences, block_n, thread = self.sequences, self.config.block_n, T.thread_in_role()
        kv_head, place = T.get_block_binding(0), T.get_block_binding(1)
        spare = T.get_grid_extent(1) - sequences.batch
        sequence = thread if spare > 0 else place
        queries, keys = sequences.queries(sequence), sequences.keys(sequence)
        low, high = block_range(*sequences.seen_keys(queries, keys, 0, queries.span - 1), block_n)
        m_blocks = T.ceildiv(natural(queries.span * sequences.group), WARPGROUP_M) if sequence < sequences.batch else 0
        weight = T.int32(T.min(T.int64(m_blocks) * (high - low), _HEAVIEST))
        through, total = warpgroup_scan(weight)
        rate = T.float32(spare) * T.fast_rcp(T.float32(T.max(total, 1)))
        # The 0.01 keeps a whole number from being rounded down, so that equal sequences get equal parts.
        before, after = [T.min(T.int32(T.float32(x) * rate + 0.01), spare) for x in (through - weight, through)]
        rank, own_places = place - sequence - before, 1 + after - before
        is_last = sequence == sequences.batch - 1  # which also owns the places that no keys have asked for
        if rank >= 0 and (rank < own_places or is_last) and sequence < sequences.batch and (spare > 0 or thread == 0):
            useful = T.ceildiv(natural(high - low) * block_n, SHORTEST_SPLIT) if m_blocks == 1 else m_blocks
            busy = T.min(own_places, T.max(useful, T.min(m_blocks, 1)))
            partial = kv_head * T.get_grid_extent(1) + place
            splits, split = busy if m_blocks == 1 else 1, rank if m_blocks == 1 else 0
            first_row = (rank - split) * WARPGROUP_M
            work = Work(
                sequence, kv_head * sequences.group, kv_head, *queries, keys.batch, keys.start, keys.length, first_row,
                first_seen=0, lowest_key=0, highest_key=0,
                splits=splits if rank < busy else 0, first_partial=partial - split, partial=partial,
            )  # fmt: skip
            write_fields(Work, self.words, **work._asdict())
            self.pitch[0] = busy * WARPGROUP_M

    @T.macro
    def from_row(self, first_row: T.Int) -> Work:
        """Read anew, so that a tile's end keeps no register through its loop. It does not say which keys are seen."""
        return Work(*[getattr(self.work, field) for field in Work._fields])._replace(first_row=first_row)

    @T.macro
    def tiles(self) -> Iterator[Work]:
        """One at most, unless a sequence has more queries than the caller's hint said. Those tiles are not split."""
        work = self.work
        if T.uniform(work.splits) > 0:
            if self.sequences.q_starts is None:
                yield self._tile(0)
            else:
                end, pitch = T.uniform(work.q_span * self.sequences.group), positive(T.uniform(self.pitch[0]))
                for first_row in T.serial(T.uniform(work.first_row), end, pitch, unroll=False):
                    T.anew()
                    yield self._tile(natural(first_row))

    @T.macro
    def _tile(self, first_row: T.Int) -> Work:
        """Its splits take its blocks of keys in turns, so that together they read memory in order.

        If it sees no key, it meets one block of an empty sequence.
        """
        sequences, block_n = self.sequences, self.config.block_n
        work = self.from_row(first_row)
        queries = Queries(work.q_batch, work.q_start, work.q_span, work.q_length)
        keys = Keys(work.k_batch, work.k_start, work.k_length)
        first_token, last_token = [sequences.by_group.quotient(first_row + row) for row in (0, WARPGROUP_M - 1)]
        first_seen, end_seen = sequences.seen_keys(queries, keys, first_token, last_token)
        low, high = block_range(first_seen, end_seen, block_n)
        highest = T.max(high - 1 - (work.partial - work.first_partial), low)
        seen = {"first_seen": first_seen, "lowest_key": low * block_n, "highest_key": highest * block_n}
        return work._replace(k_length=keys.length if high > low else 0, **seen)
