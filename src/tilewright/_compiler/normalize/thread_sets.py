"""Gives every statement the threads that run it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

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

# The sets of threads within which a value is the same.
_BLOCK, _WARPGROUP, _THREAD = range(3)


def assign_thread_sets(body: list[Stmt], everyone: ThreadSet) -> Callable[[Expr], bool]:
    """Returns a test of whether a value may differ among the threads of a block."""
    analysis = _ThreadSets()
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
    patterns = np.unique(passed[passed.any(axis=1)], axis=0)
    if len(patterns) == 0:
        return threads
    chosen = np.flatnonzero(patterns[0])
    if len(patterns) > 1 or chosen[-1] - chosen[0] >= len(chosen):
        return replace(threads, divergent=True)
    return replace(threads, first=threads.first + int(chosen[0]), count=len(chosen))


class _ThreadSets:
    def __init__(self) -> None:
        self.spread: dict[Var | Stmt | Buffer, int] = defaultdict(int, {THREAD: _THREAD, WARPGROUP: _WARPGROUP})
        self.owners: dict[Var, ThreadSet] = {}  # the threads that declared a variable, and so can see it
        self.changed = True

    def spread_of(self, *values: Expr) -> int:
        nodes = (node for value in values if not value.pure for node in walk_expr(value))
        arrays = [node.buffer.root for node in nodes if isinstance(node, Load) and node.buffer.scope is Scope.LOCAL]
        subjects: list[Var | Buffer] = [*arrays, *(var for value in values for var in value.free)]
        return max((self.spread[subject] for subject in subjects), default=_BLOCK)

    def widen(self, subject: Var | Stmt | Buffer, spread: int) -> None:
        if spread > self.spread[subject]:
            self.spread[subject], self.changed = spread, True

    @staticmethod
    def under(threads: ThreadSet, spread: int) -> ThreadSet:
        one_warpgroup = threads.first // 128 == (threads.first + threads.count - 1) // 128
        same = spread == _BLOCK or threads.count == 1 or (spread == _WARPGROUP and one_warpgroup)
        return threads if same else replace(threads, divergent=True)

    def narrowed(self, threads: ThreadSet, test: Expr) -> ThreadSet:
        for part in conjuncts(test):
            spread, plain = self.spread_of(part), expand(part)
            if spread != _BLOCK and plain.pure and plain.free <= {THREAD}:
                threads = _selected(threads, plain)
                continue
            threads = self.under(threads, spread)
        return threads

    def visit(self, block: list[Stmt], threads: ThreadSet, control: int, loop: Stmt | None) -> None:
        """`control` is the spread of the conditions that lead to this block."""
        for stmt in block:
            stmt.threads = threads
            spread = self.spread_of(*stmt.expressions())
            match stmt:
                case Let(value=Op(op="uniform")):
                    self.widen(stmt.var, min(spread, _WARPGROUP))
                case Let():
                    self.widen(stmt.var, spread)
                case Assign(declares=True):
                    self.owners[stmt.var] = threads
                    self.widen(stmt.var, spread)
                case Assign():
                    by_all_owners = threads == self.owners.get(stmt.var) and not threads.divergent
                    self.widen(stmt.var, max(spread, min(control, _WARPGROUP) if by_all_owners else control))
                case Store() if stmt.buffer.scope is Scope.LOCAL:
                    self.widen(stmt.buffer.root, max(spread, control))
                case Fill() if stmt.target.buffer.scope is Scope.LOCAL:
                    self.widen(stmt.target.buffer.root, max(spread, control))
                case Copy() if stmt.target.buffer.scope is Scope.LOCAL:
                    self.widen(stmt.target.buffer.root, _THREAD)
                case Call():
                    for result in stmt.results:
                        self.widen(result, _THREAD if stmt.instruction.touches_memory else spread)
                case Break() | Continue() if loop is not None:
                    self.widen(loop, _THREAD if threads != loop.threads or threads.divergent else _BLOCK)
                case If():
                    for inner, test in zip(stmt.blocks, (stmt.condition, ~stmt.condition), strict=True):
                        self.visit(inner, self.narrowed(threads, test), max(control, spread), loop)
                case For() | Loop():
                    spread = max(spread, self.spread[stmt])
                    if isinstance(stmt, For):
                        self.widen(stmt.var, spread)
                    self.visit(stmt.body, self.under(threads, spread), max(control, spread), stmt)
                case Parallel():
                    for var in stmt.vars:
                        self.widen(var, _THREAD)
                    self.visit(stmt.body, replace(threads, divergent=True), _THREAD, None)
                case Role():
                    end = stmt.members.first + stmt.members.count * stmt.members.copies
                    if stmt.members.first < threads.first or end > threads.first + threads.count * threads.copies:
                        raise KernelError(f"this role needs threads that do not run here: only {threads} do", stmt.site)
                    members = replace(stmt.members, divergent=threads.divergent)
                    self.visit(stmt.body, members, max(control, _WARPGROUP), loop)
