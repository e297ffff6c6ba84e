"""The values that programs compute on, and the arguments that a program's `ARGUMENTS` table describes."""

import math
import zlib
from functools import cache

import numpy as np
from reference import DTYPES


@cache
def extremes(dtype):
    """The values of a type at which arithmetic tends to go wrong."""
    if not dtype.is_float:
        powers = [2**bits + step for bits in (7, 8, 11, 15, 16, 24, 31, 32, 53, 63) for step in (-1, 0, 1)]
        limits = [dtype.min, dtype.min + 1, dtype.max - 1, dtype.max, dtype.max // 2, dtype.max // 3]
        numbers = [0, 1, 2, 3, *limits, *powers]
        return sorted({x for number in numbers for x in (number, -number) if dtype.min <= x <= dtype.max}, key=abs)
    smallest, after_one = 2.0**dtype.smallest_exponent, 1 + dtype.ulp(1)
    near_integers = [0.5, 1.5, 2.5, 127.5, 255.5, 2049, 65519, 65520, 2.0**24 + 2, 2.0**31, 2.0**32, 2.0**63]
    numbers = [0.0, 1.0, 3.0, 0.1, 6.28125, 1000, 1e8, *near_integers, after_one, 1 + 2.0**-8 + 2.0**-30]
    numbers += [smallest, smallest * 2 ** (dtype.precision - 1), dtype.max, math.sqrt(dtype.max), math.inf]
    return [dtype.round(sign * number) for number in numbers for sign in (1, -1)] + [math.nan] * 2


def _values(kind, dtype, count, random):
    if kind == "zero":
        return [0] * count
    if kind == "flags":
        return random.integers(0, 4, count).tolist()
    low = -3 if dtype.is_float or dtype.signed else 0
    small = random.integers(low, min(dtype.max, 3) + 1, count).tolist()
    if kind == "small":
        return small
    if dtype.is_float:
        ordinary = [dtype.round(x) for x in (random.normal(size=count) * 4.0 ** random.integers(-1, 5, count)).tolist()]
    else:
        shifts = random.integers(0, dtype.bits, count).tolist()
        ordinary = [dtype.wrap(int.from_bytes(random.bytes(8))) >> shift for shift in shifts]
    extreme = [extremes(dtype)[at] for at in random.integers(0, len(extremes(dtype)), count)]
    columns = zip(small, ordinary, extreme, extreme, strict=True)
    return [column[at] for column, at in zip(columns, random.integers(0, 4, count), strict=True)]


def make_arguments(table, seed):
    """An entry is a number, the name of an earlier tensor to pass again, or `(dtype, shape, values, "r" or "w")`.

    The values are "zero", "flags" (0 to 3), "small" (-3 to 3), "extreme", or a list.
    """
    arguments = {}
    for name, entry in table.items():
        if not isinstance(entry, tuple):
            arguments[name] = arguments[entry] if isinstance(entry, str) else entry
            continue
        dtype_name, shape, values, mode = entry
        dtype = DTYPES[dtype_name]
        if isinstance(values, str):
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            values = _values(values, dtype, math.prod(shape), random)
        arguments[name] = np.array(values, np.float64 if dtype.is_float else dtype.numpy).astype(dtype.numpy)
        arguments[name] = arguments[name].reshape(shape)
        arguments[name].flags.writeable = mode == "w"
    return arguments
