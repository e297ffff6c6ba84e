"""Appends statements to the block that is open, for the tracer and for the compiler's passes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tilewright._ir import arith
from tilewright._ir.buffers import Gather, Load, Region
from tilewright._ir.dtypes import DType, boolean, int32
from tilewright._ir.expr import Const, Expr, Mutable, Var
from tilewright._ir.instructions.base import Instruction
from tilewright._ir.overloads import overloads
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assign, Call, Compound, Each, Fill, If, Let, Run, Stmt, Store
from tilewright._ir.tracer import NO_TRACER, Tracer, traced_by

S = TypeVar("S", bound=Stmt)
C = TypeVar("C", bound=Compound)


class _State(threading.local):
    def __init__(self) -> None:
        self.blocks: list[list[Stmt]] = []
        self.stamps: list[Callable[[Stmt], None]] = []


_state = _State()


@contextmanager
def into(block: list[Stmt]) -> Iterator[list[Stmt]]:
    _state.blocks.append(block)
    try:
        yield block
    finally:
        if _state.blocks and _state.blocks[-1] is block:
            _state.blocks.pop()


@contextmanager
def stamping(stamp: Callable[[Stmt], None], tracer: Tracer = NO_TRACER) -> Iterator[None]:
    """Pass each new statement to `stamp`, which gives it its source line."""
    depth = len(_state.blocks)
    _state.stamps.append(stamp)
    try:
        with traced_by(tracer):
            yield
    finally:
        _state.stamps.pop()
        del _state.blocks[depth:]  # an error may leave a generator's blocks open


@contextmanager
def standing_for(origin: Stmt) -> Iterator[None]:
    """New statements and errors take the line and the thread set of `origin`."""

    def stamp(stmt: Stmt) -> None:
        stmt.site, stmt.threads = origin.site, origin.threads

    try:
        with stamping(stamp):
            yield
    except KernelError as error:
        error.site = error.site or origin.site
        raise
    except Exception as error:
        raise KernelError(f"the compiler cannot handle this ({error!r}); please report it", origin.site) from error


def rewritten(block: list[Stmt], rewrite: Callable[[Stmt], object]) -> list[Stmt]:
    """What `rewrite` emits for the block's statements."""
    with into([]) as result:
        for stmt in block:
            with standing_for(stmt):
                rewrite(stmt)
    return result


def expanded(block: list[Stmt], kind: Any, expand: Callable[[Any], object]) -> list[Stmt]:
    """The block with each statement of this kind, at any depth, replaced by what `expand` emits for it."""
    with into([]) as result:
        for stmt in block:
            if isinstance(stmt, kind):
                with standing_for(stmt):
                    expand(stmt)
            else:
                result.append(stmt)
                for inner in stmt.blocks:
                    inner[:] = expanded(inner, kind, expand)
    return result


def open_block() -> list[Stmt]:
    return _state.blocks[-1]


def open_blocks() -> list[list[Stmt]]:
    """From the outermost one."""
    return list(_state.blocks)


def emit(stmt: S) -> S:
    if not _state.blocks:
        raise KernelError("this works only while a kernel is traced, inside a @T.prim_func")
    if stmt.site is None:
        _state.stamps[-1](stmt)
    _state.blocks[-1].append(stmt)
    return stmt


@contextmanager
def inside(stmt: C) -> Iterator[C]:
    with into(emit(stmt).body):
        yield stmt


@contextmanager
def when(condition: Any) -> Iterator[None]:
    test = arith.cast(condition, boolean)
    if isinstance(test, Const):
        with into(_state.blocks[-1] if test.value else []):
            yield
    else:
        with inside(If(test)):
            yield


@contextmanager
def each(count: int, name: str = "i") -> Iterator[Expr]:
    if count == 1:
        yield arith.lift(0)
    else:
        with inside(Each(Var(name, int32, (0, count - 1)), count)) as loop:
            yield loop.var


def let(value: Expr, name: str) -> Expr:
    """The value as it is now, under a name."""
    if isinstance(value, Const) or (isinstance(value, Var) and value.pure):
        return value
    return emit(Let(Var.standing_for(value, name), value)).var


def variable(value: Expr, name: str) -> Mutable:
    return emit(Assign(Mutable(name, value.dtype), value, declares=True)).var


def call(instruction: Instruction, *args: Any) -> None:
    emit(Call(instruction, _operands(args)))


def compute(instruction: Instruction, dtype: DType, *args: Any) -> Var:
    """Call an instruction that has one result."""
    return emit(Call(instruction, _operands(args), (Var("result", dtype),))).results[0]


def _operands(args: tuple[Any, ...]) -> tuple[Expr | Run, ...]:
    return tuple(arg if isinstance(arg, Run) else arith.lift(arg) for arg in args)


@overloads.provide
def store(target: Load | Region, value: Any) -> None:
    if isinstance(value, Region | Gather):
        raise KernelError("a region cannot be assigned; use T.copy")
    if isinstance(target, Region):
        emit(Fill(target, arith.cast(value, target.dtype)))
    else:
        emit(Store(target.buffer, target.args, arith.cast(value, target.dtype)))
