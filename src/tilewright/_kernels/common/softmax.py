"""Online softmax: the weights of a row, block by block, without ever holding the whole row."""

import math
from typing import Any, NamedTuple

import tilewright.language as T

LOG2_E = math.log2(math.e)
LOWEST = -3.4028234663852886e38  # the least finite float32

# A weight may grow to this before its row needs a new reference. float16 still holds it.
_HEADROOM = 32768.0
# e4m3 has room for 448, and little below 1. So there `top` weighs 2**6, and a weight may grow to seven times that.
_NARROW_BIAS = 6
# Up to here `score * scale - top * scale`, as one fused instruction, is off by less than 2**-14.
FUSABLE = 1024.0


class Part(NamedTuple):
    """A settled softmax over some of the keys."""

    top: Any
    total: Any


@T.macro
def _has_saturated(weights: Any) -> Any:
    """Whether one of this thread's e4m3 weights is 448, which is 0x7E. It tests them four at a time."""
    rows, keys = weights.shape
    carries = T.alloc_fragment((rows, keys // 4), T.uint32, layout=T.wgmma_layout((rows, keys // 4), run=1))
    found = T.alloc_var(T.uint32)
    for i, word in T.Parallel(*carries.shape):
        a, b, c, d = [T.uint32(T.reinterpret(weights[i, 4 * word + byte], T.uint8)) for byte in T.static_range(4)]
        carries[i, word] = (a | b << 8 | c << 16 | d << 24) + 0x02020202
        found |= carries[i, word]
    return found & T.uint32(0x80808080) != 0


class OnlineSoftmax:
    """The state of some rows. A score x has the weight exp(scale * (x - top)), and `total` sums the weights.

    `top` need not be the row's maximum: any score seen so far will do, as long as no weight overflows. So most steps
    keep it, and neither look for a maximum nor rescale the output. They only check the sum of their weights, and
    a warp in which that is too large repeats the step in the classic way. Scores are finite, or -inf where masked.
    """

    @T.macro
    def __init__(self, scale: Any, rows: int, is_narrow: bool = False) -> None:
        """`scale` must be positive. Narrow weights are e4m3: they and `total` are larger, and keys lie in slots."""
        self.rows, self.scale, self.is_narrow = rows, scale, is_narrow
        self.bias = _NARROW_BIAS * is_narrow
        self.scale_log2 = scale * LOG2_E
        self.top = T.alloc_fragment(rows, T.float32)
        self.total = T.alloc_fragment(rows, T.float32)  # each thread's own share, until `settle`
        self.must_rebase = T.alloc_var(T.bool, True)
        self.clear()

    def clear(self) -> None:
        T.fill(self.top, LOWEST)
        T.clear(self.total)

    @T.macro
    def step(self, scores: Any, weights: Any, out: Any, is_first: Any) -> None:
        """Turns a block of `scores` into `weights`. `out`, the sum of weighted values so far, follows a new `top`."""
        offsets, added = T.alloc_fragment(self.rows, T.float32), T.alloc_fragment(self.rows, T.float32)
        for i in T.Parallel(self.rows):
            offsets[i] = self.bias - self.top[i] * self.scale_log2
        while True:
            is_rebased = self.must_rebase
            if is_rebased:
                self._rebase(scores, offsets, out, is_first)
            overflows = self._weigh(scores, offsets, weights, added)
            if is_rebased or not overflows:
                break
            self.must_rebase = True
        for i in T.Parallel(self.rows):
            self.total[i] += added[i]

    @T.macro
    def _weigh(self, scores: Any, offsets: Any, weights: Any, added: Any) -> Any:
        """Returns whether a weight of this warp may have overflowed."""
        powers = T.alloc_fragment(scores.shape, T.float32)
        for i, j in T.Parallel(*scores.shape):
            powers[i, j] = T.exp2(T.fma(scores[i, j], self.scale_log2, offsets[i]))
        T.reduce_sum(powers, added, partial=True)
        for i, slot in T.Parallel(*weights.shape):
            weights[i, slot] = powers[i, T.row_in_slot(slot) if self.is_narrow else slot]
        overflows = self._largest(added) >= _HEADROOM
        return T.warp_any(overflows | _has_saturated(weights) if self.is_narrow else overflows)

    @T.macro
    def _rebase(self, scores: Any, offsets: Any, out: Any, is_first: Any) -> None:
        shrink = T.alloc_fragment(self.rows, T.float32)
        T.copy(self.top, shrink)
        T.reduce_max(scores, self.top, clear=False)
        for i in T.Parallel(self.rows):
            shrink[i] = self._weight(shrink[i], self.top[i])
            self.total[i] *= shrink[i]
            offsets[i] = self.bias - self.top[i] * self.scale_log2
        if not is_first:
            for i, j in T.Parallel(*out.shape):
                out[i, j] *= shrink[i]
        self.must_rebase = T.warp_any(self._largest(offsets) >= FUSABLE)
        if self.must_rebase:
            for i, j in T.Parallel(*scores.shape):
                scores[i, j] -= self.top[i]
            T.fill(offsets, self.bias)

    def _weight(self, score: Any, top: Any) -> Any:
        return T.exp2((score - top) * self.scale_log2)

    @T.macro
    def _largest(self, values: Any) -> Any:
        """The largest size among this thread's rows."""
        size = T.alloc_var(T.float32)
        for i in T.Parallel(self.rows):
            size = T.max(size, T.abs(values[i]))
        return size + 0

    def settle(self) -> None:
        """Ends the steps: `total` becomes the whole row's."""
        T.merge_partials(self.total)

    @T.macro
    def absorb(self, part: Part) -> tuple[Any, Any]:
        """Takes in other keys. Returns the factors for our sum of weighted values, and for the part's."""
        ours, theirs = T.alloc_fragment(self.rows, T.float32), T.alloc_fragment(self.rows, T.float32)
        for i in T.Parallel(self.rows):
            joint = T.max(self.top[i], part.top[i])
            ours[i], theirs[i] = self._weight(self.top[i], joint), self._weight(part.top[i], joint)
            self.top[i], self.total[i] = joint, self.total[i] * ours[i] + part.total[i] * theirs[i]
        return ours, theirs

    @T.macro
    def absorb_all(self, parts: Part) -> tuple[Any, Any]:
        """`absorb`, for parts that are the columns of [rows, parts]. It uses them up."""
        ours = T.alloc_fragment(self.rows, T.float32)
        T.copy(self.top, ours)
        T.reduce_max(parts.top, self.top, clear=False)
        for i in T.Parallel(self.rows):
            ours[i] = self._weight(ours[i], self.top[i])
            self.total[i] *= ours[i]
        for i, j in T.Parallel(*parts.top.shape):
            parts.top[i, j] = self._weight(parts.top[i, j], self.top[i])
            parts.total[i, j] *= parts.top[i, j]
        T.reduce_sum(parts.total, self.total, clear=False)
        return ours, parts.top

    @T.macro
    def normaliser(self, i: Any, sink: Any = None) -> tuple[Any, Any]:
        """For a settled row: the factor for its sum of weighted values, and the log of its denominator.

        `sink` is one more scaled score, which has no value. A row without keys gives 0 and -inf.
        """
        peak = T.max(self.top[i] * self.scale, LOWEST)
        shrink, total = T.float32(1), self.total[i]
        if sink is not None:
            joint = T.max(peak, sink)
            shrink = T.exp2((peak - joint) * LOG2_E)
            peak, total = joint, total * shrink + T.exp2((sink - joint) * LOG2_E) * 2**self.bias
        return 0.0 if total == 0 else shrink * T.fast_rcp(total), peak + (T.fast_log2(total) - self.bias) * (1 / LOG2_E)
