"""Cuts out of a kernel the part that leads up to some of its copies, so that one thread can run it ahead."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tilewright._compiler.analysis.accesses import changed_by, may_change, own_accesses
from tilewright._compiler.analysis.control_flow import leaves_its_loop
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.expr import Var
from tilewright._ir.program import Program
from tilewright._ir.statements import (
    THREAD,
    WARPGROUP,
    Assign,
    Call,
    Compound,
    Copy,
    For,
    If,
    Let,
    Loop,
    Parallel,
    Stmt,
    Store,
    ThreadSet,
    walk,
)


class Slicer:
    def __init__(self, program: Program) -> None:
        self.body, self.everyone, self.changed = program.body, program.everyone, changed_by(program.body)
        self.parents = {inner: stmt for stmt in walk(program.body) for block in stmt.blocks for inner in block}
        self.setters: dict[Var | Buffer, list[Stmt]] = defaultdict(list)
        for stmt in walk(program.body):
            if isinstance(stmt, Let | Assign):
                self.setters[stmt.var].append(stmt)
            for subject in stmt.results if isinstance(stmt, Call) else ():
                self.setters[subject].append(stmt)
            for buffer in changed_by([stmt]) if not stmt.blocks else ():
                self.setters[buffer].append(stmt)

    def needs(self, stmt: Stmt) -> Iterable[Stmt]:
        if stmt in self.parents:
            yield self.parents[stmt]
        if isinstance(stmt, For | Loop):
            yield from leaves_its_loop(stmt.body)
        buffers = [access.buffer for access in own_accesses(stmt)]
        if isinstance(stmt, Copy) and isinstance(stmt.source, Region):
            buffers.append(stmt.source.buffer)
        for value in stmt.expressions():
            yield from (setter for var in value.free for setter in self.setters[var])
        yield from (setter for buffer in buffers if not buffer.in_memory for setter in self.setters[buffer.root])

    def closure(self, copies: Iterable[Stmt]) -> set[Stmt]:
        found, waiting = set(), list(copies)
        while waiting:
            if (stmt := waiting.pop()) not in found:
                found.add(stmt)
                waiting += self.needs(stmt)
        return found

    def is_repeatable(self, stmt: Stmt) -> bool:
        """Whether another thread, at another time, would get the same from it."""
        if stmt.threads != self.everyone or stmt.threads.divergent or isinstance(stmt, Parallel | Call):
            return False
        if any(THREAD in value.free or WARPGROUP in value.free for value in stmt.expressions()):
            return False
        return all(
            buffer.scope is Scope.LOCAL or (buffer.scope is Scope.GLOBAL and not may_change(buffer, self.changed))
            for buffer in (access.buffer for access in own_accesses(stmt))
        )

    def can_run_ahead(self, copy: Copy) -> bool:
        assert isinstance(copy.source, Region)
        needed = self.closure([copy])
        scalar = all(
            stmt is copy or not changed_by([stmt]) or stmt.blocks or isinstance(stmt, Store) for stmt in needed
        )
        return scalar and not may_change(copy.source.buffer, self.changed) and all(map(self.is_repeatable, needed))

    def sliced(self, loads: dict[Stmt, list[Stmt]], threads: ThreadSet) -> list[Stmt]:
        """The statements that the copies need, for another thread set, with `loads` in place of the copies."""
        kept = self.closure(loads)

        def cut(block: list[Stmt]) -> list[Stmt]:
            result: list[Stmt] = []
            for stmt in block:
                if stmt in loads:
                    result += loads[stmt]
                elif stmt in kept:
                    result.append(clone := replace(stmt, threads=threads))
                    if isinstance(clone, Compound):
                        clone.body = cut(clone.body)
                    if isinstance(clone, If):
                        clone.otherwise = cut(clone.otherwise)
                    if isinstance(clone, For):
                        clone.unroll = False
            return result

        return cut(self.body)
