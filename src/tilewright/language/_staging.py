"""What rewritten Python calls: each method gives one construct its build-time or its run-time meaning."""

from __future__ import annotations

import builtins
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Region
from tilewright._ir.dtypes import boolean
from tilewright._ir.expr import Const, Expr, Var
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assert, Break, Continue, If, Loop, Stmt
from tilewright._ir.tracer import active
from tilewright.language import _conditionals, _math
from tilewright.language._conditionals import Lazy, is_run_time
from tilewright.language._containers import WHOLE, Containers
from tilewright.language._loops import RunTimeLoop, serial
from tilewright.language._reads import Variable, VariableReading, destination, referent, without_points
from tilewright.language._scopes import UNNAMED, Scope, current


def capture(value: Any, name: str) -> Any:
    """The value under a name, so that it is worked out once. What has no name yet takes this one."""
    if isinstance(value, Buffer | Var) and value.name == UNNAMED:
        value.name = name
        if isinstance(value, Buffer) and isinstance(value.address, Var) and value.address.name == UNNAMED:
            value.address.name = name
        return value
    if isinstance(value, VariableReading) and value.variable.name == UNNAMED:
        return value  # this may be the first name that a variable in a container gets, and be assigned to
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
    elif type(value) is list and id(value) not in current().containers.homes:
        value[:] = [_capture_entry(item, name, value) for item in value]
    return value


def _capture_entry(item: Any, name: str, holder: list[Any]) -> Any:
    """A new list holds the variables that were allocated in it, and the values of those that it copies from another."""
    if _is_fresh(item):
        item.holder = holder
    elif isinstance(item, Variable | VariableReading):
        return active.tracer.read(item)
    return capture(item, name)


def _frozen(value: Any, name: str) -> Any:
    return builder.let(value, name) if isinstance(value, Expr) and not value.pure else value


@dataclass(eq=False)
class _Binding:
    value: Any
    scope: Scope
    earlier: _Binding | None
    is_reference: bool = False

    def candidates(self) -> Iterator[_Binding]:
        """Those that may hold here, latest first: a block that has ended may not have run."""
        binding: _Binding | None = self
        binders: list[Scope] = []  # the blocks that bind the name whenever they run
        while binding:
            if not any(binder.holds(binding.scope) for binder in binders):
                yield binding
                scope = binding.scope
                while scope.parent and any(binder.alternative is scope for binder in binders):
                    scope = scope.parent
                if scope.is_open:
                    return
                binders.append(scope)
            binding = binding.earlier


def _is_a_change(old: Any, new: Any) -> bool:
    """A number may hide a buffer, since no loop could carry that."""
    return old is not new and not (isinstance(old, Buffer) and isinstance(new, Expr))


def _carried(name: str, how: str) -> KernelError:
    return KernelError(f"`{name}` is rebound {how}, which happens only once, at build time; make it a T.alloc_var")


class Frame:
    """One call of a rewritten function.

    Its inner functions use the names in `shared`, and may assign those in `rebound_unseen`.
    """

    def __init__(self, shared: tuple[str, ...], rebound_unseen: tuple[str, ...]) -> None:
        self.trace = current()
        self.home, self.depth = self.trace.scopes[-1], len(self.trace.containers.blocks)
        self.bindings: dict[str, _Binding] = {}
        self.reads: dict[tuple[str, Scope], set[tuple[_Binding, Scope]]] = {}  # in each loop, of what came from outside
        self.held: dict[str, Any] = {}  # what Python itself holds under each name
        self.loops: list[tuple[tuple[str, ...], Scope | None]] = []  # what leaves each at run time, or its own block
        self.exited: list[int] = []  # for each run-time `break` and `continue` so far, how many loops stood around it
        self.shared, self.rebound_unseen = shared, rebound_unseen
        if shared:
            self.trace.frames.append(self)

    # Names

    def _binding(self, name: str) -> _Binding | None:
        """The latest binding on this path: those on the other side of an open branch do not count."""
        binding, passed_over = self.bindings.get(name), [scope.alternative for scope in self.trace.scopes]
        while binding and any(side and side.holds(binding.scope) for side in passed_over):
            binding = binding.earlier
        return binding

    def load(self, name: str, value: Any) -> Any:
        if name in self.held and value is not self.held[name] and name in self.rebound_unseen:
            self._loaded(name, value)  # what assigned it has most likely read it
            self.bind(name, value)
            self.held[name] = value
        return self._loaded(name, value)

    def _loaded(self, name: str, value: Any) -> Any:
        binding, since = self._binding(name), self.home
        for candidate in binding.candidates() if binding else ():
            if binding and candidate.value is not binding.value:
                raise _carried(name, "inside a run-time block and used after it")
            since = candidate.scope
        if loop := self._loop_since(since):
            if self._is_rebound_beside(name, binding, loop):
                raise _carried(name, "by one side of a branch in a run-time loop and read by another")
            if binding:
                self.reads.setdefault((name, loop), set()).add((binding, self.trace.scopes[-1]))
        if binding is None:
            return value
        return active.tracer.read(binding.value) if binding.is_reference else binding.value

    def _loop_since(self, since: Scope) -> Scope | None:
        """The outermost open loop that does not hold this block."""
        return next((scope for scope in self.trace.scopes if scope.repeats and not scope.holds(since)), None)

    def _sides_passed_in(self, loop: Scope) -> list[Scope]:
        return [side for scope in self.trace.scopes if (side := scope.alternative) and loop.holds(side)]

    def _is_rebound_beside(self, name: str, binding: _Binding | None, loop: Scope) -> bool:
        """Whether an earlier iteration may have rebound it, in a branch that this path has passed over."""
        other = self.bindings.get(name)
        while other and other is not binding:
            sides = (side for side in self._sides_passed_in(loop) if side.holds(other.scope))
            if not binding or (other.value is not binding.value and not all(x.stays_taken(loop) for x in sides)):
                return True
            other = other.earlier
        return False

    def bind(self, name: str, value: Any, declares: bool = False) -> Any:
        self.held[name] = self._bound(name, value, declares)
        return self.held[name]

    def _bound(self, name: str, value: Any, declares: bool) -> Any:
        earlier = self._binding(name)
        if earlier and earlier.scope.is_open:
            if not declares and _stores_into(earlier.value, value):
                earlier.value.set(value)
                return earlier.value
            if not declares and earlier.is_reference:
                builder.store(earlier.value, value)
                return earlier.value
        if any(self._is_read_again(name, value, scope) for scope in self.trace.scopes if (name, scope) in self.reads):
            raise _carried(name, "in a run-time loop that has already read it")
        value = capture(value, name)
        self.trace.containers.meet(value, name)
        self.bindings[name] = _Binding(value, self.trace.scopes[-1], self.bindings.get(name))
        return value

    def _is_read_again(self, name: str, value: Any, loop: Scope) -> bool:
        """Whether the loop may go from here to an earlier line that has read something else."""
        reads = [scope for old, scope in self.reads[name, loop] if _is_a_change(old.value, value)]
        past = (side for side in self._sides_passed_in(loop) if side.stays_skipped(loop))
        return bool(reads) and not any(all(map(side.holds, reads)) for side in past)

    def _owner(self, name: str, value: Any) -> Frame | None:
        """The enclosing function whose name this is, if that is a rewritten one."""
        frames = (frame for frame in reversed(self.trace.frames) if frame is not self and name in frame.shared)
        return next((frame for frame in frames if frame.held.get(name, frame) is value), None)

    def load_outer(self, name: str, value: Any) -> Any:
        if owner := self._owner(name, value):
            return owner.load(name, value)
        self.trace.containers.meet(value, name, self.depth)
        return value

    def load_global(self, name: str, value: Any) -> Any:
        self.trace.containers.meet(value, name, depth=0)
        return value

    def bind_outer(self, name: str, value: Any, old: Any) -> Any:
        """An assignment to a `nonlocal` name."""
        if owner := self._owner(name, old):
            return owner.bind(name, value)
        if _stores_into(old, value):
            old.set(value)
            return old
        return capture(value, name)

    def parameter(self, name: str, value: Any, by_reference: bool) -> Any:
        if not by_reference and not isinstance(value, tuple | list):
            return self.bind(name, builder.let(value, name) if isinstance(value, VariableReading) else value)
        self.held[name] = value = destination(value)
        self.trace.containers.meet(value, name)
        self.bindings[name] = _Binding(value, self.home, None, is_reference=isinstance(value, Load))
        return value

    @staticmethod
    def snapshot(values: Iterable[Any]) -> tuple[Any, ...]:
        """The right side of a multiple assignment, read before any target changes."""
        values = [values] if isinstance(values, Expr) else values  # `as (bx,)`, where there is one index
        return tuple(x if _is_fresh(referent(x)) else _frozen(x, "value") for x in values)

    # Containers

    def read(self, value: Any) -> Any:
        """Every name, attribute and item that the function evaluates passes through here."""
        self.trace.containers.read_whole(value)
        return _as_of_now(value)

    def handed_on(self, value: Any) -> Any:
        """Like `read`, for what only goes to another name or to a function."""
        self.trace.containers.hand_on(value)
        return _as_of_now(value)

    def with_attribute(self, owner: Any, name: str) -> Any:
        if name == "get" and isinstance(owner, dict):
            return _Items(owner, self.trace.containers)
        self.trace.containers.read_attribute(owner, name)
        return owner

    def by_name(self, function: Any, owner: Any, name: str, *default: Any) -> Any:
        """A call of `getattr` or `hasattr`."""
        self.trace.containers.look_for(owner, name, hasattr(owner, name), *default)
        if function is getattr:
            self.trace.containers.read_attribute(owner, name)
        return function(owner, name, *default)

    def with_items(self, owner: Any) -> Any:
        if isinstance(owner, VariableReading):
            return owner.recalled()
        return _Items(owner, self.trace.containers) if isinstance(owner, list | dict | deque) else owner

    def _check_python_state(self, owner: Any, key: Any, old: Any) -> None:
        """Python objects hold build-time state, so a run-time block cannot change their numbers."""
        here, homes = self.trace.scopes[-1], self.trace.homes
        _, home = homes.setdefault((id(owner), key), (owner, here if old is None else self._home_of(owner)))
        if arith.is_scalar(old) and home is not here and here is not self.trace.kernel_scope:
            raise _carried(str(key), "inside a run-time block")
        self.trace.containers.assign(owner, key)

    def _home_of(self, owner: Any) -> Scope:
        """A container that was made in this very block is new each time that it runs."""
        return self.trace.scopes[-1 if self.trace.containers.is_of_this_block(owner) else 0]

    def set_attribute(self, value: Any, owner: Any, name: str) -> None:
        old: Any = getattr(owner, name, None)
        if _stores_into(old, value):
            old.set(value)
        else:
            self._check_python_state(owner, name, old)
            setattr(owner, name, value := capture(value, name))
            self.trace.containers.meet(value, name)

    def set_item(self, value: Any, owner: Any, key: Any) -> None:
        if not isinstance(owner, list | dict):
            _as_of_now(owner)[key] = value
        elif isinstance(key, slice):
            self.trace.containers.assign(owner, WHOLE)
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

    choose = staticmethod(_conditionals.choose)
    logical = staticmethod(_conditionals.logical)
    either = staticmethod(_conditionals.either)

    @staticmethod
    def call(function: Any, first: Lazy, second: Lazy, third: Lazy, keywords: tuple[str, ...]) -> Any:
        """A call with three arguments, the last of which have `keywords`. It may be one of `T.if_then_else`."""
        arguments = first, second, third
        positional = arguments[: 3 - len(keywords)]
        named = dict(zip(keywords, arguments[len(positional) :], strict=True))
        if function is _math.if_then_else:
            return _conditionals.if_then_else(*positional, **named)
        return function(*[argument() for argument in positional], **{name: named[name]() for name in named})

    def contains(self, value: Any, collection: Any) -> Any:
        if not isinstance(collection, dict):  # which may be a cache that fills
            self.trace.containers.read_whole(collection)
        if isinstance(value, Expr) and _holds_numbers(collection):
            return _is_among(value, collection)
        if isinstance(collection, dict):
            self.trace.containers.look_for(collection, value, value in collection)
        return value in collection

    def is_listed(self, value: Any, items: list[Any]) -> Any:
        """`value in (a, b)`, with the items written out. A set would compare run-time values by their identity."""
        operands = value, *items
        if all(map(arith.is_scalar, operands)) and any(isinstance(x, Expr) for x in operands):
            return any(item is value for item in items) or _is_among(value, items)
        return value in items

    @staticmethod
    def negate(value: Any) -> Any:
        return arith.unary("not", value) if isinstance(value, Expr) else not value

    # Statements

    @contextmanager
    def branches(self) -> Iterator[_Branches]:
        with ExitStack() as others, ExitStack() as own:
            yield _Branches(own, others)

    @staticmethod
    def range(function: Any, *args: Any) -> Any:
        return serial(*args) if function is builtins.range else function(*args)

    @contextmanager
    def loop(self, items: Any) -> Iterator[Iterable[Any]]:
        if isinstance(items, RunTimeLoop) and self.trace.threads is None and (items := items.unrolled()) is None:
            raise KernelError("a loop outside `with T.Kernel(...)` needs bounds that are known at build time")
        with ExitStack() as stack:
            run_time = isinstance(items, RunTimeLoop)
            iterations = [stack.enter_context(items.traced())] if run_time else items
            self.loops.append((items.exits, None) if run_time else ((), self.trace.scopes[-1]))
            stack.callback(self.loops.pop)
            yield iterations

    def repeat(self, test: Lazy, always: bool) -> Iterator[None]:
        """The iterations of a `while`: unrolled while its test is a Python value. `while True` is a run-time loop."""
        while not always:
            trial: list[Stmt] = []
            with self.trace.scope(trial) as scope:
                condition = test()
            if is_run_time(condition):
                break
            self.trace.splice(trial, scope)
            if not condition:
                return
            with self.loop([None]) as iterations:
                yield from iterations
        with self.trace.run_time_block(builder.emit(Loop()).body, repeats=True):
            with builder.when(self.negate(test())):
                builder.emit(Break())
            self.loops.append((RunTimeLoop.exits, None))
            yield None
            self.loops.pop()

    def exits(self, keyword: str) -> bool:
        """Whether Python itself should break or continue."""
        allowed, body = self.loops[-1]
        if run_time := keyword in allowed:
            stmt: Stmt = Break() if keyword == "break" else Continue()
            builder.emit(stmt)
            self.exited.append(len(self.loops))
        elif body is not self.trace.scopes[-1]:
            raise KernelError(f"`{keyword}` cannot leave this kind of loop at run time; use `range`")
        return not run_time

    @contextmanager
    def unwinding(self) -> Iterator[Callable[[], None]]:
        """Around a `with` or a `try`, whose body calls the result last. What follows that is its way out."""
        block, earlier, ends = builder.open_block(), len(self.exited), []
        yield lambda: ends.append(len(block) if builder.open_block() is block else None)
        is_left = len(self.loops) in self.exited[earlier:]
        if is_left and ends and ends[0] is not None and without_points(block[ends[0] :]):
            raise KernelError("a run-time `break` or `continue` would skip what this `with` or `finally` ends with")

    def returned(self, value: Any) -> Any:
        if self.trace.scopes[-1] is not self.home:
            raise KernelError("`return` cannot stand inside a run-time block")
        if any(map(_is_fresh, value if isinstance(value, tuple) else [value])):
            return value  # the caller names its new variables
        return capture(value, "result") if isinstance(value, Expr | Region | tuple) else value

    def annotated(self, name: str, value: Any, kind: Lazy) -> Any:
        """`name: kind` in the body, where `name` is a parameter."""
        declared = self.trace.eager.annotate(name, kind(), value) if self.trace.eager else value
        return value if declared is value else self.bind(name, declared, declares=True)

    def check(self, test: Any, message: Lazy) -> None:
        if self.trace.is_survey:
            return
        if is_run_time(test):
            builder.emit(Assert(arith.cast(test, boolean), str(message())))
        elif not test:
            raise AssertionError(message())

    @staticmethod
    def refuse(message: str) -> None:
        raise KernelError(message)


def _as_of_now(value: Any) -> Any:
    if isinstance(value, VariableReading):
        return value.recalled()
    return active.tracer.read(value) if isinstance(value, Variable) else value


def _is_fresh(value: Any) -> bool:
    return isinstance(value, Variable) and value.name == UNNAMED


def _stores_into(old: Any, value: Any) -> bool:
    return isinstance(old, Variable | VariableReading) and not _is_fresh(value) and arith.is_scalar(value)


@dataclass
class _Items:
    """Stands in for a container while it is indexed."""

    container: Any
    containers: Containers

    def __getitem__(self, key: Any) -> Any:
        return self.container[self._noted(key)]

    def get(self, key: Any, default: Any = None) -> Any:
        key = self._noted(key)
        self.containers.look_for(self.container, key, key in self.container, default)
        return self.container.get(key, default)

    def _noted(self, key: Any) -> Any:
        if isinstance(key, Expr) and _holds_numbers(self.container):  # a dict would not find it, whatever its value
            key = key.value if isinstance(key, Const) else operator.index(key)
        self.containers.read_item(self.container, key)
        return key


def _is_among(value: Any, items: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, (value == item for item in items))


def _holds_numbers(collection: Any) -> bool:
    is_collection = isinstance(collection, list | tuple | set | frozenset | dict | builtins.range)
    return is_collection and len(collection) > 0 and all(isinstance(item, int | float) for item in collection)


class _Branches:
    """An `if` with its `elif`s and its `else`, which ask in turn whether they are to be traced.

    They stand side by side, since Python allows only 20 nested blocks.
    """

    def __init__(self, own: ExitStack, others: ExitStack) -> None:
        self.own, self.others = own, others  # the scopes of the open branch, and of the `else` sides around it
        self.stmt: If | None = None
        self.scope: Scope | None = None
        self.is_decided = False

    def enters(self, test: Any) -> bool:
        if not is_run_time(test):
            self.is_decided = bool(test)
            return self.is_decided
        self.stmt = builder.emit(If(arith.cast(test, boolean)))
        self.scope = self.own.enter_context(current().run_time_block(self.stmt.body))
        self.scope.condition = self.stmt.condition
        return True

    def goes_on(self) -> bool:
        if self.stmt:
            self.own.close()
            self.others.enter_context(current().run_time_block(self.stmt.otherwise, alternative=self.scope))
            self.stmt = None
        return not self.is_decided
