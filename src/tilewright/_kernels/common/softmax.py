"""Online softmax: the weights P of a row, block by block, without ever holding the whole row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tilewright.language as T

LOG2_E = math.log2(math.e)
LOWEST = -3.4028234663852886e38  # the least finite float32
# Up to here `score * scale - row_max * scale`, as one fused instruction, is off by less than 2**-14.
FUSABLE = 1024.0

# For each type of P, in powers of 2: what a score at `row_max` weighs, and how far above that a weight may grow.
# e4m3 ends at 448 and has few values below 1. bfloat16 is bounded only so that the float32 sums have room.
_RANGES = {"float8_e4m3fn": (6, math.log2(7)), "float16": (0, 15.0), "bfloat16": (0, 32.0)}

Keeps = Callable[[T.Expr, T.Expr], T.Expr]  # whether dropout keeps the weight of a row and a column


class Partial(NamedTuple):
    """A finalized softmax over some of the keys."""

    row_max: T.RegisterTile
    row_sum: T.RegisterTile


class OnlineSoftmax:
    """The state of some rows. A score x has the weight exp(scale * (x - row_max)), and `row_sum` sums the weights.

    `row_max` trails the true maximum: it moves only when a weight would leave the range of P's type. So most blocks
    need only a `glance` before they are exponentiated, and no `rescale`. A row's bits depend on its own scores alone,
    whichever way its warp takes. Scores are finite, or -inf where masked.
    """

    @T.macro
    def __init__(self, scale: T.Float, rows: int, dtype: str) -> None:
        """`scale` must be positive. `dtype` is that of P; an 8-bit P has its keys in the order of `T.row_in_slot`."""
        self.rows, self.scale, self.dtype, self.is_fp8 = rows, scale, dtype, T.dtype(dtype).bits == 8
        self.bias, self.slack = _RANGES[dtype]
        self.scale_log2 = scale * LOG2_E
        self.row_max = T.alloc_fragment(rows, T.float32)
        self.row_sum = T.alloc_fragment(rows, T.float32)  # each thread's own share, until `finalize`
        self.clear()

    def clear(self) -> None:
        T.fill(self.row_max, LOWEST)
        T.clear(self.row_sum)

    @T.macro
    def begin(self, early_columns: int = 0) -> None:
        """Before the first block of scores."""
        self.offset, self.block_max = T.alloc_fragment(self.rows, T.float32), T.alloc_fragment(self.rows, T.float32)
        T.clear(self.offset)
        T.clear(self.block_max)
        self.top_power = T.alloc_var(T.float32)  # of 2, in this thread's largest weight as things stand
        self.needs_true_max = T.alloc_var(T.bool, True)  # the same in a whole warp
        if early_columns:
            self.early_p = T.alloc_fragment((self.rows, early_columns), self.dtype)
            self.early_sum = T.alloc_fragment(self.rows, T.float32)
            T.clear(self.early_p)
            T.clear(self.early_sum)

    @T.macro
    def glance(self, acc_s: T.RegisterTile) -> None:
        """Prepares `must_rescale`. It only reads the scores, so it may run while another GEMM does.

        It finds the larger of a row's maximum and 0: positive floats are ordered as their bits are, and Hopper takes
        the maximum of three integers in one instruction. Two halves make the chains of those short.
        """
        half, halves = acc_s.shape[1] // 2, []
        for first in 0, half:
            bits, largest = T.alloc_fragment((self.rows, half), T.int32), T.alloc_fragment(self.rows, T.int32)
            for i, j in T.Parallel(self.rows, half):
                bits[i, j] = T.float_bits(acc_s[i, first + j])
            T.clear(largest)
            T.reduce_max(bits, largest, clear=False, partial=True)
            halves.append(largest)
        self.top_power = LOWEST
        for i in T.Parallel(self.rows):
            self.block_max[i] = T.reinterpret(T.max(halves[0][i], halves[1][i]), T.float32)
            self.top_power = T.max(self.top_power, T.fma(self.block_max[i], self.scale_log2, self.offset[i]))

    def must_rescale(self, is_forced: T.Bool) -> T.Bool:
        """One vote, since every step waits for it. It errs toward yes, by more than `top_power` can be off."""
        return T.warp_any((self.top_power > self.bias + self.slack - 2**-10) | self.needs_true_max | is_forced)

    def find_max(self, acc_s: T.RegisterTile) -> None:
        """In place of a glance, for scores that have changed since, or if `needs_true_max`."""
        T.reduce_max(acc_s, self.block_max, partial=True)

    @T.macro
    def rescale(self, acc_s: T.RegisterTile, acc_o: T.RegisterTile) -> None:
        """Moves the maxima that lag. `acc_o`, the sum of weighted values so far, follows them."""
        alpha, is_odd = T.alloc_fragment(self.rows, T.float32), T.alloc_var(T.bool)
        T.merge_partials(self.block_max, "max")
        for i in T.Parallel(self.rows):
            new_max = self.block_max[i] if self._lag(i, self.block_max[i]) > self.slack else self.row_max[i]
            alpha[i] = self.weight(self.row_max[i], new_max)
            self.row_max[i], self.row_sum[i] = new_max, T.rounded_mul(self.row_sum[i], alpha[i])
            self.offset[i] = T.fma(-new_max, self.scale_log2, self.bias)
            is_odd |= (self._lag(i, T.float32(0)) > self.slack) | self._is_huge(i)
        self.needs_true_max = T.warp_any(is_odd)
        if self.needs_true_max:
            self._subtract_huge_maxima(acc_s)
        for i, j in T.Parallel(*acc_o.shape):
            acc_o[i, j] *= alpha[i]

    @T.macro
    def _subtract_huge_maxima(self, acc_s: T.RegisterTile) -> None:
        """They would lose digits in the exponent's fused multiply-add. A row that has seen no key has one too."""
        subtracted, has_huge = T.alloc_fragment(self.rows, T.float32), T.alloc_var(T.bool)
        for i in T.Parallel(self.rows):
            subtracted[i] = self.row_max[i] if self._is_huge(i) else 0.0
            self.offset[i] = self.bias if self._is_huge(i) else self.offset[i]
            has_huge |= self._is_huge(i)
        if T.warp_any(has_huge):
            for i, j in T.Parallel(*acc_s.shape):
                acc_s[i, j] -= subtracted[i]

    @T.macro
    def exponentiate(self, acc_s: T.RegisterTile, p: T.RegisterTile, keeps: Keeps | None = None) -> None:
        """A weight that dropout does not keep still counts in the sum."""
        self._weigh(acc_s, 0, p, self.row_sum, keeps)

    @T.macro
    def exponentiate_early(self, acc_s: T.RegisterTile) -> None:
        """The first columns, in the hope that nothing must be rescaled. Like a glance, it changes no state."""
        T.copy(self.row_sum, self.early_sum)
        self._weigh(acc_s[:, : self.early_p.shape[1]], 0, self.early_p, self.early_sum)

    @T.macro
    def exponentiate_rest(self, acc_s: T.RegisterTile, p: T.RegisterTile) -> None:
        """If that hope was right. The bits are those of `exponentiate`."""
        T.copy(self.early_sum, self.row_sum)
        T.copy(self.early_p, p[:, : self.early_p.shape[1]])
        self._weigh(acc_s, self.early_p.shape[1], p, self.row_sum)

    @T.macro
    def _weigh(
        self, acc_s: T.Tile, first: int, p: T.RegisterTile, row_sum: T.RegisterTile, keeps: Keeps | None = None
    ) -> None:
        """The columns from `first` on."""
        powers = T.alloc_fragment((self.rows, acc_s.shape[1] - first), T.float32)
        for i, j in T.Parallel(*powers.shape):
            powers[i, j] = T.exp2(T.fma(acc_s[i, first + j], self.scale_log2, self.offset[i]))
        T.reduce_sum(powers, row_sum, clear=False, partial=True)
        for i, slot in T.Parallel(*powers.shape):
            power = powers[i, T.row_in_slot(slot) if self.is_fp8 else slot]
            p[i, first + slot] = power if keeps is None or keeps(i, first + slot) else 0.0

    def _lag(self, i: T.Int, score: T.Expr) -> T.Expr:
        return T.rounded_mul(score - self.row_max[i], self.scale_log2)

    def _is_huge(self, i: T.Int) -> T.Expr:
        return T.rounded_mul(T.abs(self.row_max[i]), self.scale_log2) >= FUSABLE

    def weight(self, score: T.Expr, row_max: T.Expr) -> T.Expr:
        return T.exp2((score - row_max) * self.scale_log2)

    def finalize(self) -> None:
        """Ends the steps: `row_sum` becomes the whole row's."""
        T.merge_partials(self.row_sum)

    @T.macro
    def combine(self, other: Partial) -> tuple[T.RegisterTile, T.RegisterTile]:
        """Takes in other keys. Returns the factors for our sum of weighted values, and for theirs."""
        ours, theirs = T.alloc_fragment(self.rows, T.float32), T.alloc_fragment(self.rows, T.float32)
        for i in T.Parallel(self.rows):
            joint = T.max(self.row_max[i], other.row_max[i])
            ours[i], theirs[i] = self.weight(self.row_max[i], joint), self.weight(other.row_max[i], joint)
            self.row_max[i], self.row_sum[i] = joint, self.row_sum[i] * ours[i] + other.row_sum[i] * theirs[i]
        return ours, theirs


@T.macro
def normalizer(
    row_max: T.Expr, row_sum: T.Expr, scale: T.Float, bias: int, sink: T.Float | None = None
) -> tuple[T.Float, T.Expr]:
    """For a finalized row: the factor for its sum of weighted values, and its log-sum-exp.

    A score at `row_max` weighs 2**bias. `sink` is one more scaled score, which has no value. A row without keys gives
    0 and -inf.
    """
    peak = T.max(row_max * scale, LOWEST)
    alpha, total = T.float32(1), row_sum
    if sink is not None:
        joint = T.max(peak, sink)
        alpha = T.exp2((peak - joint) * LOG2_E)
        peak, total = joint, total * alpha + (1.0 if sink == joint else T.exp2((sink - joint) * LOG2_E)) * 2**bias
    factor = 0.0 if total == 0 else alpha * T.fast_rcp(total)
    return factor, peak + (T.fast_log2(total) - bias) * (1 / LOG2_E)
