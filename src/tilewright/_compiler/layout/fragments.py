"""Finds the register behind an access to a fragment, and proves that the accessing thread holds it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright._compiler.analysis.accesses import Access
from tilewright._ir.buffers import Buffer
from tilewright._ir.expr import Expr, Var, evaluate, expand
from tilewright._ir.layouts import Layout
from tilewright._ir.source import KernelError


class LayoutConflict(KernelError):
    """A thread needs elements of a fragment that other threads hold."""

    def __init__(self, buffer: Buffer, problem: str) -> None:
        super().__init__(f"the fragment `{buffer.name}` {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can leave a process that compiles ahead."""
        return KernelError, (self.message, self.site)


def distributed_axes(layout: Layout) -> set[int]:
    return {digit.axis for digit in layout.thread_digits if digit.axis is not None}


def check_access(access: Access, held: Layout, loop: Layout, variables: Sequence[Var]) -> None:
    """Tries every thread and register of the loop. An element's register must not depend on the thread."""
    indices, spread = [expand(index) for index in access.indices], distributed_axes(held)
    elsewhere = LayoutConflict(
        access.buffer, "is used by threads that do not hold the element; go through shared memory"
    )
    if spread and held.threads != loop.threads:
        raise elsewhere
    if any(not (indices[axis].pure and indices[axis].free <= set(variables)) for axis in spread):
        raise elsewhere
    if not spread and not access.writes:
        return
    if not all(index.pure for index in indices):
        if access.writes and distributed_axes(loop):
            raise elsewhere
        return
    thread, register = np.arange(loop.threads, dtype=np.int32), np.arange(loop.registers, dtype=np.int32)[:, None]
    at = [np.broadcast_to(x, (register.size, thread.size)) for x in loop.coordinates(thread, register)]
    live = np.logical_and.reduce([(x >= 0) & (x < extent) for x, extent in zip(at, loop.shape, strict=True)])
    values = {var: var.dtype.numpy.type(0) for index in indices for var in index.free}
    wanted = [evaluate(index, values | dict(zip(variables, at, strict=True))) + 0 * at[0] for index in indices]
    for axis in spread:
        if ((wanted[axis] < 0) | (wanted[axis] >= held.shape[axis]))[live].any():
            raise LayoutConflict(access.buffer, f"is indexed outside its axis {axis}")
    found = held.coordinates(thread, held.register_of([x[:, :1] for x in wanted]))
    if any((found[axis] != wanted[axis])[live].any() for axis in spread):
        raise elsewhere
    if access.writes:
        element = np.ravel_multi_index(tuple(wanted), held.shape, mode="wrap")
        writers = np.unique((element * loop.threads + thread)[live]).size
        if writers != np.unique(element[live]).size * (held.copies if spread else loop.threads):
            raise LayoutConflict(
                access.buffer, "has copies in several threads, and this would change only some of them"
            )


def register_behind(held: Layout, own: Sequence[Expr], first_thread: Sequence[Expr]) -> Expr:
    """The register for a checked access, from its indices in this thread and in the thread set's first."""
    spread = distributed_axes(held)
    return held.register_of([(first_thread if axis in spread else own)[axis] for axis in range(len(held.shape))])
