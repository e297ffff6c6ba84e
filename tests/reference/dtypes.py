"""The dtypes: their ranges, their rounding, and which of two wins."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np


class Undefined(Exception):
    """The program does something whose result the language does not fix."""


class Integer:
    is_float = False

    def __init__(self, name, bits, signed):
        self.name, self.bits, self.signed, self.numpy = name, bits, signed, np.dtype(name)
        self.min = -(2 ** (bits - 1)) if signed else 0
        self.max = self.min + 2**bits - 1

    def wrap(self, number):
        return (number - self.min) % 2**self.bits + self.min


class Float:
    is_float = True

    def __init__(self, name):
        self.name, self.numpy = name, np.dtype(getattr(ml_dtypes, name, name))
        limits = ml_dtypes.finfo(self.numpy)
        self.bits, self.precision, self.max = limits.bits, limits.nmant + 1, float(limits.max)
        self.smallest_exponent = limits.minexp - limits.nmant

    def ulp(self, number):
        exponent = math.frexp(number)[1] - self.precision if number else self.smallest_exponent
        return 2.0 ** max(exponent, self.smallest_exponent)

    def round(self, number):
        """The nearest value to an exact int, float or Fraction, with ties to even. 8-bit floats saturate."""
        try:
            double = float(number)
        except OverflowError:
            double = math.inf if number > 0 else -math.inf
        if self.bits == 64 or math.isnan(double):
            return double
        if abs(double) < 2 * self.max:
            step = self.ulp(double)
            steps = double / step if double == number else Fraction(number) / Fraction(step)
            double = math.copysign(round(steps) * step, double)
        if abs(double) > self.max:
            return math.copysign(self.max if self.bits == 8 else math.inf, double)
        return double


DTYPES = {"bool": Integer("bool", 1, signed=False)}
DTYPES |= {f"int{bits}": Integer(f"int{bits}", bits, signed=True) for bits in (8, 16, 32, 64)}
DTYPES |= {f"uint{bits}": Integer(f"uint{bits}", bits, signed=False) for bits in (8, 16, 32, 64)}
DTYPES |= {name: Float(name) for name in ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")}
BOOL, INT32, INT64, FLOAT32, FLOAT64 = (DTYPES[name] for name in ("bool", "int32", "int64", "float32", "float64"))


def common_type(a, b):
    """A float beats an integer, then the wider type wins, then the unsigned one. Two floats of a width give float32."""
    if a is b:
        return a
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    if a.is_float:
        return FLOAT32
    return b if a.signed else a


def literal_type(number):
    if isinstance(number, bool):
        return BOOL
    if isinstance(number, float):
        return FLOAT32
    for name in ("int32", "int64", "uint64"):
        if DTYPES[name].min <= number <= DTYPES[name].max:
            return DTYPES[name]
    raise Undefined(f"no dtype holds the literal {number}")
