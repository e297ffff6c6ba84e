"""Loops: run-time ones, parallel ones, and ones that unroll while the kernel is traced."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.dtypes import int32, int64
from tilewright._ir.expr import Expr, Var, constant
from tilewright._ir.source import KernelError
from tilewright._ir.statements import For
from tilewright._ir.statements import Parallel as ParallelLoop
from tilewright.language._scopes import UNNAMED, current


class RunTimeLoop:
    """Its body is traced once."""

    can_exit = True

    def traced(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise KernelError("a run-time loop needs a `for` statement in a @T.prim_func or a @T.macro")


@dataclass
class _Serial(RunTimeLoop):
    bounds: tuple[Any, ...]
    unroll: bool | None = None
    stages: int = 0
    hoist: bool = True

    @contextmanager
    def traced(self) -> Iterator[Expr]:
        if not 1 <= len(self.bounds) <= 3:
            raise KernelError("a loop takes ([start,] stop[, step])")
        bounds = [arith.lift(x) for x in ((0, *self.bounds, 1) if len(self.bounds) == 1 else (*self.bounds, 1))[:3]]
        if any(bound.dtype.is_float for bound in bounds) or constant(bounds[2]) == 0:
            raise KernelError("a loop's bounds must be integers, and its step cannot be zero")
        dtype = int64 if any(bound.dtype.bits == 64 or bound.hi > int32.limits[1] for bound in bounds) else int32
        start, stop, step = (arith.cast(bound, dtype) for bound in bounds)
        start, stop, step = (x if x.pure else builder.let(x, "bound") for x in (start, stop, step))
        low = start.lo if step.lo >= 0 else min(start.lo, stop.lo + 1)
        high = start.hi if step.hi <= 0 else max(start.hi * (step.lo < 0), stop.hi - 1, low)
        var = Var(UNNAMED, dtype, (low, max(low, high)), (start + step * Var("turn", dtype)).multiple)
        loop, trace = builder.emit(For(var, start, stop, step, self.unroll, self.stages, self.hoist)), current()
        with trace.scope(loop.body, repeats=True):
            trace.declare(var)
            yield var


@dataclass
class _Parallel(RunTimeLoop):
    extents: tuple[Any, ...]
    can_exit = False

    @contextmanager
    def traced(self) -> Iterator[Any]:
        extents = tuple(extent for value in self.extents if (extent := constant(arith.lift(value))) is not None)
        if not extents or len(extents) < len(self.extents) or min(extents) < 1:
            raise KernelError("the extents of T.Parallel must be positive and known at build time")
        variables, trace = tuple(Var(UNNAMED, int32, (0, extent - 1)) for extent in extents), current()
        with trace.scope(builder.emit(ParallelLoop(variables, extents)).body, repeats=True):
            trace.declare(*variables)
            yield variables if len(variables) > 1 else variables[0]


def serial(*bounds: Any, unroll: bool | None = None, hoist: bool = True) -> RunTimeLoop:
    """A run-time loop over `range(*bounds)`. `unroll=False` keeps NVRTC from unrolling it.

    NVRTC works out a thread's addresses before the loop, and keeps them in registers. Where those are scarce,
    `hoist=False` makes each turn work them out anew.
    """
    return _Serial(bounds, unroll, hoist=hoist)


def unroll(*bounds: Any) -> RunTimeLoop:
    """A run-time loop that NVRTC is asked to unroll."""
    return _Serial(bounds, True)


def Pipelined(*bounds: Any, num_stages: int = 0) -> RunTimeLoop:
    """A serial loop that may prefetch. Its result never depends on `num_stages`."""
    return _Serial(bounds, stages=num_stages)


def Parallel(*extents: Any) -> RunTimeLoop:
    """Runs every index tuple once, in any order, over the threads that reach it."""
    return _Parallel(extents)


def static_range(*bounds: int) -> list[int]:
    """Python's `range`, unrolled while the kernel is traced."""
    return list(range(*bounds))
