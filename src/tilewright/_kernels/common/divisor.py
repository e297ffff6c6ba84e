"""Division by a number that the host knows, as a multiplication and a shift. CUTLASS calls it `FastDivmod`."""

from typing import NamedTuple

import tilewright.language as T


class Divisor(NamedTuple):
    value: T.Int
    multiplier: T.Int  # a uint32
    shift: T.Int

    @staticmethod
    def of(value: int) -> "Divisor":
        """Exact for all dividends from 0 to 2**31 - 1."""
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, T.ceildiv(1 << shift, value), shift)

    def quotient(self, dividend: T.Int) -> T.Expr:
        if isinstance(self.value, int) and self.value == 1:
            return T.assume_within(dividend, 0)
        product = T.uint64(T.uint32(dividend)) * T.uint64(self.multiplier)
        return T.assume_within(T.int32(product >> T.uint64(T.assume_within(self.shift, 31, 62))), 0)

    def remainder(self, dividend: T.Int) -> T.Expr:
        return T.assume_within(dividend - self.quotient(dividend) * self.value, 0)


ONE = Divisor.of(1)
