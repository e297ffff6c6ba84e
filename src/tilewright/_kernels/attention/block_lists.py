"""Block-sparse attention: which blocks of keys each tile of queries meets, or the other way round.

A small kernel first gives each block of a mask a *state*, from the user's lists or from the mask function itself. A
second one lists, for the attention kernel's own tiles, those that are not hidden. So that kernel meets no garbage, no
duplicate and no block size but its own.
"""

from collections.abc import Iterable
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.mask import MaskMod, Place
from tilewright._kernels.attention.seqlen import Sequences, Tables, TileShape
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import BOOL, INT, table
from tilewright._kernels.common.scan import warpgroup_reduce, warpgroup_scan

HIDDEN, PARTIAL, FULL = 0, 1, 2
_THREADS = 128


class BlockLists(NamedTuple):
    """[batch or 1, heads or 1, tiles, 1 + blocks + 1]: a count, the entries in rising order, and a zero.

    An entry is twice a block's index, plus one if the mask must run there.
    """

    block_lists: T.GlobalTensor
    priors: T.GlobalTensor | None  # beside each entry, one more than the last tile before this that meets its block
    mask: tuple[MaskMod]

    @staticmethod
    def parameters(mask: MaskMod, priors: bool) -> "BlockLists":
        return BlockLists(table("block_lists", 4, T.int32), table("priors", 4, T.int32, priors), (mask.parameters(),))

    def line(self, sequence: T.Int, head: T.Int, tile: T.Int) -> T.Expr:
        """Where a tile's list starts."""
        batch, heads, tiles, _ = self.block_lists.shape
        return (T.min(sequence, batch - 1) * heads + T.min(head, heads - 1)) * tiles + T.min(tile, tiles - 1)

    def length(self, line: T.Int) -> T.Expr:
        return self._read(self.block_lists, line, 0)

    def entry(self, line: T.Int, place: T.Int) -> T.Expr:
        return self._read(self.block_lists, line, 1 + place)

    def prior(self, line: T.Int, place: T.Int) -> T.Expr:
        assert self.priors is not None
        return self._read(self.priors, line, 1 + place)

    def _read(self, tensor: T.GlobalTensor, line: T.Int, word: T.Int) -> T.Expr:
        address = tensor.address + (T.int64(line) * self.block_lists.shape[3] + word) * 4
        return natural(T.make_tensor(address, 1, T.int32)[0])


class KeyWalk:
    """A role's place in the list of one tile of queries. A `key` is a place there, times `block_n`."""

    @T.macro
    def __init__(self, lists: BlockLists, work: Work, tile: TileShape) -> None:
        self.lists, self.block_n = lists, tile.block_n
        self.line = T.uniform(lists.line(work.sequence, work.head, work.first_row // tile.block_m))
        self.entry = T.alloc_var(T.int32)
        self.go_to(work.highest_key)

    @T.macro
    def go_to(self, key: T.Int) -> None:
        self.entry = self.lists.entry(self.line, natural(key) // self.block_n)

    def first_key(self) -> T.Expr:
        return natural(self.entry) // 2 * self.block_n

    def is_partial(self) -> T.Expr:
        return natural(self.entry) % 2 == 1


def _place_in(tensor: T.GlobalTensor, index: T.Expr) -> tuple[T.Expr, T.Expr, T.Expr]:
    """On the first three axes."""
    heads, rows = positive(tensor.shape[1]), positive(tensor.shape[2])
    return index // rows // heads, index // rows % heads, index % rows


def scatter_kernel() -> T.Program:
    """From PyTorch's `BlockMask`. Indices that name no block are skipped."""

    @T.prim_func
    def block_states(
        partial_counts: table("partial_counts", 3, T.int32),
        partial_indices: table("partial_indices", 4, T.int32),
        full_counts: table("full_counts", 3, T.int32),
        full_indices: table("full_indices", 4, T.int32),
        states: table("states", 4, T.uint8),
    ) -> None:
        with T.Kernel(states.shape[0] * states.shape[1] * states.shape[2], threads=_THREADS) as block:
            row, thread = _place_in(states, block), T.thread_in_role()
            for column in T.serial(thread, states.shape[3], _THREADS):
                states[(*row, column)] = HIDDEN
            for state, counts, indices in (PARTIAL, partial_counts, partial_indices), (FULL, full_counts, full_indices):
                T.sync_threads()
                for slot in T.serial(thread, T.min(counts[row], indices.shape[3]), _THREADS):
                    states[(*row, indices[(*row, slot)])] = state

    return block_states


def classify_kernel(mask: MaskMod, block_m: int, block_n: int) -> T.Program:
    """From the mask function, which runs once on every pair of a query and a key."""

    @T.prim_func
    def block_states(keeps: mask.parameters(), states: table("states", 4, T.uint8), queries: INT, keys: INT) -> None:
        with T.Kernel(states.shape[0] * states.shape[1] * states.shape[2] * states.shape[3], threads=_THREADS) as block:
            columns = positive(states.shape[3])
            sequence, head, row = _place_in(states, block // columns)
            column, kept = block % columns, T.alloc_var(T.int32)
            key = T.min(column * block_n + T.thread_in_role() % block_n, keys - 1)  # repeating an edge changes nothing
            for top in T.serial(0, block_m, 16, unroll=False):
                for i in T.unroll(16):
                    query = T.min(row * block_m + top + i, queries - 1)
                    kept += T.int32(keeps(Place(sequence, head, query, query, key, 0)))
            total = warpgroup_reduce(kept)
            if T.elect():
                states[sequence, head, row, column] = T.int32(total > 0) + T.int32(total == block_m * _THREADS)

    return block_states


class Tiling(NamedTuple):
    states: T.GlobalTensor
    state_m: T.Expr  # the queries and the keys of one state
    state_n: T.Expr
    block_m: T.Expr
    block_n: T.Expr

    @T.macro
    def state(self, sequences: Sequences, sequence: T.Expr, head: T.Expr, m: T.Expr, n: T.Expr) -> T.Int:
        """Of a tile, from those of the blocks that it touches. It is hidden too if the local window hides it."""
        queries, keys = sequences.queries(sequence), sequences.keys(sequence)
        first_query, first_key = natural(m * self.block_m), natural(n * self.block_n)
        first_seen, end_seen = sequences.seen_keys(queries, keys, first_query, first_query + self.block_m - 1)
        least, most = T.alloc_var(T.int32, FULL), T.alloc_var(T.int32, HIDDEN)
        if T.max(first_key, first_seen) < T.min(first_key + self.block_n, end_seen):
            batch, heads, *_ = self.states.shape
            for row in _touched(first_query, T.min(first_query + self.block_m, queries.length), self.state_m):
                for column in _touched(first_key, T.min(first_key + self.block_n, keys.length), self.state_n):
                    state = T.int32(self.states[T.min(sequence, batch - 1), T.min(head, heads - 1), row, column])
                    least, most = T.min(least, state), T.max(most, state)
        return most if most == HIDDEN or least == FULL else PARTIAL


def _touched(first: T.Expr, end: T.Expr, size: T.Expr) -> Iterable[T.Expr]:
    return T.serial(first // positive(size), T.ceildiv(natural(end), positive(size)), unroll=False)


def list_kernel(tables: Tables, by_keys: bool) -> T.Program:
    """The lists of the tiles of queries, or `by_keys` those of the tiles of keys."""

    @T.prim_func
    def block_lists(
        tiling: Tiling._make((table("states", 4, T.uint8), INT, INT, INT, INT)),
        sequences: Sequences.parameters(tables),
        lists: table("lists", 4, T.int32),
        priors: table("priors", 4, T.int32, by_keys),
        is_ordered: BOOL if by_keys else None,
    ) -> None:
        with T.Kernel(lists.shape[0] * lists.shape[1] * lists.shape[2], threads=_THREADS) as index:
            (sequence, head, tile), count, blocks = _place_in(lists, index), T.alloc_var(T.int32), lists.shape[3] - 2
            for first in T.serial(0, blocks, _THREADS, unroll=False):
                block = first + T.thread_in_role()
                pair = (block, tile) if by_keys else (tile, block)
                state = tiling.state(sequences, sequence, head, *pair) if block < blocks else HIDDEN
                place, total = warpgroup_scan(T.int32(state != HIDDEN))
                if state != HIDDEN:
                    lists[sequence, head, tile, count + place] = 2 * block + T.int32(state == PARTIAL)
                    if by_keys and is_ordered:
                        prior = T.alloc_var(T.int32, tile)
                        while prior > 0 and tiling.state(sequences, sequence, head, block, prior - 1) == HIDDEN:
                            prior -= 1
                        priors[sequence, head, tile, count + place] = prior
                count += total
                T.sync_threads()
            if T.elect():
                lists[sequence, head, tile, 0], lists[sequence, head, tile, 1 + count] = count, 0

    return block_lists
