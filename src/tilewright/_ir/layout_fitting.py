"""Finds the layout behind a table of who holds what, where there is one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright._ir.layouts import Digit, Layout


def _digits(elements: np.ndarray) -> list[Digit] | None:
    """`elements` has a row of coordinates for each thread, or for each register."""
    digits, weight = [], 1
    while weight < len(elements):
        steps = elements[::weight]
        in_line = np.cumprod((steps == np.arange(len(steps))[:, None] * steps[1]).all(axis=1)).sum()
        extent = max((n for n in range(1, in_line + 1) if len(steps) % n == 0), default=1)
        axes = np.flatnonzero(steps[1]).tolist()
        if extent == 1 or len(axes) > 1:
            return None
        digits.append(Digit(axes[0], int(steps[1][axes[0]]), extent) if axes else Digit(None, 0, extent))
        weight *= extent
    return digits


def _covers(digits: list[Digit], extent: int) -> bool:
    """Whether they name each index of an axis once."""
    reach = 1
    for digit in sorted(digits):
        if digit.stride != reach:
            return False
        reach *= digit.extent
    return reach == extent


def fitted_layout(shape: tuple[int, ...], by_thread: Sequence[Any], by_register: Sequence[Any]) -> Layout | None:
    """From the coordinates of each thread's first element, and of each of the first thread's elements.

    Registers that repeat an element count once. The result is a valid layout, but may differ from the table elsewhere.
    """
    threads, registers = (_digits(np.stack(np.broadcast_arrays(*x), axis=-1)) for x in (by_thread, by_register))
    if threads is None or registers is None:
        return None
    registers = [digit for digit in registers if digit.axis is not None]
    if not all(_covers([x for x in threads + registers if x.axis == axis], n) for axis, n in enumerate(shape)):
        return None
    return Layout(shape, tuple(threads), tuple(registers))


def layout_of_holders(shape: tuple[int, ...], thread: np.ndarray, register: np.ndarray) -> Layout | None:
    """From the one thread and register of each element, in row-major order."""
    threads, registers = int(thread.max()) + 1, int(register.max()) + 1
    if threads * registers != math.prod(shape) or min(thread.min(), register.min()) < 0:
        return None
    table = np.zeros((threads, registers), np.int64)
    table[thread, register] = np.arange(table.size)
    return fitted_layout(shape, np.unravel_index(table[:, 0], shape), np.unravel_index(table[0], shape))
