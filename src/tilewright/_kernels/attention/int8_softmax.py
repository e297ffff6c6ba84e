"""Softmax in two walks over a row: one for its maximum and its sum, and one for its weights, rounded to int8."""

import tilewright.language as T
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.common.softmax import LOG2_E, LOWEST


class ExactSoftmax:
    """Until `finalize`, each thread keeps the maximum and the sum of its own share of a row."""

    @T.macro
    def __init__(self, scale: T.Expr | None, weight_scale: T.Expr, rows: T.Expr) -> None:
        """Only the first `rows` get weights. With a `scale`, which the scores lack, `row_max` is an exponent of 2."""
        self.weight_scale, self.rows = weight_scale, rows
        self.to_exponent = None if scale is None else scale * LOG2_E
        self.row_max, self.row_sum = T.alloc_fragment(WARPGROUP_M, T.float32), T.alloc_fragment(WARPGROUP_M, T.float32)
        self.factor = T.alloc_fragment(WARPGROUP_M, T.float32)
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
    def exponentiate(self, scores: T.RegisterTile) -> None:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = self._power(scores[i, j], self.row_max[i])

    @T.macro
    def observe(self, scores: T.RegisterTile, block_max: T.RegisterTile) -> None:
        """Turns the scores into powers, in place."""
        for i in T.Parallel(WARPGROUP_M):
            top = block_max[i] if self.to_exponent is None else T.rounded_mul(block_max[i], self.to_exponent)
            row_max = T.max(top, self.row_max[i])
            self.row_sum[i] *= self._alpha(self.row_max[i], row_max)
            self.row_max[i] = row_max
        self.exponentiate(scores)
        T.reduce_sum(scores, self.row_sum, clear=False, partial=True)

    @T.macro
    def finalize(self) -> T.RegisterTile:
        """Sets the `factor` that makes weights of new powers, and returns that of the last powers observed."""
        own = T.alloc_fragment(WARPGROUP_M, T.float32)
        T.copy(self.row_max, own)
        T.merge_partials(self.row_max, "max")
        for i in T.Parallel(WARPGROUP_M):
            own[i] = self._alpha(own[i], self.row_max[i])
            self.row_sum[i] *= own[i]
        T.merge_partials(self.row_sum)
        for i in T.Parallel(WARPGROUP_M):
            counts = i < self.rows and self.row_sum[i] > 0
            self.factor[i] = self.weight_scale * T.fast_rcp(self.row_sum[i]) if counts else 0.0
            own[i] *= self.factor[i]
        return own


@T.macro
def weigh(powers: T.RegisterTile, factor: T.RegisterTile, p: T.RegisterTile) -> None:
    for i, slot in T.Parallel(*p.shape):
        p[i, slot] = T.saturate_int8(powers[i, T.row_in_slot(slot)] * factor[i])
