"""Gives every statement the threads that run it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tilewright._compiler.analysis.thread_dependence import in_each_thread
from tilewright._ir.buffers import Buffer, Load, Scope
from tilewright._ir.expr import Expr, Op, Var, expand
from tilewright._ir.expr import walk as walk_expr
from tilewright._ir.source import KernelError
from tilewright._ir.statements import (
    THREAD,
    WARPGROUP,
    Assign,
    Break,
    Call,
    Continue,
    Copy,
    Fill,
    For,
    If,
    Let,
    Loop,
    Parallel,
    Role,
    Stmt,
    Store,
    ThreadSet,
)

# A value's *spread* has bit t set if it may differ between the threads t - 1 and t.
_BLOCK = 0
_WARPGROUP, _WARP, _THREAD = (sum(1 << first for first in range(step, 1024, step)) for step in (128, 32, 1))


def assign_thread_sets(body: list[Stmt], everyone: ThreadSet) -> Callable[[Expr], bool]:
    """Returns a test of whether a value may differ among the threads of a block."""
    analysis = _ThreadSets(everyone)
    while analysis.changed:  # a variable may turn out to vary only after its first use, in a loop
        analysis.changed = False
        analysis.visit(body, everyone, _BLOCK, None)
    return lambda value: analysis.spread_of(value) != _BLOCK


def conjuncts(test: Expr) -> Iterator[Expr]:
    if isinstance(test, Op) and test.op == "and":
        for arg in test.args:
            yield from conjuncts(arg)
    else:
        yield test


def _selected(threads: ThreadSet, test: Expr) -> ThreadSet:
    """The members that pass a test on the thread's index alone."""
    passed = in_each_thread(test, threads)
    patterns = passed[passed.any(axis=1)]
    if len(patterns) == 0:
        return threads
    chosen = np.flatnonzero(patterns[0])
    if (patterns != patterns[0]).any() or chosen[-1] - chosen[0] >= len(chosen):
        return replace(threads, divergent=True)
    return replace(threads, first=threads.first + int(chosen[0]), count=len(chosen))


def _subjects(values: Sequence[Expr]) -> list[Var | Buffer]:
    """The variables and the local arrays that the values read."""
    nodes = (node for value in values if not value.pure for node in walk_expr(value))
    arrays = [node.buffer.root for node in nodes if isinstance(node, Load) and node.buffer.scope is Scope.LOCAL]
    return [*arrays, *(var for value in values for var in value.free)]


class _ThreadSets:
    def __init__(self, everyone: ThreadSet) -> None:
        self.spread: dict[Var | Stmt | Buffer, int] = defaultdict(int, {THREAD: _THREAD, WARPGROUP: _WARPGROUP})
        self.everyone, self.changed = everyone, True
        self.of_tests: dict[Expr, int] = {}
        self.subjects: dict[Stmt, list[Var | Buffer]] = {}  # these two are the same in every round
        self.selected: dict[tuple[ThreadSet, bool, Expr], ThreadSet] = {}

    def spread_of(self, *values: Expr) -> int:
        return self.joint_spread(_subjects(values))

    def joint_spread(self, subjects: list[Var | Buffer]) -> int:
        return reduce(operator.or_, map(self.spread.__getitem__, subjects), _BLOCK)

    def spread_of_test(self, test: Expr) -> int:
        """Exact for a test on the thread's index alone."""
        if (spread := self.spread_of(test)) != _THREAD or not (plain := expand(test)).pure or plain.free != {THREAD}:
            return spread
        if test not in self.of_tests:
            changes = np.flatnonzero(np.diff(in_each_thread(plain, self.everyone)[0])) + 1
            self.of_tests[test] = sum(1 << thread for thread in changes.tolist())
        return self.of_tests[test]

    def widen(self, subject: Var | Stmt | Buffer, spread: int) -> None:
        if spread & ~self.spread[subject]:
            self.spread[subject], self.changed = self.spread[subject] | spread, True

    @staticmethod
    def under(threads: ThreadSet, spread: int) -> ThreadSet:
        inside = (1 << threads.count) - 2 << threads.first
        same = not any(spread & inside << 128 * copy for copy in range(threads.copies))
        return threads if same else replace(threads, divergent=True)

    def narrowed(self, threads: ThreadSet, test: Expr) -> ThreadSet:
        for part in conjuncts(test):
            spread, plain = self.spread_of(part), expand(part)
            if spread != _BLOCK and plain.pure and plain.free <= {THREAD}:
                if (key := (threads, threads.divergent, plain)) not in self.selected:
                    self.selected[key] = _selected(threads, plain)
                threads = self.selected[key]
                continue
            threads = self.under(threads, spread)
        return threads

    def visit(self, block: list[Stmt], threads: ThreadSet, control: int, loop: Stmt | None) -> None:
        """`control` is the spread of the conditions that lead to this block."""
        for stmt in block:
            stmt.threads = threads
            if stmt not in self.subjects:
                self.subjects[stmt] = _subjects(stmt.expressions())
            spread = self.joint_spread(self.subjects[stmt])
            match stmt:
                case Let(value=Op(op="uniform")):
                    self.widen(stmt.var, _WARPGROUP if spread else _BLOCK)
                case Let() | Assign(declares=True):
                    self.widen(stmt.var, spread)
                case Assign():
                    self.widen(stmt.var, spread | control)
                case Store() if stmt.buffer.scope is Scope.LOCAL:
                    self.widen(stmt.buffer.root, spread | control)
                case Fill() if stmt.target.buffer.scope is Scope.LOCAL:
                    self.widen(stmt.target.buffer.root, spread | control)
                case Copy() if stmt.target.buffer.scope is Scope.LOCAL:
                    self.widen(stmt.target.buffer.root, _THREAD)
                case Call():
                    for result in stmt.results:
                        self.widen(result, _THREAD if stmt.instruction.touches_memory or spread & ~_WARP else spread)
                case Break() | Continue() if loop is not None:
                    self.widen(loop, _THREAD if threads != loop.threads or threads.divergent else _BLOCK)
                case If():
                    spread = reduce(operator.or_, map(self.spread_of_test, conjuncts(stmt.condition)))
                    for inner, test in zip(stmt.blocks, (stmt.condition, ~stmt.condition), strict=True):
                        self.visit(inner, self.narrowed(threads, test), control | spread, loop)
                case For() | Loop():
                    spread |= self.spread[stmt]
                    if isinstance(stmt, For):
                        self.widen(stmt.var, spread)
                    self.visit(stmt.body, self.under(threads, spread), control | spread, stmt)
                case Parallel():
                    for var in stmt.vars:
                        self.widen(var, _THREAD)
                    self.visit(stmt.body, replace(threads, divergent=True), _THREAD, None)
                case Role():
                    end = stmt.members.first + stmt.members.count * stmt.members.copies
                    if stmt.members.first < threads.first or end > threads.first + threads.count * threads.copies:
                        raise KernelError(f"this role needs threads that do not run here: only {threads} do", stmt.site)
                    members = replace(stmt.members, divergent=threads.divergent)
                    self.visit(stmt.body, members, control | _WARPGROUP, loop)
