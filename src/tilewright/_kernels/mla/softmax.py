"""The online softmax of a tile, with heads on either axis of S. Unlike attention's, it keeps the true maximum too."""

import math

import tilewright.language as T
from tilewright._kernels.common.softmax import FUSABLE

LOWEST = -3.0e38  # finite, so that the distance from it to a dead slot's -inf is no NaN
SLACK = 8  # a weight may reach 2 ** SLACK


class Softmax:
    """Weighs a score by its distance from its head's `offset`.

    The offset trails the head's `row_max`. It seldom moves, so most steps skip `rescale`. A huge offset
    would lose digits in the exponent's fused multiply-add, so `rescale` takes that one off the scores beforehand.
    `row_max` and `row_sum` are each thread's own share until `finalize`.
    """

    def __init__(self, heads: int, key_axis: int, scale_log2: T.Expr) -> None:
        self.heads, self.key_axis, self.scale_log2 = heads, key_axis, scale_log2
        self.row_max = T.alloc_fragment(heads, T.float32)
        self.offset = T.alloc_fragment(heads, T.float32)
        self.row_sum = T.alloc_fragment(heads, T.float32)
        self.alpha = T.alloc_fragment(heads, T.float32)

    def reset(self) -> None:
        T.fill(self.row_max, -math.inf)
        T.fill(self.offset, LOWEST)
        T.clear(self.row_sum)

    def observe(self, acc_s: T.RegisterTile) -> None:
        T.reduce_max(acc_s, self.row_max, self.key_axis, clear=False, partial=True)

    def lags(self, head: T.Int) -> T.Expr:
        return (self.row_max[head] - self.offset[head]) * self.scale_log2 > SLACK

    def is_huge(self, head: T.Int) -> T.Expr:
        return T.abs(self.offset[head] * self.scale_log2) >= FUSABLE

    @T.macro
    def bias(self, head: T.Int) -> T.Float:
        return 0.0 if self.is_huge(head) else -self.offset[head] * self.scale_log2

    @T.macro
    def needs_rescale(self) -> T.Expr:
        """For one of this thread's heads. A test for each would become a chain of branches."""
        lag, size = T.alloc_var(T.float32), T.alloc_var(T.float32)
        for head in T.Parallel(self.heads):
            lag = T.max(lag, self.row_max[head] - self.offset[head])
            size = T.max(size, T.abs(self.offset[head]))
        return (lag * self.scale_log2 > SLACK) | (size * self.scale_log2 >= FUSABLE)

    @T.macro
    def rescale(self, acc_s: T.RegisterTile) -> None:
        """Moves the offsets that lag. What has been summed under the old ones must be multiplied by `alpha`."""
        T.merge_partials(self.row_max, "max")
        for head in T.Parallel(self.heads):
            moved = self.row_max[head] if self.lags(head) else self.offset[head]
            self.alpha[head] = T.exp2((self.offset[head] - moved) * self.scale_log2)
            self.offset[head] = moved
            self.row_sum[head] *= self.alpha[head]
        for i, j in T.Parallel(*acc_s.shape):
            head = i if self.key_axis else j
            acc_s[i, j] -= self.offset[head] if self.is_huge(head) else 0.0

    @T.macro
    def exponentiate(self, acc_s: T.RegisterTile) -> None:
        """Turns S into P, in place."""
        bias = T.alloc_fragment(self.heads, T.float32)
        for head in T.Parallel(self.heads):
            bias[head] = self.bias(head)
        for i, j in T.Parallel(*acc_s.shape):
            acc_s[i, j] = T.exp2(T.fma(acc_s[i, j], self.scale_log2, bias[i if self.key_axis else j]))
        T.reduce_sum(acc_s, self.row_sum, self.key_axis, clear=False, partial=True)

    @T.macro
    def exponentiate_early(self, acc_s: T.RegisterTile, p: T.RegisterTile, sums: T.RegisterTile) -> None:
        """Sets P and its `sums`, and changes nothing else. So it can run before `rescale`, and again after one."""
        powers = T.alloc_fragment(acc_s.shape, T.float32)
        for i, j in T.Parallel(*acc_s.shape):
            powers[i, j] = T.exp2(T.fma(acc_s[i, j], self.scale_log2, self.bias(i if self.key_axis else j)))
        T.reduce_sum(powers, sums, self.key_axis, partial=True)
        T.copy(powers, p)

    def finalize(self) -> None:
        T.merge_partials(self.row_max, "max")
        T.merge_partials(self.row_sum, "sum")
