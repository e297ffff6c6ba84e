"""Softmax in two walks over a row: one for its maximum and its sum, and one for its weights, rounded to int8."""

from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS
from tilewright._kernels.common.softmax import LOG2_E, LOWEST

ROUNDER = 1.5 * 2**23  # in a sum with this, a small number is rounded to even, and its integer is the low bits


class ExactSoftmax:
    """Until `settle`, each thread keeps the maximum and the sum of its own share of a row."""

    @T.macro
    def __init__(self, scale: Any, weight_scale: Any, rows: Any) -> None:
        """Only the first `rows` get weights. With a `scale`, which the scores then lack, `top` is an exponent of 2."""
        self.weight_scale, self.rows = weight_scale, rows
        self.to_exponent = None if scale is None else scale * LOG2_E
        self.top, self.total = T.alloc_fragment(ROWS, T.float32), T.alloc_fragment(ROWS, T.float32)
        self.factor, self.ceiling = T.alloc_fragment(ROWS, T.float32), T.alloc_fragment(ROWS, T.float32)
        T.fill(self.top, LOWEST)
        T.clear(self.total)

    def _power(self, score: Any, top: Any) -> Any:
        return self._shrink(score, top) if self.to_exponent is None else T.exp2(T.fma(score, self.to_exponent, -top))

    def _shrink(self, old_top: Any, top: Any) -> Any:
        return T.exp2((old_top - top) * LOG2_E if self.to_exponent is None else old_top - top)

    @T.macro
    def observe(self, scores: Any) -> None:
        before, added = T.alloc_fragment(ROWS, T.float32), T.alloc_fragment(ROWS, T.float32)
        T.copy(self.top, before)
        T.reduce_max(scores, self.top, partial=True)
        for i in T.Parallel(ROWS):
            top = self.top[i] if self.to_exponent is None else T.rounded_mul(self.top[i], self.to_exponent)
            self.top[i] = T.max(top, before[i])
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = self._power(scores[i, j], self.top[i])
        T.reduce_sum(scores, added, partial=True)
        for i in T.Parallel(ROWS):
            self.total[i] = self.total[i] * self._shrink(before[i], self.top[i]) + added[i]

    @T.macro
    def settle(self) -> None:
        own = T.alloc_fragment(ROWS, T.float32)
        T.copy(self.top, own)
        T.merge_partials(self.top, "max")
        for i in T.Parallel(ROWS):
            self.total[i] *= self._shrink(own[i], self.top[i])
        T.merge_partials(self.total)
        for i in T.Parallel(ROWS):
            counts = i < self.rows and self.total[i] > 0
            self.factor[i] = self.weight_scale * T.fast_rcp(self.total[i]) if counts else 0.0
            self.ceiling[i] = 127 * T.fast_rcp(self.factor[i])

    @T.macro
    def weigh(self, scores: Any, weights: Any) -> None:
        for i, slot in T.Parallel(*weights.shape):
            power = T.min(self._power(scores[i, T.row_in_slot(slot)], self.top[i]), self.ceiling[i])
            weights[i, slot] = T.int8(T.reinterpret(T.fma(power, self.factor[i], ROUNDER), T.int32))
