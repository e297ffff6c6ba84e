"""TVM's spellings of branches and loops, and TileLang's persistent loop."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tilewright import language as T
from tilewright._ir import arith, builder, statements
from tilewright._ir.expr import Const, constant
from tilewright._ir.source import KernelError
from tilewright.language._checks import launch_axis
from tilewright.language._loops import RunTimeLoop
from tilewright.language._scopes import Scope, current


@dataclass
class _Branch:
    condition: T.Expr
    stmt: statements.If | None  # None if the condition is known at build time
    then: Scope | None = None


@contextmanager
def If(condition: Any) -> Iterator[None]:
    """Holds a `with T.Then()`, and perhaps a `with T.Else()`."""
    test = arith.cast(condition, T.bool)
    branches = current().extras.setdefault("branches", [])
    branches.append(_Branch(test, None if isinstance(test, Const) else builder.emit(statements.If(test))))
    yield
    branches.pop()


@contextmanager
def _side(is_then: bool) -> Iterator[None]:
    trace = current()
    if not trace.extras.get("branches"):
        raise KernelError("T.Then and T.Else must stand inside `with T.If(...)`")
    branch = trace.extras["branches"][-1]
    if branch.stmt is None and bool(branch.condition) == is_then:
        yield
        return
    block = [] if branch.stmt is None else branch.stmt.blocks[not is_then]  # Python runs a side that is never taken
    with trace.run_time_block(block, alternative=None if is_then else branch.then) as scope:
        branch.then = scope
        yield


def Then() -> AbstractContextManager[None]:
    return _side(True)


def Else() -> AbstractContextManager[None]:
    return _side(False)


def loop_break() -> None:
    """`break`, out of the innermost run-time loop."""
    blocks = builder.open_blocks()
    around = [stmt for block in blocks for stmt in block[-1:] if any(x is y for x in stmt.blocks for y in blocks)]
    loops = [stmt for stmt in around if isinstance(stmt, statements.For | statements.Loop | statements.Parallel)]
    if not loops or isinstance(loops[-1], statements.Parallel):
        raise KernelError("T.loop_break must stand inside a serial loop")
    builder.emit(statements.Break())


@dataclass
class Persistent(RunTimeLoop):
    """Deals the tiles of `domain` to `wave_size` blocks, of which this is number `index`.

    The tiles come in panels that are `group_size` wide along the last axis.
    """

    domain: Sequence[Any]
    wave_size: Any
    index: Any
    group_size: Any = 8

    @contextmanager
    def traced(self) -> Iterator[Any]:
        *outer, last = self.domain
        width = T.max(1, T.min(self.group_size, last))
        count = T.ceildiv(last, width) * math.prod(outer) * width
        with T.serial(T.ceildiv(count - self.index, self.wave_size)).traced() as wave:
            rest = wave * self.wave_size + self.index
            places: list[T.Expr] = []
            for extent in reversed([*outer, width]):
                places.insert(0, builder.let(rest % extent, "tile"))
                rest //= extent
            column = builder.let(rest * width + places.pop(), "tile")
            with If(constant(arith.lift(last % width)) == 0 or column < last), Then():
                yield (*places, column) if places else column


class _ThreadLoop(RunTimeLoop):
    exits = ()

    def __init__(self, index: T.Expr) -> None:
        self.index = index

    def traced(self) -> AbstractContextManager[T.Expr]:
        return nullcontext(self.index)

    def captured(self, name: str) -> T.Expr:
        """`tx = T.thread_binding(...)`"""
        return builder.let(self.index, name)


def thread_binding(start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None) -> RunTimeLoop:
    """A thread's index on one axis of its block: as a value, or as a loop of which each thread runs one iteration."""
    if stop is None or isinstance(stop, str):
        start, stop, thread = 0, start, stop or thread
    axes = [f"threadIdx.{letter}" for letter in "xyz"]
    if thread not in axes:
        raise KernelError(f"T.thread_binding takes one of {', '.join(axes)}, not {thread!r}; T.Kernel gives the blocks")
    if (int(start), int(stop)) != (0, extent := get_thread_extent(axes.index(thread))):
        raise KernelError(f"{thread} runs from 0 to {extent} in this T.Kernel, and not from {start} to {stop}")
    return _ThreadLoop(T.get_thread_binding(axes.index(thread)))


def get_thread_extent(dim: int = 0) -> int:
    return (*current().program.block_shape, 1, 1)[launch_axis(dim)]


def evaluate(value: Any) -> None:
    """Whatever had an effect has had it by now."""
