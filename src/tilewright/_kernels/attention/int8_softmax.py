"""Softmax in two walks over a row: one for its maximum and its sum, and one for its weights, rounded to int8."""

import tilewright.language as T
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.common.softmax import LOG2_E, LOWEST

ROUNDER = 1.5 * 2**23  # in a sum with this, a small number is rounded to even, and its integer is the low bits


class ExactSoftmax:
    """Until `finalize`, each thread keeps the maximum and the sum of its own share of a row."""

    @T.macro
    def __init__(self, scale: T.Expr | None, weight_scale: T.Expr, rows: T.Expr) -> None:
        """Only the first `rows` get weights. With a `scale`, which the scores lack, `row_max` is an exponent of 2."""
        self.weight_scale, self.rows = weight_scale, rows
        self.to_exponent = None if scale is None else scale * LOG2_E
        self.row_max, self.row_sum = T.alloc_fragment(WARPGROUP_M, T.float32), T.alloc_fragment(WARPGROUP_M, T.float32)
        self.factor, self.ceiling = T.alloc_fragment(WARPGROUP_M, T.float32), T.alloc_fragment(WARPGROUP_M, T.float32)
        T.fill(self.row_max, LOWEST)
        T.clear(self.row_sum)

    def _power(self, score: T.Expr, row_max: T.Expr) -> T.Expr:
        return (
            self._alpha(score, row_max)
            if self.to_exponent is None
            else T.exp2(T.fma(score, self.to_exponent, -row_max))
        )

    def _alpha(self, old_max: T.Expr, row_max: T.Expr) -> T.Expr:
        return T.exp2((old_max - row_max) * LOG2_E if self.to_exponent is None else old_max - row_max)

    @T.macro
    def observe(self, acc_s: T.RegisterTile) -> None:
        before, added = T.alloc_fragment(WARPGROUP_M, T.float32), T.alloc_fragment(WARPGROUP_M, T.float32)
        T.copy(self.row_max, before)
        T.reduce_max(acc_s, self.row_max, partial=True)
        for i in T.Parallel(WARPGROUP_M):
            row_max = self.row_max[i] if self.to_exponent is None else T.rounded_mul(self.row_max[i], self.to_exponent)
            self.row_max[i] = T.max(row_max, before[i])
        for i, j in T.Parallel(*acc_s.shape):
            acc_s[i, j] = self._power(acc_s[i, j], self.row_max[i])
        T.reduce_sum(acc_s, added, partial=True)
        for i in T.Parallel(WARPGROUP_M):
            self.row_sum[i] = self.row_sum[i] * self._alpha(before[i], self.row_max[i]) + added[i]

    @T.macro
    def finalize(self) -> None:
        own = T.alloc_fragment(WARPGROUP_M, T.float32)
        T.copy(self.row_max, own)
        T.merge_partials(self.row_max, "max")
        for i in T.Parallel(WARPGROUP_M):
            self.row_sum[i] *= self._alpha(own[i], self.row_max[i])
        T.merge_partials(self.row_sum)
        for i in T.Parallel(WARPGROUP_M):
            counts = i < self.rows and self.row_sum[i] > 0
            self.factor[i] = self.weight_scale * T.fast_rcp(self.row_sum[i]) if counts else 0.0
            self.ceiling[i] = 127 * T.fast_rcp(self.factor[i])

    @T.macro
    def weigh(self, acc_s: T.RegisterTile, p: T.RegisterTile) -> None:
        for i, slot in T.Parallel(*p.shape):
            power = T.min(self._power(acc_s[i, T.row_in_slot(slot)], self.row_max[i]), self.ceiling[i])
            p[i, slot] = T.int8(T.reinterpret(T.fma(power, self.factor[i], ROUNDER), T.int32))
