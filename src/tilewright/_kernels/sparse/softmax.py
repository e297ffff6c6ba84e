"""The running softmax of a tile, with heads on either axis of the scores."""

import math
from typing import Any

import tilewright.language as T

LOWEST = -3.0e38  # finite, so that the distance from it to a dead slot's -inf is no NaN
SLACK = 8  # a weight may reach 2 ** SLACK


class Softmax:
    """Weighs a score by its distance from its head's `offset`, before any scaling, so no logit is too large.

    The offset trails the head's true maximum `top`. It seldom moves, so the output seldom has to shrink.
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

    @T.macro
    def any_lags(self) -> Any:
        lags = T.alloc_var(T.bool)
        for head in T.Parallel(self.heads):
            lags |= self.lags(head)
        return lags

    @T.macro
    def catch_up(self) -> None:
        """Moves the offsets that lag. What has been summed under the old ones must be multiplied by `shrink`."""
        T.merge_partials(self.top, "max")
        for head in T.Parallel(self.heads):
            moved = self.top[head] if self.lags(head) else self.offset[head]
            self.shrink[head] = T.exp2((self.offset[head] - moved) * self.scale_log2)
            self.offset[head] = moved
            self.total[head] *= self.shrink[head]

    @T.macro
    def weigh(self, scores: Any) -> None:
        """Turns scores into weights, in place."""
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.exp2((scores[i, j] - self.offset[i if self.key_axis else j]) * self.scale_log2)
        T.reduce_sum(scores, self.total, self.key_axis, clear=False, partial=True)

    def merge(self) -> None:
        T.merge_partials(self.top, "max")
        T.merge_partials(self.total, "sum")
