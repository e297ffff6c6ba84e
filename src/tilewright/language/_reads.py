"""Gives each element and variable the value that it had when Python read it, whatever has held it since.

`X[i]` is a lazy expression, since it may also be a store's target or a region's corner. So the tracer only marks the
point at which Python evaluated it. Once a kernel is traced, a read that may have gone stale by the time of its use gets
a name at its point, and all others stay in the statements that use them.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tilewright._compiler.analysis.accesses import own_footprint
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Load, Scope
from tilewright._ir.dtypes import float4_e2m1fn
from tilewright._ir.expr import Expr, Mutable, Var, rewrite
from tilewright._ir.expr import walk as walk_expr
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assign, Call, Copy, Fill, For, Let, Loop, Parallel, Stmt, Sync, WaitWgmma
from tilewright._ir.tracer import Tracer, active

# A larger expression gets a name. A helper that reuses its result in a loop could otherwise double it each time.
_LARGEST, _DEEPEST = 400, 32


class Variable(Mutable):
    """What `T.alloc_var` returns. It also answers to `[0]`."""

    holder: object = None  # the list that it was allocated in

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


@dataclass(eq=False)
class ReadPoint(Stmt):
    """Marks the place of the reads between two statements. Equal ones are one object, so their differences cancel."""

    reads: dict[tuple[int, ...], Expr] = field(default_factory=dict)


class Reading(Expr):
    """The value of an expression at a point."""

    is_live = False  # its holder has stored through it, and so means the variable itself

    def __init__(self, value: Expr, point: ReadPoint) -> None:
        self.point = point
        self._describe(value.dtype, (value,), (value.lo, value.hi))
        self.multiple = value.multiple

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return args[0] if args[0].pure else Reading(args[0], self.point)

    def __repr__(self) -> str:
        return repr(self.args[0])


class VariableReading(Reading):
    """A variable's value at a point. It can still be stored through, as `T.Ref` and `T.fill` do."""

    is_held = False  # it has come out of a container or an attribute, and not just from the variable's name

    @property
    def variable(self) -> Variable:
        assert isinstance(self.args[0], Variable)
        return self.args[0]

    def recalled(self) -> Expr:
        """Its holder is asked for it."""
        self.is_held = True
        return active.tracer.read(self.variable) if self.is_live else self

    def stored_through(self) -> Variable:
        self.is_live = self.is_live or self.is_held
        return self.variable

    def set(self, value: Any) -> None:
        self.is_live = True
        self.variable.set(value)

    def __getitem__(self, index: int) -> Variable:
        return self.stored_through()[index]

    def __setitem__(self, index: int, value: Any) -> None:
        self.stored_through()[index] = value

    def __iadd__(self, value: Any) -> Variable:
        self.set(self + value)
        return self.variable


def referent(value: Any) -> Any:
    """The variable behind a reading. Any other value stays as it is."""
    return value.variable if isinstance(value, VariableReading) else value


def destination(value: Any) -> Any:
    """`referent`, for what stores into its argument."""
    return value.stored_through() if isinstance(value, VariableReading) else value


def this_point() -> ReadPoint:
    block = builder.open_block()
    if not block or not isinstance(block[-1], ReadPoint):
        block.append(ReadPoint())
    assert isinstance(block[-1], ReadPoint)
    return block[-1]


def without_points(block: list[Stmt]) -> list[Stmt]:
    return [stmt for stmt in block if not isinstance(stmt, ReadPoint)]


class ReadMarker(Tracer):
    def read(self, value: Any) -> Any:
        if isinstance(value, Variable):
            point = this_point()
            return point.reads.setdefault((id(value),), VariableReading(value, point))
        if isinstance(value, Load):
            indices = value.args if value.size <= _LARGEST else tuple(builder.let(x, "index") for x in value.args)
            point = this_point()
            return point.reads.setdefault((id(value.buffer), *map(id, indices)), Load(value.buffer, indices, point))
        return value

    def computed(self, value: Any) -> Any:
        # A conversion to FP4 becomes arithmetic that uses its operand ten times, so those must not nest.
        if value.size <= _LARGEST and value.depth <= _DEEPEST and value.dtype is not float4_e2m1fn:
            return value
        return builder.let(value, "partial")


def resolve_reads(body: list[Stmt]) -> list[Stmt]:
    """A traced kernel's body with no points and no readings left."""
    timeline = _Timeline(body)
    resolver = _Resolver(timeline)
    with builder.standing_for(Stmt()):
        resolved = {stmt: resolver.statement_at(stmt) for stmt in timeline.spans if not isinstance(stmt, ReadPoint)}

    def rebuilt(block: list[Stmt]) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, ReadPoint):
                stmt.reads.clear()
                yield from resolver.names[stmt]
                continue
            for inner in stmt.blocks:
                inner[:] = list(rebuilt(inner))
            yield resolved[stmt]

    return list(rebuilt(body))


class _Timeline:
    """Numbers the statements in the order of the source, and knows which of them change what."""

    def __init__(self, body: list[Stmt]) -> None:
        self.spans: dict[Stmt, range] = {}  # its own number, and those of the statements inside it
        self.parents: dict[Stmt, Stmt | None] = {}
        self.block_ends: dict[Stmt, int] = {}
        self.changes: dict[object, list[int]] = defaultdict(list)
        self._visit(body, None)

    def _visit(self, block: list[Stmt], parent: Stmt | None) -> None:
        for stmt in block:
            number = len(self.spans)
            self.spans[stmt], self.parents[stmt] = range(0), parent
            for subject in self._changed_by(stmt):
                self.changes[subject].append(number)
            for inner in stmt.blocks:
                self._visit(inner, stmt)
            self.spans[stmt] = range(number, len(self.spans))
        self.block_ends.update(dict.fromkeys(block, len(self.spans)))

    @staticmethod
    def _changed_by(stmt: Stmt) -> Iterator[object]:
        """Any two global tensors may overlap. After a `Sync`, in its widest sense, other threads' stores show."""
        if isinstance(stmt, Assign):
            yield stmt.var
        if isinstance(stmt, Sync | WaitWgmma) or (isinstance(stmt, Call) and stmt.instruction.touches_memory):
            yield Sync
        for buffer, changes in own_footprint(stmt):
            if changes:
                yield from (buffer, Scope.GLOBAL) if buffer.scope is Scope.GLOBAL else (buffer,)

    def may_change(self, leaf: Load | Variable, point: Stmt, use: Stmt) -> bool:
        """Whether anything that may run after the point, and before the use has read it, changes a value."""
        start = self.spans[point].start
        last = self.spans[use].start - (0 if isinstance(use, Copy | Fill) else 1)  # those read their corners as they go
        around = self.parents[use]
        while around and start not in self.spans[around]:
            if isinstance(around, For | Loop | Parallel):
                last = self.spans[around][-1]
            around = self.parents[around]
        subjects: list[object] = [leaf]
        if isinstance(leaf, Load):
            root = leaf.buffer.root
            subjects = [Scope.GLOBAL if root.scope is Scope.GLOBAL else root]
            if root.in_memory and self.changes[root]:
                subjects.append(Sync)
        return any(bisect_right(self.changes[x], start) < bisect_right(self.changes[x], last) for x in subjects)

    def reaches(self, point: Stmt, use: Stmt) -> bool:
        """Whether a name that is given at the point can be seen at the use."""
        return self.spans[use].start < self.block_ends[point]


class _Resolver(Rewriter):
    def __init__(self, timeline: _Timeline) -> None:
        super().__init__()
        self.timeline = timeline
        self.names: dict[Stmt, list[Stmt]] = defaultdict(list)  # the `Let`s at each point
        self.named: dict[Expr, Var] = {}
        self.use = Stmt()
        self.known: dict[tuple[int, Stmt], Expr] = {}

    def statement_at(self, stmt: Stmt) -> Stmt:
        if all(value.pure for value in stmt.expressions()):
            return stmt
        self.use = stmt
        names = (item.name for item in fields(stmt) if item.name not in ("var", "vars", "results", "buffer"))
        return replace(stmt, **{name: self.part(getattr(stmt, name)) for name in names})

    def value(self, expr: Expr) -> Expr:
        return self._at(expr, self.use)

    def _at(self, expr: Expr, place: Stmt) -> Expr:
        def leaf(node: Expr) -> Expr | None:
            if not isinstance(node, Load | Reading):
                return node if node.pure else None
            if (id(node), place) not in self.known:
                self.known[id(node), place] = self._read_at(node, place)
            return self.known[id(node), place]

        return rewrite(expr, leaf)

    def _read_at(self, read: Load | Reading, place: Stmt) -> Expr:
        if not self._is_stale(read, place):
            return self._in_place(read, place)
        name = read.buffer.name if isinstance(read, Load) else getattr(read.args[0], "name", "chosen")
        if not self.timeline.reaches(read.point, place):
            message = f"this value of `{name}` was read inside a run-time block that has ended; use T.alloc_var"
            raise KernelError(message, self.use.site)
        if read not in self.named:
            value = self._in_place(read, read.point)
            self.named[read] = Var.standing_for(value, f"old_{name}")
            self.names[read.point].append(Let(self.named[read], value, site=self.use.site))
        return self.named[read]

    def _in_place(self, read: Load | Reading, place: Stmt) -> Expr:
        args = [self._at(arg, place) for arg in read.args]
        return Load(read.buffer, args) if isinstance(read, Load) else args[0]

    def _is_stale(self, read: Load | Reading, place: Stmt) -> bool:
        if read.point not in self.timeline.spans or (isinstance(read, Reading) and read.is_live):
            return False
        leaves = [read] if isinstance(read, Load) else [x for x in walk_expr(read) if isinstance(x, Load | Variable)]
        return any(self.timeline.may_change(leaf, read.point, place) for leaf in leaves)
