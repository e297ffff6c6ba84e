"""Masks: the local window, which every kernel has and which skips blocks, and the functions that a kernel may take."""

from typing import NamedTuple, Protocol

import tilewright.language as T
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows
from tilewright._kernels.attention.window import LocalWindow
from tilewright._kernels.common.parameters import table


class Place(NamedTuple):
    """Whose score it is."""

    sequence: T.Int
    head: T.Expr
    query: T.Expr  # the token's index among the sequence's queries
    position: T.Expr  # and among its keys
    key: T.Expr
    k_start: T.Int  # where the sequence's keys start, behind any padding

    def moved(self, queries: T.Int, keys: T.Int) -> "Place":
        return self._replace(query=self.query + queries, position=self.position + queries, key=self.key + keys)


class MaskMod(Protocol):
    """A named tuple of kernel parameters, which says whether a score is kept."""

    @staticmethod
    def parameters() -> "MaskMod": ...
    def __call__(self, at: Place) -> T.Expr: ...


class BooleanMask(NamedTuple):
    mask: T.GlobalTensor  # [batch, heads, queries, keys] bytes

    @staticmethod
    def parameters() -> "BooleanMask":
        return BooleanMask(table("mask", 4, T.uint8))

    def __call__(self, at: Place) -> T.Expr:
        return self.mask[at.sequence, at.head, at.query, at.k_start + at.key] != 0


class WindowMask:
    """Hides the keys outside a local window, or beyond the sequence's end, from one warpgroup's rows."""

    @T.macro
    def __init__(self, window: LocalWindow, rows: Rows, block_n: int) -> None:
        self.window, self.rows, self.k_length = window, rows, rows.work.k_length
        # Blocks that start within these bounds are seen whole by every row.
        self.first_open = window.first_key(rows.position(WARPGROUP_M - 1))
        self.last_open = window.end_key(rows.position(0), self.k_length) - block_n

    def is_needed(self, first_key: T.Expr) -> T.Expr:
        return (first_key < self.first_open) | (first_key > self.last_open)

    @T.macro
    def apply(self, acc_s: T.RegisterTile, first_key: T.Expr) -> None:
        bound = T.alloc_fragment(acc_s.shape[0], T.int32)
        if first_key > self.last_open:
            for i in T.Parallel(*bound.shape):
                bound[i] = self.window.end_key(self.rows.position(i), self.k_length) - first_key
            for i, j in T.Parallel(*acc_s.shape):
                acc_s[i, j] = acc_s[i, j] if T.column_is_below(j, bound[i]) else -T.infinity(T.float32)
        if first_key < self.first_open:
            for i in T.Parallel(*bound.shape):
                bound[i] = self.window.first_key(self.rows.position(i)) - first_key
            for i, j in T.Parallel(*acc_s.shape):
                acc_s[i, j] = -T.infinity(T.float32) if T.column_is_below(j, bound[i]) else acc_s[i, j]
