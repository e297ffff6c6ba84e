"""Loops: run-time ones, parallel ones, and ones that unroll while the kernel is traced."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.dtypes import int32, int64
from tilewright._ir.expr import Expr, Var, constant
from tilewright._ir.source import KernelError
from tilewright._ir.statements import For
from tilewright._ir.statements import Parallel as ParallelLoop
from tilewright.language._hints import ignore
from tilewright.language._scopes import UNNAMED, current


class RunTimeLoop:
    """Its body is traced once."""

    exits: tuple[str, ...] = "break", "continue"  # the statements that can leave it at run time

    def traced(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def unrolled(self) -> range | None:
        """Its indices, if they are known at build time."""
        return None

    def __iter__(self) -> Iterator[Any]:
        raise KernelError("a run-time loop needs a `for` statement in a @T.prim_func or a @T.macro")


@dataclass
class _Serial(RunTimeLoop):
    bounds: tuple[Any, ...]
    unroll: bool | None = None
    stages: int = 0
    vectorized: bool = False

    def unrolled(self) -> range | None:
        known = [constant(arith.lift(bound)) for bound in self.bounds]
        return None if None in known else range(*known)  # type: ignore[arg-type]

    @contextmanager
    def traced(self) -> Iterator[Expr]:
        bounds = [arith.lift(bound) for bound in self.bounds]
        if any(bound.dtype.is_float for bound in bounds) or constant(bounds[2]) == 0:
            raise KernelError("a loop's bounds must be integers, and its step cannot be zero")
        dtype = int64 if any(bound.dtype.bits == 64 or bound.hi > int32.limits[1] for bound in bounds) else int32
        if _steps_past_int32(*bounds[1:]):
            dtype = int64
        start, stop, step = (arith.cast(bound, dtype) for bound in bounds)
        start, stop, step = (x if x.pure else builder.let(x, "bound") for x in (start, stop, step))
        low = start.lo if step.lo >= 0 else min(start.lo, stop.lo + 1)
        high = start.hi if step.hi <= 0 else max(start.hi if step.lo < 0 else 0, stop.hi - 1, low)
        var = Var(UNNAMED, dtype, (low, max(low, high)), (start + step * Var("iteration", dtype)).multiple)
        loop, trace = builder.emit(For(var, start, stop, step, self.unroll, self.stages, self.vectorized)), current()
        runs_once = len((self.unrolled() or ())[:2]) == 1
        with (trace.scope if runs_once else trace.run_time_block)(loop.body, repeats=True):
            trace.scopes[-1].counter = var if step.lo > 0 else None
            trace.declare(var)
            yield var


def _steps_past_int32(stop: Expr, step: Expr) -> bool:
    """Whether the step after the last iteration may overflow, because the step is huge or the end is known to be."""
    low, high = int32.limits
    size = constant(step)
    if size is None or (constant(stop) is None and abs(size) < 1 << 24):
        return False
    return stop.hi - 1 + size > high if size > 0 else stop.lo + 1 + size < low


@dataclass
class _Nest(RunTimeLoop):
    extents: tuple[Any, ...]

    def indices(self) -> AbstractContextManager[tuple[Expr, ...]]:
        raise NotImplementedError

    @contextmanager
    def traced(self) -> Iterator[Any]:
        with self.indices() as at:
            yield at if len(at) > 1 else at[0]


class _Parallel(_Nest):
    exits = ()

    def indices(self) -> AbstractContextManager[tuple[Expr, ...]]:
        return every_index(self.extents)


@dataclass
class _Grid(_Nest):
    def __post_init__(self) -> None:
        self.exits = RunTimeLoop.exits if len(self.extents) == 1 else ("continue",)

    @contextmanager
    def indices(self) -> Iterator[tuple[Expr, ...]]:
        with ExitStack() as stack:
            yield tuple(stack.enter_context(_Serial((0, extent, 1)).traced()) for extent in self.extents)


@contextmanager
def every_index(shape: Sequence[Any], is_one_operation: bool = False) -> Iterator[tuple[Expr, ...]]:
    """The body of a parallel loop."""
    sizes = [arith.lift(size) for size in shape]
    if not sizes or not all(size.dtype.is_integer for size in sizes):
        raise KernelError(f"the extents of T.Parallel must be integers, not {shape}")
    sizes = [arith.cast(size, int32) if size.dtype.bits < 32 else size for size in sizes]
    extents = tuple(builder.let(size, "extent") if (known := constant(size)) is None else known for size in sizes)
    highest = [arith.lift(extent).hi - 1 for extent in extents]
    kinds = [
        int64 if size.dtype.bits == 64 and last > int32.limits[1] else int32
        for size, last in zip(sizes, highest, strict=True)
    ]
    variables = tuple(Var(UNNAMED, kind, (0, max(last, 0))) for kind, last in zip(kinds, highest, strict=True))
    loop, trace = ParallelLoop(variables, extents, is_one_operation=is_one_operation), current()
    runs_once = all(isinstance(extent, int) and extent == 1 for extent in extents)
    body = builder.emit(loop).body if min(highest) >= 0 else []
    with (trace.scope if runs_once else trace.run_time_block)(body, repeats=True):
        trace.declare(*variables)
        yield variables


def _bounds(start: Any, stop: Any, step: Any, hints: dict[str, Any]) -> tuple[Any, ...]:
    ignore(hints)
    return (*((0, start) if stop is None else (start, stop)), 1 if step is None else step)


def serial(
    start: Any = 0, stop: Any = None, step: Any = None, *, unroll: bool | None = None, **hints: Any
) -> RunTimeLoop:
    """A run-time loop over a `range`. `unroll=False` keeps NVRTC from unrolling it."""
    return _Serial(_bounds(start, stop, step, hints), unroll)


def unroll(start: Any = 0, stop: Any = None, step: Any = None, **hints: Any) -> RunTimeLoop:
    """A run-time loop that NVRTC is asked to unroll."""
    return _Serial(_bounds(start, stop, step, hints), True)


def vectorized(start: Any = 0, stop: Any = None, step: Any = None, **hints: Any) -> RunTimeLoop:
    """Like `unroll`, with wide loads and stores where those give the same result."""
    return _Serial(_bounds(start, stop, step, hints), True, vectorized=True)


def Pipelined(start: Any = 0, stop: Any = None, num_stages: int = 0, **hints: Any) -> RunTimeLoop:
    """A serial loop that may prefetch. Its result never depends on `num_stages`."""
    if int(num_stages) < 0:
        raise KernelError(f"a loop cannot have {num_stages} stages")
    return _Serial(_bounds(start, stop, None, hints), stages=int(num_stages))


def Parallel(*extents: Any, **hints: Any) -> RunTimeLoop:
    """Runs every index tuple once, in any order, over the threads that reach it."""
    ignore(hints)
    return _Parallel(extents)


def grid(*extents: Any) -> _Nest:
    """A nest of serial loops."""
    return _Grid(extents)


def static_range(*bounds: int) -> list[int]:
    """Python's `range`, unrolled while the kernel is traced."""
    return list(range(*bounds))
