"""What rewritten Python calls: each method gives one construct its build-time or its run-time meaning."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Region
from tilewright._ir.dtypes import boolean
from tilewright._ir.expr import Const, Expr, Mutable, Var
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assert, Assign, Break, Continue, If, Loop, Stmt
from tilewright.language._loops import RunTimeLoop, serial
from tilewright.language._scopes import UNNAMED, Scope, current


class Variable(Mutable):
    """What `T.alloc_var` returns. It also answers to `[0]`."""

    def set(self, value: Any) -> None:
        if value is not self:
            builder.emit(Assign(self, arith.cast(value, self.dtype)))

    def __getitem__(self, index: int) -> Variable:
        if index != 0:
            raise KernelError(f"the variable `{self.name}` has only the index 0")
        return self

    def __setitem__(self, index: int, value: Any) -> None:
        self[index].set(value)

    def __iadd__(self, value: Any) -> Variable:  # so that `+=` also stores in code that is not rewritten
        self.set(self + value)
        return self


def _is_run_time(value: Any) -> bool:
    return isinstance(value, Expr) and not isinstance(value, Const)


def capture(value: Any, name: str) -> Any:
    """The value as it is now: later stores do not change it. What has no name yet takes this one."""
    if isinstance(value, Buffer | Var) and value.name == UNNAMED:
        value.name = name
        if isinstance(value, Buffer) and isinstance(value.address, Var) and value.address.name == UNNAMED:
            value.address.name = name
        return value
    if isinstance(value, Expr):
        return builder.let(value, name)
    if isinstance(value, Region):
        starts, extents = (tuple(_frozen(x, name) for x in part) for part in (value.starts, value.extents))
        return replace(value, starts=starts, extents=extents)
    if hasattr(type(value), "captured"):
        return value.captured(name)
    if isinstance(value, tuple):
        names = getattr(value, "_fields", [name] * len(value))
        items = [capture(item, item_name) for item, item_name in zip(value, names, strict=True)]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    elif type(value) is list and not any(isinstance(item, Variable) and item.name != UNNAMED for item in value):
        value[:] = [capture(item, name) for item in value]
    return value


def _frozen(value: Any, name: str) -> Any:
    return builder.let(value, name) if isinstance(value, Expr) and not value.pure else value


@dataclass
class _Binding:
    value: Any
    scope: Scope
    earlier: _Binding | None
    is_reference: bool = False
    read_in: set[Scope] = field(default_factory=set)  # the loops, entered since, that have read it


def _carried(name: str, how: str) -> KernelError:
    return KernelError(f"`{name}` is rebound {how}, which happens only once, at build time; make it a T.alloc_var")


class Frame:
    """One call of a rewritten function."""

    def __init__(self) -> None:
        self.trace = current()
        self.home = self.trace.scopes[-1]
        self.bindings: dict[str, _Binding] = {}
        self.loops: list[tuple[bool, Scope | None]] = []  # whether each can be left at run time; else, where it stands

    # Names

    def _binding(self, name: str) -> _Binding | None:
        """The latest binding on this path: those on the other side of an open branch do not count."""
        binding, passed_over = self.bindings.get(name), [scope.alternative for scope in self.trace.scopes]
        while binding and any(side and side.holds(binding.scope) for side in passed_over):
            binding = binding.earlier
        return binding

    def load(self, name: str, value: Any) -> Any:
        if (binding := self._binding(name)) is None:
            return value
        if binding.scope.is_open:
            inner = self.trace.scopes[self.trace.scopes.index(binding.scope) + 1 :]
            binding.read_in.update(scope for scope in inner if scope.repeats)
        elif binding.earlier and binding.earlier.value is not binding.value:
            raise _carried(name, "inside a run-time block and used after it")
        return binding.value

    def bind(self, name: str, value: Any, declares: bool = False) -> Any:
        earlier = self._binding(name)
        if earlier and earlier.scope.is_open:
            if not declares and _stores_into(earlier.value, value):
                earlier.value.set(value)
                return earlier.value
            if not declares and earlier.is_reference:
                builder.store(earlier.value, value)
                return earlier.value
            if any(loop.is_open for loop in earlier.read_in):
                raise _carried(name, "in a run-time loop that has already read it")
        value = capture(value, name)
        self.bindings[name] = _Binding(value, self.trace.scopes[-1], self.bindings.get(name))
        return value

    def parameter(self, name: str, value: Any, by_reference: bool) -> Any:
        if not by_reference and not isinstance(value, tuple | list):
            return self.bind(name, value)
        self.bindings[name] = _Binding(value, self.home, None, is_reference=isinstance(value, Load))
        return value

    @staticmethod
    def snapshot(values: Iterable[Any]) -> tuple[Any, ...]:
        """The right side of a multiple assignment, read before any target changes."""
        values = [values] if isinstance(values, Expr) else values  # `as (bx,)`, where there is one index
        return tuple(x if getattr(x, "name", None) == UNNAMED else _frozen(x, "value") for x in values)

    def _check_python_state(self, owner: Any, key: Any, old: Any) -> None:
        """Python objects hold build-time state, so a run-time block cannot change their numbers."""
        here, homes = self.trace.scopes[-1], self.trace.homes
        _, home = homes.setdefault((id(owner), key), (owner, here if old is None else self.trace.scopes[0]))
        if arith.is_scalar(old) and home is not here and here is not self.trace.kernel_scope:
            raise _carried(str(key), "inside a run-time block")

    def set_attribute(self, value: Any, owner: Any, name: str) -> None:
        old: Any = getattr(owner, name, None)
        if _stores_into(old, value):
            old.set(value)
        else:
            self._check_python_state(owner, name, old)
            setattr(owner, name, capture(value, name))

    def set_item(self, value: Any, owner: Any, key: Any) -> None:
        if not isinstance(owner, list | dict) or isinstance(key, slice):
            owner[key] = value
        elif _stores_into(old := owner.get(key) if isinstance(owner, dict) else owner[key], value):
            old.set(value)  # type: ignore[union-attr]
        else:
            self._check_python_state(owner, key, old)
            owner[key] = capture(value, "item")

    @staticmethod
    def augmented(op: str, old: Any, value: Any) -> Any:
        return getattr(operator, f"__{op}__" if isinstance(old, Expr) else f"__i{op}__")(old, value)

    class _Keys:
        def __getitem__(self, key: Any) -> Any:
            return key

    keys = _Keys()

    # Expressions

    def choose(self, test: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not _is_run_time(test):
            return chosen() if test else otherwise()
        branch, values = If(arith.cast(test, boolean)), []
        for block, side in zip(branch.blocks, (chosen, otherwise), strict=True):
            with self.trace.scope(block):
                values.append(arith.lift(side()))
        if not any(branch.blocks):
            return arith.select(test, *values)
        result = builder.variable(arith.cast(0, arith.common_type(values[0].dtype, values[1].dtype)), "chosen")
        for block, value in zip(builder.emit(branch).blocks, values, strict=True):
            block.append(Assign(result, arith.cast(value, result.dtype), site=branch.site))
        return builder.let(result, "chosen")

    def logical(self, op: str, left: Any, right: Callable[[], Any]) -> Any:
        if not _is_run_time(left):
            return right() if bool(left) == (op == "and") else left
        sides = (lambda: arith.cast(right(), boolean)), lambda: op == "or"
        result = self.choose(left, *sides[:: 1 if op == "and" else -1])
        if getattr(result, "op", None) == "select":
            return arith.binary(op, left, result.args[1 if op == "and" else 2])
        return result

    @staticmethod
    def negate(value: Any) -> Any:
        return arith.unary("not", value) if _is_run_time(value) else not value

    # Statements

    def branch(self, test: Any) -> _Branch:
        return _Branch(self, test)

    @staticmethod
    def range(function: Any, *args: Any) -> Any:
        return serial(*args) if function is builtins.range else function(*args)

    @contextmanager
    def loop(self, items: Any) -> Iterator[Iterable[Any]]:
        with ExitStack() as stack:
            run_time = isinstance(items, RunTimeLoop)
            turns = [stack.enter_context(items.traced())] if run_time else items
            self.loops.append((items.can_exit, None) if run_time else (False, self.trace.scopes[-1]))
            stack.callback(self.loops.pop)
            yield turns

    def repeat(self, test: Callable[[], Any], always: bool) -> Iterator[None]:
        """The turns of a `while`: unrolled as long as its test is a Python value. `while True` is a run-time loop."""
        while not always:
            with self.trace.scope([]):
                condition = test()
            if _is_run_time(condition):
                break
            if not condition:
                return
            with self.loop([None]) as turns:
                yield from turns
        with self.trace.scope(builder.emit(Loop()).body, repeats=True):
            with builder.when(self.negate(test())):
                builder.emit(Break())
            self.loops.append((True, None))
            yield None
            self.loops.pop()

    def exits(self, keyword: str) -> bool:
        """Whether Python itself should break or continue."""
        run_time, body = self.loops[-1]
        if run_time:
            stmt: Stmt = Break() if keyword == "break" else Continue()
            builder.emit(stmt)
        elif body is not self.trace.scopes[-1]:
            raise KernelError(f"`{keyword}` cannot leave this kind of loop at run time; use `range`")
        return not run_time

    def returned(self, value: Any) -> Any:
        if self.trace.scopes[-1] is not self.home:
            raise KernelError("`return` cannot stand inside a run-time block")
        return capture(value, "result") if isinstance(value, Expr | Region | tuple) and not _is_fresh(value) else value

    def annotated(self, name: str, value: Any, kind: Callable[[], Any]) -> Any:
        """`name: kind` in the body, where `name` is a parameter."""
        declared = self.trace.eager.annotate(name, kind(), value) if self.trace.eager else value
        return value if declared is value else self.bind(name, declared, declares=True)

    def check(self, test: Any, message: Callable[[], Any]) -> None:
        if self.trace.is_survey:
            return
        if _is_run_time(test):
            builder.emit(Assert(arith.cast(test, boolean), str(message())))
        elif not test:
            raise AssertionError(message())

    @staticmethod
    def refuse(message: str) -> None:
        raise KernelError(message)


def _is_fresh(value: Any) -> bool:
    return isinstance(value, Variable) and value.name == UNNAMED


def _stores_into(old: Any, value: Any) -> bool:
    return isinstance(old, Variable) and not _is_fresh(value) and arith.is_scalar(value)


class _Branch:
    def __init__(self, frame: Frame, test: Any) -> None:
        self.trace = frame.trace
        self.first_side: Any = None
        self.stmt = builder.emit(If(arith.cast(test, boolean))) if _is_run_time(test) else None
        self.may_pass = self.stmt is not None or bool(test)
        self.may_fail = self.stmt is not None or not self.may_pass

    @contextmanager
    def passed(self) -> Iterator[None]:
        with self.trace.scope(self.stmt.body) if self.stmt else nullcontext() as self.first_side:
            yield

    def failed(self) -> AbstractContextManager[Any]:
        return self.trace.scope(self.stmt.otherwise, alternative=self.first_side) if self.stmt else nullcontext()
