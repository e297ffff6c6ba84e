"""Checks of the arguments that a kernel's author must give at build time."""

import operator
from typing import SupportsIndex

from tilewright._ir.source import KernelError


def integer(value: SupportsIndex, what: str, low: int, high: int | None = None) -> int:
    number = operator.index(value) if isinstance(value, SupportsIndex) else None
    if number is None or number < low or (high is not None and number > high):
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise KernelError(f"{what} must be an integer {limits}, not {value!r}")
    return number


def launch_axis(dim: int) -> int:
    """A negative one counts from z."""
    return integer(dim, "an axis of a grid or a block", -3, 2) % 3


def axis_of(shape: tuple[object, ...], dim: int, kind: str = "tile") -> int:
    """A negative one counts from the last."""
    if not -len(shape) <= dim < len(shape):
        raise KernelError(f"a {kind} of shape {shape} has no axis {dim}")
    return dim % len(shape)
