"""Masks and other changes to scores.

Each change says whether it `is_needed` for a block of keys, and can `apply` itself to the block's scores. Keys are
numbered from their sequence's first, and `rows` gives each query's position among them.
"""

import functools
import operator
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.work import Rows

OPEN = (1 << 30) - 1  # a side of a window that hides nothing
FOLDABLE_SCALES = 1e-30, 1e30  # what the softmax can take into its exponent


class Band(NamedTuple):
    """The keys near a query's position: a causal mask, a sliding window and chunks, in any combination.

    Both ends of a query's keys rise with its position, so a tile's first and last query tell which keys the tile
    can see at all, and which it sees fully.
    """

    left: Any
    right: Any
    chunk: Any  # 0 for none; None if the kernel has no chunks

    @T.macro
    def first(self, position: Any) -> Any:
        key = T.alloc_var(T.int32, T.max(position - self.left, 0))
        if self.chunk is not None and self.chunk > 0:
            key = T.max(key, self._chunk_start(position))
        return key + 0

    @T.macro
    def end(self, position: Any, length: Any) -> Any:
        key = T.alloc_var(T.int32, T.min(position + self.right + 1, length))
        if self.chunk is not None and self.chunk > 0:
            key = T.min(key, 0 if position < 0 else self._chunk_start(position) + self.chunk)
        return key + 0

    def _chunk_start(self, position: Any) -> Any:
        return T.max(position, 0) // T.assume_within(self.chunk, 1) * self.chunk


class BandMask:
    """Hides the keys outside a band, or beyond the sequence's end."""

    @T.macro
    def __init__(self, band: Band, rows: Any, length: Any, keys: int) -> None:
        self.band, self.rows, self.length = band, rows, length
        # Blocks that start within these bounds are seen whole by every row.
        self.first_open = band.first(rows.last_position())
        self.last_open = band.end(rows.position(0), length) - keys

    def is_needed(self, first_key: Any) -> Any:
        return (first_key < self.first_open) | (first_key > self.last_open)

    @T.macro
    def apply(self, scores: Any, first_key: Any) -> None:
        bound = T.alloc_fragment(scores.shape[0], T.int32)
        if first_key > self.last_open:
            for i in T.Parallel(*bound.shape):
                bound[i] = self.band.end(self.rows.position(i), self.length) - first_key
            for i, j in T.Parallel(*scores.shape):
                scores[i, j] = scores[i, j] if _is_below(j, bound[i]) else -T.infinity(T.float32)
        if first_key < self.first_open:
            for i in T.Parallel(*bound.shape):
                bound[i] = self.band.first(self.rows.position(i)) - first_key
            for i, j in T.Parallel(*scores.shape):
                scores[i, j] = -T.infinity(T.float32) if _is_below(j, bound[i]) else scores[i, j]


def _is_below(column: Any, bound: Any) -> Any:
    """With the thread's part of the column moved over to the bound, each comparison is with a constant."""
    return column // 8 * 8 + column % 2 < T.opaque(bound - column % 8 // 2 * 2)


class BooleanMask(NamedTuple):
    mask: Any  # [batch, heads, queries, keys] bytes
    rows: Any

    def is_needed(self, first_key: Any) -> Any:
        return True

    @T.macro
    def apply(self, scores: Any, first_key: Any) -> None:
        sequence, key = self.rows.work.sequence, self.rows.work.k_start + first_key
        for i, j in T.Parallel(*scores.shape):
            keep = self.mask[sequence, self.rows.head(i), self.rows.token(i), key + j]
            scores[i, j] = scores[i, j] if keep != 0 else -T.infinity(T.float32)


class Scale(NamedTuple):
    """The softmax folds a positive scale into its exponent. Any other scale, or one that must come first, is this."""

    factor: Any
    is_folded: Any

    def is_needed(self, first_key: Any) -> Any:
        return ~self.is_folded

    @T.macro
    def apply(self, scores: Any, first_key: Any) -> None:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] *= self.factor


class Softcap(NamedTuple):
    cap: Any  # 0 for none

    def is_needed(self, first_key: Any) -> Any:
        return self.cap > 0

    @T.macro
    def apply(self, scores: Any, first_key: Any) -> None:
        inverse = T.fast_rcp(self.cap)
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = self.cap * T.fast_tanh(scores[i, j] * inverse)


class Alibi(NamedTuple):
    slopes: Any  # [batch, heads], or empty for none
    rows: Any

    def is_needed(self, first_key: Any) -> Any:
        return self.slopes.shape[0] > 0

    @T.macro
    def apply(self, scores: Any, first_key: Any) -> None:
        slope, position = T.alloc_fragment(scores.shape[0], T.float32), T.alloc_fragment(scores.shape[0], T.int32)
        for i in T.Parallel(*slope.shape):
            slope[i] = self.slopes[self.rows.work.sequence, self.rows.head(i)]
            position[i] = self.rows.position(i) - first_key
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] -= slope[i] * T.abs(T.cast(position[i] - j, T.float32))


@T.macro
def apply_all(changes: list[Any], scores: Any, first_key: Any) -> None:
    """Most blocks need no change, and pay one branch for all of them."""
    needs = [change.is_needed(first_key) for change in changes]
    if functools.reduce(operator.or_, needs):
        for change, is_needed in zip(changes, needs, strict=True):
            if is_needed:
                change.apply(scores, first_key)


class Scoring(NamedTuple):
    """What turns q . k into a score, and what scales the output. A tensor is empty if the call has none."""

    band: Band
    scale: Any
    out_scale: Any
    softcap: Any
    alibi_slopes: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    mask: Any

    @T.macro
    def of_tile(self, config: Config, rows: Rows) -> tuple[list[Any], Any, Any]:
        """The changes to a tile's scores, the scale that is left for its softmax, and the factor of its output."""
        band = BandMask(self.band, rows, rows.work.k_length, config.keys)
        if not config.general:
            return [band], self.scale, self.out_scale
        at = rows.work.sequence, rows.work.kv_head
        q_scale, k_scale, v_scale = [
            x[at] if x.shape[0] > 0 else 1.0 for x in (self.q_scale, self.k_scale, self.v_scale)
        ]
        scale = self.scale * q_scale * k_scale
        shapers: list[Any] = [Softcap(self.softcap), Alibi(self.alibi_slopes, rows)]
        is_folded = FOLDABLE_SCALES[0] < scale < FOLDABLE_SCALES[1]
        is_folded = is_folded and not shapers[0].is_needed(0) and not shapers[1].is_needed(0)
        boolean = [BooleanMask(self.mask, rows)] if config.boolean_mask else []
        changes = [Scale(scale, is_folded), *shapers, *boolean, band]
        return changes, scale if is_folded else 1.0, self.out_scale * v_scale
