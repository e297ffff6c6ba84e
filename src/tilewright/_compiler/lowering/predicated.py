"""Chooses how to lower a parallel loop, and widens the accesses under tests that hold for whole runs of elements."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright._compiler.analysis.accesses import Access, accesses, own_accesses
from tilewright._compiler.layout.vectorize import CopyAtom, vector_atom
from tilewright._compiler.lowering.parallel import Deferred, LoopBody, element_key, may_be_skipped
from tilewright._compiler.lowering.scalars import Scalars
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Load, Scope
from tilewright._ir.dtypes import boolean, int32, int64
from tilewright._ir.expr import Expr, Op, Var, expand, rewrite, substitute
from tilewright._ir.expr import walk as walk_expr
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Call, For, If, Parallel, Registers, Run, Stmt, Store, walk

_MOST_AT_ONCE = 64  # elements of a thread, in a loop that only streams through memory
_MOST_UNALIGNED = 8  # or the rare form of a kernel would take more registers than its fast one
_MOST_CHOICES = 4


def lower_parallel(loop: Parallel, outer: Scalars) -> None:
    assert loop.layout
    touched = list(accesses(loop.body))
    memory_changes = any(access.writes and access.buffer.in_memory for access in touched)
    if loop.threads.divergent and memory_changes and loop.threads.count > 1:
        raise KernelError("this condition differs among the threads that share the loop, so some would skip their part")
    if 0 in loop.extents:
        return
    body = _Predicated if outer.resources.program.regroups_accesses else LoopBody
    total = loop.layout.registers
    is_unaligned = any(x.buffer.scope is Scope.GLOBAL and x.buffer.address.multiple == 1 for x in touched)
    most = _MOST_UNALIGNED if body is _Predicated and is_unaligned and not loop.asynchronous else _MOST_AT_ONCE
    if all(access.buffer.in_memory for access in touched) and total > most * (8 if loop.asynchronous else 1):
        size = next(size for size in range(most, 0, -1) if total % size == 0 and size & size - 1 == 0)
        with builder.inside(For.counting("part", total // size, unroll=False)) as parts:
            body(loop, outer, parts.var * size, size).lower()
    else:
        body(loop, outer, arith.lift(0), total).lower()


def _holds_for_whole_runs(test: Expr, var: Var, count: int) -> bool:
    """Whether it is the same for each aligned run of `count` values of `var`."""
    run, step = Var("run", var.dtype, (0, var.hi // count)), Var("step", var.dtype, (0, count - 1))

    def is_steady(part: Expr) -> bool:
        if step not in part.free or not isinstance(part, Op):
            return step not in part.free
        if part.op in ("lt", "le") and part.args[0].dtype in (int32, int64):
            gap = part.args[0] - part.args[1] - (part.op == "le")  # the test is `gap < 0`
            return any(step not in x.free and x.multiple % count == 0 for x in (gap - step, gap + step - count + 1))
        return part.dtype is boolean and all(map(is_steady, part.args))

    return is_steady(substitute(expand(test), {var: run * count + step}))


def _cases(element: Load, var: Var) -> list[Load]:
    """The element for each outcome of the choices in its indices, if whole vectors make each choice alike."""
    indices = tuple(map(expand, element.args))
    choices = [x for at in indices for x in walk_expr(at) if isinstance(x, Op) and x.op == "select" and var in x.free]
    if not 0 < len(choices) <= _MOST_CHOICES or not _holds_for_whole_runs(
        choices[0].args[0], var, 16 // element.dtype.bytes
    ):
        return [element]

    def taking(side: Expr) -> Load:
        return Load(element.buffer, tuple(rewrite(at, lambda x: side if x is choices[0] else None) for at in indices))

    return [case for side in choices[0].args[1:] for case in _cases(taking(side), var)]


def _under_tests(block: list[Stmt], test: Expr) -> Iterator[tuple[Access, Expr]]:
    for stmt in block:
        yield from ((access, test) for access in own_accesses(stmt))
        if isinstance(stmt, If):
            yield from _under_tests(stmt.body, test & stmt.condition)
            yield from _under_tests(stmt.otherwise, test & ~stmt.condition)


class _Predicated(LoopBody):
    """It takes only what the plain form leaves: buffers that the loop just reads, and those that it just stores to."""

    test = arith.lift(True)  # of the access that is being planned or finished

    def _with_names_inlined(self, body: list[Stmt], outer: dict[Var, Expr] | None = None) -> list[Stmt]:
        names, result = dict(outer or {}), []
        for stmt in body:
            if isinstance(stmt, If):
                taken, otherwise = (self._with_names_inlined(side, names) for side in stmt.blocks)
                stmt = replace(stmt, condition=substitute(stmt.condition, names), body=taken, otherwise=otherwise)
            result.append(self._inlined(stmt, names))
        return result

    def _plan(self) -> None:
        super()._plan()
        self.tests: dict[Stmt, Expr] = {}
        if self.count > _MOST_AT_ONCE:  # their addresses and predicates would spill
            return
        touched = list(accesses(self.body))
        called = {buffer.root for stmt in walk(self.body) if isinstance(stmt, Call) for buffer in stmt.writes}
        found = [(x, test) for x, test in _under_tests(self.body, arith.lift(True)) if x.buffer.in_memory]
        for access, self.test in found:
            root, key = access.buffer.root, element_key(access.element)
            if self.test.lo or root in called or not self._is_stable(self.test):
                continue
            if access.writes and sum(other.buffer.root is root for other in touched) == 1:
                assert isinstance(access.stmt, Store)
                self.tests[access.stmt] = self.test
                self._defer(access.stmt)
            elif root not in self.changed and not may_be_skipped(access):
                alike = [other for other, test in found if element_key(other.element) == key and test is self.test]
                if len(alike) == sum(element_key(other.element) == key for other in touched):
                    self._stage(access.element)
        self.test = arith.lift(True)

    def _atom(self, element: Load, stores: bool) -> CopyAtom | None:
        var = self.loop.vars[next((digit.axis or 0 for digit in self.layout.register_digits), 0)]
        cases = _cases(element, var)
        if self.test.lo and len(cases) == 1:
            return super()._atom(element, stores)
        if not (atom := vector_atom(self.loop, *cases)) or atom.elements == 1:
            return None
        return self._usable(atom, element) if _holds_for_whole_runs(self.test, var, atom.elements) else None

    def _instructions(self, atom: CopyAtom, element: Load, words: Registers) -> Iterator[tuple[Run, Expr, Expr]]:
        for run, address, exists in super()._instructions(atom, element, words):
            yield run, address, exists & self.value(self.test)

    def _finish(self, deferred: Deferred) -> None:
        self.test = self.tests.get(deferred.store, arith.lift(True))
        super()._finish(deferred)
