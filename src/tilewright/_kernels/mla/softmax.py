"""The running softmax of a tile, with heads on either axis of the scores."""

import math
from typing import Any

import tilewright.language as T
from tilewright._kernels.common.softmax import FUSABLE

LOWEST = -3.0e38  # finite, so that the distance from it to a dead slot's -inf is no NaN
SLACK = 8  # a weight may reach 2 ** SLACK


class Softmax:
    """Weighs a score by its distance from its head's `offset`.

    The offset trails the head's true maximum `top`. It seldom moves, so most steps skip `catch_up`. A huge offset
    would lose digits in the exponent's fused multiply-add, so `catch_up` takes that one off the scores beforehand.
    `top` and `total` are each thread's own share until they are merged.
    """

    def __init__(self, heads: int, key_axis: int, scale_log2: Any) -> None:
        self.heads, self.key_axis, self.scale_log2 = heads, key_axis, scale_log2
        self.top = T.alloc_fragment(heads, T.float32)
        self.offset = T.alloc_fragment(heads, T.float32)
        self.total = T.alloc_fragment(heads, T.float32)
        self.shrink = T.alloc_fragment(heads, T.float32)

    def reset(self) -> None:
        T.fill(self.top, -math.inf)
        T.fill(self.offset, LOWEST)
        T.clear(self.total)

    def observe(self, scores: Any) -> None:
        T.reduce_max(scores, self.top, self.key_axis, clear=False, partial=True)

    def lags(self, head: Any) -> Any:
        return (self.top[head] - self.offset[head]) * self.scale_log2 > SLACK

    def is_huge(self, head: Any) -> Any:
        return T.abs(self.offset[head] * self.scale_log2) >= FUSABLE

    @T.macro
    def must_catch_up(self) -> Any:
        """For one of this thread's heads."""
        must = T.alloc_var(T.bool)
        for head in T.Parallel(self.heads):
            must |= self.lags(head) | self.is_huge(head)
        return must

    @T.macro
    def catch_up(self, scores: Any) -> None:
        """Moves the offsets that lag. What has been summed under the old ones must be multiplied by `shrink`."""
        T.merge_partials(self.top, "max")
        for head in T.Parallel(self.heads):
            moved = self.top[head] if self.lags(head) else self.offset[head]
            self.shrink[head] = T.exp2((self.offset[head] - moved) * self.scale_log2)
            self.offset[head] = moved
            self.total[head] *= self.shrink[head]
        for i, j in T.Parallel(*scores.shape):
            head = i if self.key_axis else j
            scores[i, j] -= self.offset[head] if self.is_huge(head) else 0.0

    @T.macro
    def weigh(self, scores: Any) -> None:
        """Turns scores into weights, in place."""
        bias = T.alloc_fragment(self.heads, T.float32)
        for head in T.Parallel(self.heads):
            bias[head] = 0.0 if self.is_huge(head) else -self.offset[head] * self.scale_log2
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.exp2(T.fma(scores[i, j], self.scale_log2, bias[i if self.key_axis else j]))
        T.reduce_sum(scores, self.total, self.key_axis, clear=False, partial=True)

    def merge(self) -> None:
        T.merge_partials(self.top, "max")
        T.merge_partials(self.total, "sum")
