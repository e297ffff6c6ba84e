"""Promises about integers, which let the compiler drop sign fixes and bounds checks."""

import tilewright.language as T


def positive(value: T.Int) -> T.Expr:
    return T.assume_within(value, 1)


def natural(value: T.Int) -> T.Expr:
    return T.assume_within(value, 0)
