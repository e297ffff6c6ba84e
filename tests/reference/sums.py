"""Sums whose terms may be added in any order: those of reductions, scans and atomics."""

import math

from reference.scalars import EitherZero, Value, apply, convert, integer, rounded, unknown

_SMALLEST_NORMAL = 2.0**-126  # a float32 atomic flushes what is below this


class Sum:
    """Exact if every order is."""

    def __init__(self, dtype):
        self.dtype, self.count, self.error = dtype, 0, 0.0
        self.positive = self.negative = 0
        self.not_finite = 0.0
        self.quantum = math.inf  # a power of two that divides every term

    def add(self, term):
        converted = convert(term, self.dtype)
        number = converted.number
        self.count += 1
        self.error += converted.error + converted.slack
        if isinstance(term, Value) and term.number != number and self.dtype.is_float:
            self.error += self.dtype.ulp(number)  # it may also be rounded after the sum
        if not math.isfinite(number):
            self.not_finite += number
            return
        if number > 0:
            self.positive += number
        else:
            self.negative += number
        if number and self.dtype.is_float:
            numerator, denominator = number.as_integer_ratio()
            self.quantum = min(self.quantum, (numerator & -numerator) / denominator)

    def total(self):
        if self.error == math.inf:
            return unknown(self.dtype)
        return apply(self._float_total if self.dtype.is_float else self._integer_total, self.dtype)

    def _integer_total(self, dtype):
        integer(self.negative, dtype)
        integer(self.positive, dtype)
        return integer(self.positive + self.negative, dtype)

    def _float_total(self, dtype):
        total, magnitude = self.positive + self.negative, self.positive - self.negative
        if not magnitude <= dtype.max / 2:
            return unknown(dtype)
        if self.not_finite:
            return rounded(self.not_finite, dtype, self.error)
        error = self.error
        if magnitude >= self.quantum * 2**dtype.precision:
            error += self.count * dtype.ulp(2 * magnitude)
        if self.quantum < _SMALLEST_NORMAL:
            error += 2 * self.count * _SMALLEST_NORMAL
        return rounded(total, dtype, error) if error or magnitude else EitherZero(dtype)
