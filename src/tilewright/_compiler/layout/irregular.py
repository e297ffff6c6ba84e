"""Carries a layout through indices that are any functions of a loop's variables, by trying their values."""

import math
from typing import Any

import numpy as np

from tilewright._compiler.analysis.accesses import Access
from tilewright._ir.expr import evaluate, expand
from tilewright._ir.layout_fitting import fitted_layout
from tilewright._ir.layouts import Layout
from tilewright._ir.statements import Parallel


def _elements(loop: Parallel, access: Access, iterations: Any) -> list[np.ndarray] | None:
    indices = [expand(index) for index in access.indices]
    if not all(index.pure and index.free <= set(loop.vars) for index in indices):
        return None
    with np.errstate(all="ignore"):
        return [evaluate(index, dict(zip(loop.vars, iterations, strict=True))) + 0 * iterations[0] for index in indices]


def _samples(layout: Layout) -> list[list[np.ndarray]]:
    """The coordinates of each thread's first element, and of each of the first thread's."""
    threads, registers = np.arange(layout.threads, dtype=np.int32), np.arange(layout.registers, dtype=np.int32)
    return [layout.coordinates(threads, 0 * threads), layout.coordinates(0 * registers, registers)]


def layout_of_fragment(loop: Parallel, access: Access) -> Layout | None:
    """One in which each thread holds what its iterations touch."""
    assert loop.layout
    by_thread, by_register = (_elements(loop, access, iterations) for iterations in _samples(loop.layout))
    return fitted_layout(access.buffer.shape, by_thread, by_register) if by_thread and by_register else None


def layout_of_loop(loop: Parallel, access: Access, held: Layout) -> Layout | None:
    """If each iteration touches an element of its own: one in which that element's holders run it."""
    size = math.prod(held.shape)
    if math.prod(loop.extents) != size or size * held.copies != held.threads * held.registers or any(held.origin):
        return None
    if (elements := _elements(loop, access, np.indices(loop.extents, np.int32).reshape(len(loop.vars), -1))) is None:
        return None
    iteration_of = np.zeros(held.shape, np.int64)
    iteration_of.flat[np.ravel_multi_index(elements, held.shape, mode="clip")] = np.arange(size)
    by_thread, by_register = (np.unravel_index(iteration_of[tuple(at)], loop.extents) for at in _samples(held))
    return fitted_layout(loop.extents, by_thread, by_register)
