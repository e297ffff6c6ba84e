"""Promises about integers, which let the compiler drop sign fixes and bounds checks."""

from typing import TypeVar

import tilewright.language as T

Size = TypeVar("Size", int, T.Expr)  # on the host, or in a kernel


def positive(value: T.Int) -> T.Expr:
    return T.assume_within(value, 1)


def natural(value: T.Int) -> T.Expr:
    return T.assume_within(value, 0)
