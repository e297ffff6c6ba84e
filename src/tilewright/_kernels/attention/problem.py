"""Where a sequence's queries and keys lie, and which of its keys a tile sees."""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.masks import Band


class Tables(NamedTuple):
    """int32 vectors: empty if the call has none, or None if the kernel has none. All that is read is clamped."""

    q_starts: Any = None
    k_starts: Any = None
    q_lengths: Any = None
    k_lengths: Any = None
    k_padding: Any = None
    cache_rows: Any = None

    @T.macro
    def prefetch(self) -> None:
        """Run by a warp that would only wait for the scheduler, whose first reads then find the tables in L2."""
        for table in self:
            if table is not None:
                T.prefetch(table[32 * T.thread_in_role()])


def is_given(table: Any) -> Any:
    return table is not None and table.shape[0] > 0


class Problem(NamedTuple):
    batch: Any
    heads: Any
    group: Any  # query heads to a key head
    q_room: Any  # the tokens of a sequence at most, or of all of them if they are packed
    k_room: Any
    band: Band
    tables: Tables

    @T.macro
    def queries(self, sequence: Any) -> tuple[Any, Any, Any, Any]:
        """(index on the first axis, first token, tokens in the output, tokens that count)"""
        tables = self.tables
        start, span = _cut(tables.q_starts, sequence, self.q_room)
        return 0 if is_given(tables.q_starts) else sequence, start, span, _at_most(tables.q_lengths, sequence, span)

    @T.macro
    def keys(self, sequence: Any) -> tuple[Any, Any, Any]:
        """(index on the first axis, first token, tokens)"""
        tables = self.tables
        start, span = _cut(tables.k_starts, sequence, self.k_room)
        end = _at_most(tables.k_lengths, sequence, span)
        padding = 0 if tables.k_padding is None else T.clamp(tables.k_padding[sequence], 0, end)
        row = T.max(tables.cache_rows[sequence], 0) if is_given(tables.cache_rows) else sequence
        return 0 if is_given(tables.k_starts) else row, start + padding, end - padding

    @T.macro
    def seen_blocks(self, tokens: tuple[Any, Any], q_length: Any, k_length: Any, keys: int) -> tuple[Any, Any]:
        """The first block of `keys` that queries from the first to the last of `tokens` see, and the end of them."""
        first, last = [T.min(token - q_length, -1) + k_length for token in tokens]
        low = T.assume_within(self.band.first(first), 0) // keys
        end = self.band.end(last, k_length) if tokens[0] < q_length else 0
        return low, T.max(T.ceildiv(T.assume_within(T.max(end, 0), 0), keys), low)


@T.macro
def _cut(starts: Any, sequence: Any, room: Any) -> tuple[Any, Any]:
    """A sequence's first token and its count of tokens: all of `room` if there are no `starts`."""
    if starts is None:
        return 0, room
    start = T.clamp(starts[sequence], 0, room)
    return start, T.clamp(starts[sequence + 1], start, room) - start if is_given(starts) else room


@T.macro
def _at_most(lengths: Any, sequence: Any, room: Any) -> Any:
    return T.clamp(lengths[sequence], 0, room) if is_given(lengths) else room
