"""What is known about an integer operator's result: its bounds and a divisor.

Signed 32- and 64-bit arithmetic is taken not to overflow, as in C. Other integers wrap.
"""

from __future__ import annotations

import math
from typing import Protocol

from tilewright._ir.dtypes import DType
from tilewright._ir.integers import cdiv


class Operand(Protocol):
    dtype: DType
    lo: int
    hi: int
    multiple: int


def bounds(op: str, args: tuple[Operand, ...], dtype: DType) -> tuple[int, int] | None:
    found = _unwrapped_bounds(op, args)
    if found is None or (op == "mul" and dtype in ("int32", "int64")):
        return found
    low, high = dtype.limits
    return found if low <= found[0] and found[1] <= high else None


def _unwrapped_bounds(op: str, args: tuple[Operand, ...]) -> tuple[int, int] | None:
    a, b = args[0], args[-1]
    match op:
        case "cast" | "uniform" if not a.dtype.is_float:
            return a.lo, a.hi
        case "within":
            return max(a.lo, args[1].lo), min(a.hi, b.hi)
        case "add":
            return a.lo + b.lo, a.hi + b.hi
        case "mul":
            corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return min(corners), max(corners)
        case "floordiv" if b.lo >= 0:
            corners = [x // max(y, 1) for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return min(corners), max(corners)
        case "ceildiv" if b.lo >= 0:
            corners = [cdiv(x, max(y, 1)) for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return min(corners), max(corners)
        case "floormod" if b.lo >= 0:
            return 0, max(min(b.hi - 1, a.hi if a.lo >= 0 else b.hi), 0)
        case "shr" if a.lo >= 0 and b.lo >= 0:
            return 0, a.hi >> min(b.lo, 64)
        case "bitand" if a.lo >= 0 or b.lo >= 0:
            return 0, min(x.hi for x in args if x.lo >= 0)
        case "bitor" | "bitxor" if a.lo >= 0 and b.lo >= 0:
            return 0, (1 << max(a.hi, b.hi).bit_length()) - 1
        case "min":
            return min(a.lo, b.lo), min(a.hi, b.hi)
        case "max":
            return max(a.lo, b.lo), max(a.hi, b.hi)
        case "select":
            return min(args[1].lo, b.lo), max(args[1].hi, b.hi)
    return None


def multiple(op: str, args: tuple[Operand, ...]) -> int:
    a, b = args[0], args[-1]
    match op:
        case "uniform" | "within":
            return a.multiple
        case "cast" if a.dtype.is_integer:
            return a.multiple & -a.multiple  # powers of two survive a wrap
        case "mul":
            product = a.multiple * b.multiple
            return product if a.dtype in ("int32", "int64") else product & -product
        case "min" | "max" | "floormod":
            return math.gcd(a.multiple, b.multiple)
        case "select":
            return math.gcd(args[1].multiple, b.multiple)
        case "floordiv" if b.lo == b.hi > 0 and a.multiple % b.lo == 0:
            return a.multiple // b.lo
    return 1
