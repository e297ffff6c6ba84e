"""Global memory that a call allocates for itself, and the barrier among the grid that rests on some."""

import math
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer
from tilewright._ir.dtypes import int32, int64
from tilewright._ir.expr import expand
from tilewright._ir.program import Pointer, Size, Workspace
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Break, Loop, Sync
from tilewright.language._atomics import atomic_add, atomic_load
from tilewright.language._barriers import sync_threads
from tilewright.language._program import TensorType
from tilewright.language._scopes import UNNAMED, current
from tilewright.language._threads import elect


def _workspace(shape: Any, dtype: Any, name: str, is_zeroed: bool) -> Buffer:
    trace = current()
    program = trace.launches[0] if trace.launches else trace.program
    sizes = [expand(arith.lift(size)) for size in TensorType.of(shape, None, dtype).shape]
    if not all(size.pure and all(isinstance(x, Size) or x in set(program.params) for x in size.free) for size in sizes):
        raise KernelError("the sizes of a global workspace must follow from the parameters' sizes and values")
    if (kind := TensorType.of(sizes, None, dtype)).dtype.bits == 4:
        raise KernelError("a global workspace cannot hold a 4-bit type; allocate bytes, and use T.view")
    pointer = Pointer(f"workspace {len(program.workspaces)}", int64, multiple=16)
    program.workspaces.append(Workspace(pointer, kind.at(pointer, name), is_zeroed))
    trace.visible.add(pointer)
    return program.workspaces[-1].tensor


def alloc_global(shape: Any, dtype: Any = "float32", scope: str = "global") -> Buffer:
    """An unwritten global tensor that lasts for one call, through all its launches."""
    if scope != "global":
        raise KernelError(f"this allocates global memory; for {scope!r} use T.alloc_shared or T.alloc_local")
    return _workspace(shape, dtype, UNNAMED, is_zeroed=False)


def sync_grid() -> None:
    """A barrier among all the threads of the grid, whose blocks must all fit on the GPU at once."""
    trace = current()
    builder.emit(Sync(whole_block=True))
    if not trace.program.is_cooperative:
        trace.program.is_cooperative = True
        trace.extras["arrivals"] = _workspace(1, int32, "grid_arrivals", is_zeroed=True)
    arrivals, blocks = trace.extras["arrivals"], arith.cast(math.prod(trace.program.grid), int32)
    with builder.when(elect()):
        earlier = atomic_add(arrivals[0], 1, "release", return_prev=True)
        wanted = builder.let((earlier // blocks + 1) * blocks, "wanted")
        with builder.inside(Loop()), builder.when(atomic_load(arrivals[0]) >= wanted):
            builder.emit(Break())
    sync_threads()
