"""The keys near a query's position: a causal mask, a sliding window and chunks, in any combination."""

from typing import NamedTuple

import tilewright.language as T

OPEN = (1 << 30) - 1  # a side of a window that hides nothing


class LocalWindow(NamedTuple):
    """Keys are numbered from their sequence's first, and a query has a position among them.

    Both ends of a query's keys rise with its position, so a tile's first and last query tell which keys the tile
    can see at all, and which it sees fully.
    """

    left: T.Int
    right: T.Int
    chunk: T.Expr | None  # 0 for none; None if the kernel has no chunks

    @T.macro
    def first_key(self, position: T.Expr) -> T.Expr:
        key = T.alloc_var(T.int32, T.max(position - self.left, 0))
        if self.chunk is not None and self.chunk > 0:
            key = T.max(key, _chunk_start(position, self.chunk))
        return key

    @T.macro
    def end_key(self, position: T.Expr, k_length: T.Int) -> T.Expr:
        key = T.alloc_var(T.int32, T.min(position + self.right + 1, k_length))
        if self.chunk is not None and self.chunk > 0:
            key = T.min(key, 0 if position < 0 else _chunk_start(position, self.chunk) + self.chunk)
        return key

    @T.macro
    def first_query(self, key: T.Expr, q_length: T.Int, k_length: T.Int) -> T.Expr:
        """Of those that see a key. It may be negative."""
        position = T.alloc_var(T.int32, key - self.right)
        if self.chunk is not None and self.chunk > 0:
            position = T.max(position, _chunk_start(key, self.chunk))
        return position - k_length + q_length

    @T.macro
    def end_query(self, key: T.Expr, q_length: T.Int, k_length: T.Int) -> T.Expr:
        position = T.alloc_var(T.int32, T.min(T.min(key, k_length) + self.left + 1, k_length))
        if self.chunk is not None and self.chunk > 0:
            position = T.min(position, _chunk_start(key, self.chunk) + self.chunk)
        return position - k_length + q_length


def _chunk_start(position: T.Expr, chunk: T.Expr) -> T.Expr:
    return T.max(position, 0) // T.assume_within(chunk, 1) * chunk
