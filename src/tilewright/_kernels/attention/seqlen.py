"""Where a sequence's queries and keys lie, which blocks of keys a tile sees, and which queries are a tile's rows."""

from typing import Literal, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.window import LocalWindow
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.common.parameters import INT, UINT, is_given, table
from tilewright._kernels.common.tables import at_most, cut

WARPGROUP_M = 64  # the rows of one consumer warpgroup, which is the height of a wgmma

# Which tables a kernel takes. "all" also brings chunks and sinks.
Tables = Literal["none", "k_lengths", "all"]
VECTORS = "q_starts", "k_starts", "q_lengths", "k_lengths", "k_padding", "cache_rows"


class TileShape(NamedTuple):
    block_m: int
    block_n: int
    cluster: int = 1  # the blocks that work on one tile


class Queries(NamedTuple):
    batch: T.Int  # the sequence's index on the first axis of q and the output
    start: T.Int  # and its first token on the second
    span: T.Int  # its tokens in the output
    length: T.Int  # its tokens that count


class Keys(NamedTuple):
    batch: T.Int  # the sequence's row of k, or of the page table
    start: T.Int
    length: T.Int


class Sequences(NamedTuple):
    """The tables are int32 vectors: empty if the call has none, or None if the kernel has none. All are clamped."""

    q_starts: T.GlobalTensor | None
    k_starts: T.GlobalTensor | None
    q_lengths: T.GlobalTensor | None
    k_lengths: T.GlobalTensor | None
    k_padding: T.GlobalTensor | None
    cache_rows: T.GlobalTensor | None
    batch: T.Expr
    kv_heads: T.Expr
    group: T.Expr  # query heads to a key head
    group_multiplier: T.Expr
    group_shift: T.Expr
    max_seqlen_q: T.Expr  # the tokens of a sequence at most, or of all of them if they are packed
    max_seqlen_k: T.Expr
    window: LocalWindow

    @staticmethod
    def parameters(tables: Tables) -> "Sequences":
        vectors = [table(name, 1, T.int32, tables in ("all", name)) for name in VECTORS]
        window = LocalWindow(INT, INT, INT if tables == "all" else None)
        return Sequences._make((*vectors, INT, INT, INT, UINT, INT, INT, INT, window))

    @property
    def by_group(self) -> Divisor:
        return Divisor(self.group, self.group_multiplier, self.group_shift)

    @T.macro
    def prefetch(self) -> None:
        """Run by a warp that would only wait for the scheduler, whose first reads then find the tables in L2."""
        for vector in self.q_starts, self.k_starts, self.q_lengths, self.k_lengths, self.k_padding, self.cache_rows:
            if vector is not None:
                T.prefetch(vector[32 * T.thread_in_role()])

    @T.macro
    def queries(self, sequence: T.Expr) -> Queries:
        start, span = cut(self.q_starts, sequence, self.max_seqlen_q)
        batch = 0 if is_given(self.q_starts) else sequence
        return Queries(batch, start, span, at_most(self.q_lengths, sequence, span))

    @T.macro
    def keys(self, sequence: T.Expr) -> Keys:
        """A sequence whose cache row is negative has none."""
        start, span = cut(self.k_starts, sequence, self.max_seqlen_k)
        row = sequence if self.cache_rows is None or self.cache_rows.shape[0] == 0 else self.cache_rows[sequence]
        end = at_most(self.k_lengths, sequence, span)
        padding = 0 if self.k_padding is None else T.clamp(self.k_padding[sequence], 0, end)
        length = end - padding if self.cache_rows is None or row >= 0 else 0
        return Keys(0 if is_given(self.k_starts) else T.max(row, 0), start + padding, length)

    @T.macro
    def seen_keys(self, queries: Queries, keys: Keys, first_token: T.Int, last_token: T.Int) -> tuple[T.Expr, T.Expr]:
        """The first key that these queries see, and the end of them, which may be less."""
        first, last = [T.min(token - queries.length, -1) + keys.length for token in (first_token, last_token)]
        end = self.window.end_key(last, keys.length) if first_token < queries.length else 0
        return T.assume_within(self.window.first_key(first), 0), T.assume_within(T.max(end, 0), 0)


def count_blocks(is_packed: bool, batch: int, tokens: int, size: int) -> int:
    """Of a batch. `tokens` are those of a sequence, or of all if they are packed: each then has a spare block."""
    return tokens // size + batch if is_packed else batch * int(T.ceildiv(tokens, size))


def block_range(first_key: T.Expr, end_key: T.Expr, block_n: int) -> tuple[T.Expr, T.Expr]:
    """The first block with one of these keys, and the end of them."""
    first = first_key // block_n
    return first, T.max(T.ceildiv(end_key, block_n), first)


class Rows:
    """The rows of a tile from `offset` on. Each token has `packed_heads` rows, for neighbouring query heads."""

    def __init__(self, work: Work, packed_heads: Divisor, offset: T.Int) -> None:
        self.work, self.packed_heads, self.offset = work, packed_heads, offset

    def _row(self, i: T.Int) -> T.Expr:
        return T.assume_within(self.work.first_row + self.offset + i, 0)

    def token(self, i: T.Int) -> T.Expr:
        """Within the sequence."""
        return self.packed_heads.quotient(self._row(i))

    def head(self, i: T.Int) -> T.Expr:
        return self.work.head + self.packed_heads.remainder(self._row(i))

    def position(self, i: T.Int) -> T.Expr:
        """Among the keys: the queries are the sequence's last tokens. Rows beyond them repeat the last one."""
        return T.min(self.token(i) - self.work.q_length, -1) + self.work.k_length

    def count(self) -> T.Expr:
        """How many rows from here on are in the output. It may be negative."""
        return self.work.q_span * self.packed_heads.value - self._row(0)
