"""Settles what belongs to each thread, and what to the block.

A tile operation is shared out among its threads, which works only if they all mean the same one. A fragment has copies
in several threads, which works only if they all change it alike.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from tilewright._compiler.analysis.accesses import (
    Access,
    changed_by,
    own_accesses,
    own_footprint,
    own_operands,
    touched_by,
)
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._compiler.analysis.thread_dependence import ThreadDependence, in_each_thread
from tilewright._compiler.normalize.copies import expand_copies
from tilewright._compiler.normalize.parallel_loops import serialize
from tilewright._compiler.normalize.thread_sets import assign_thread_sets, conjuncts
from tilewright._ir import builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.expr import Const, Expr, Op, expand
from tilewright._ir.layouts import MOST_REPLICATED, SharedLayout
from tilewright._ir.program import Program, shared_tile
from tilewright._ir.statements import (
    THREAD,
    Assign,
    Copy,
    Fill,
    Gemm,
    If,
    Let,
    MergePartials,
    Parallel,
    Reduce,
    Role,
    Stmt,
    Store,
    Wgmma,
    walk,
)


def serialize_private_operations(program: Program) -> None:
    """Each thread runs all of an operation on its own operands: a local array, or what follows from its index."""
    dependence = ThreadDependence(program.body)

    def operands(stmt: Stmt) -> Iterator[Expr]:
        acting = (inner for inner in walk([stmt]) if not isinstance(inner, Let | Assign))  # not an atomic's result
        return (value for inner in acting for value in inner.expressions())

    def is_one_operation(stmt: Stmt) -> bool:
        if isinstance(stmt, Copy):
            return not stmt.asynchronous and not stmt.transposes
        return isinstance(stmt, Fill) or (isinstance(stmt, Parallel) and stmt.is_one_operation)

    def is_private(stmt: Copy | Fill | Parallel) -> bool:
        scopes = {buffer.scope for buffer in touched_by([stmt])}
        if not is_one_operation(stmt):
            changes_only_locals = {(x.scope, x.reduces) for x in changed_by([stmt])} == {(Scope.LOCAL, None)}
            if not changes_only_locals or Scope.FRAGMENT in scopes:
                return False
            declared = {inner.var for inner in walk([stmt]) if isinstance(inner, Assign) and inner.declares}
            assigned = {inner.var for inner in walk([stmt]) if isinstance(inner, Assign)} - declared
            return assigned.isdisjoint(dependence.summed)
        if any(buffer.scope is Scope.LOCAL for buffer in _operand_buffers(stmt)):
            return True
        is_held = any(buffer.scope is Scope.FRAGMENT for buffer in _operand_buffers(stmt))
        return not is_held and dependence.differs(operands(stmt), stmt.threads)

    def visit(stmt: Copy | Fill | Parallel) -> None:
        if isinstance(stmt, Parallel):
            stmt.body = builder.expanded(stmt.body, Copy | Fill, visit)
        if not is_private(stmt):
            builder.emit(stmt)
            return
        unroll = any(buffer.scope is Scope.LOCAL for buffer in touched_by([stmt])) or None
        for new in builder.expanded(expand_copies([stmt]), Parallel, partial(serialize, unroll=unroll)):
            builder.emit(new)

    assign_thread_sets(program.body, program.everyone)
    program.body = builder.expanded(program.body, Copy | Fill | Parallel, visit)


def _operand_buffers(stmt: Copy | Fill | Parallel) -> list[Buffer]:
    """Those whose elements it moves, and not those that only hold its indices."""
    if isinstance(stmt, Parallel):
        loads = (access for inner in walk(stmt.body) for access in own_accesses(inner))
        is_single = all(isinstance(extent, int) and extent == 1 for extent in stmt.extents)
        return [access.buffer for access in loads if is_single or _is_walked(access, stmt)]
    sides = (stmt.source, stmt.target) if isinstance(stmt, Copy) else (stmt.target,)
    return [side.buffer for side in sides if isinstance(side, Region)]


def _is_walked(access: Access, loop: Parallel) -> bool:
    return any(not index.free.isdisjoint(loop.vars) for index in access.indices)


@dataclass
class _Use:
    """A statement outside parallel loops that touches a fragment."""

    stmt: Stmt
    role: Role | None
    writes: bool
    conditions: tuple[Expr, ...]  # of the branches around it

    @property
    def is_scalar(self) -> bool:
        return not isinstance(self.stmt, Copy | Fill | Parallel | Reduce | Gemm | Wgmma)

    def covers(self, other: "_Use") -> bool:
        """Whether all of the other's threads run this one too."""
        return self.stmt.threads.covers(other.stmt.threads)


def _uses(block: list[Stmt], role: Role | None, conditions: tuple[Expr, ...]) -> Iterator[tuple[Buffer, _Use]]:
    for stmt in block:
        for inner in walk([stmt]) if isinstance(stmt, Parallel) else [stmt]:
            for buffer, writes in own_footprint(inner):
                if buffer.scope is Scope.FRAGMENT:
                    yield buffer, _Use(stmt, role, writes, conditions)
        for nested in () if isinstance(stmt, Parallel) else stmt.blocks:
            passed = (stmt.condition,) if isinstance(stmt, If) and nested is stmt.body else ()
            yield from _uses(nested, stmt if isinstance(stmt, Role) else role, conditions + passed)


def _can_be_shared(uses: list[_Use]) -> bool:
    """The compiler must be the one to order its accesses, and no instruction may need it in registers."""
    role = uses[0].role
    if any(use.role is not role for use in uses) or (role and (not role.auto_sync or role.members.copies > 1)):
        return False
    return not any(isinstance(use.stmt, Wgmma | MergePartials) or getattr(use.stmt, "partial", False) for use in uses)


def _must_be_shared(fragment: Buffer, uses: list[_Use], dependence: ThreadDependence) -> bool:
    """Whether some threads change what others read, where no layout could hand it over."""
    writes, reads = [use for use in uses if use.writes], [use for use in uses if not use.writes]
    is_read_as_tile = not all(use.is_scalar for use in reads)
    is_large = math.prod(fragment.shape) > MOST_REPLICATED and not all(use.is_scalar for use in uses)
    for store in (use.stmt for use in writes if isinstance(use.stmt, Store)):
        own_value = dependence.differs([store.value], store.threads)
        if own_value and not store.threads.divergent and not dependence.differs(store.indices, store.threads):
            return False  # all threads store their own values in one element: it serves as a local array
    if not is_read_as_tile and any(_are_rivals(one, other) for one, other in combinations(writes, 2)):
        return False
    for write in writes:
        threads = write.stmt.threads
        if write.is_scalar and is_large:
            continue  # its layout spreads it, so it passes through shared memory just there
        others = [read for read in reads if not write.covers(read) and _is_not_rewritten(read, writes, write)]
        if others and (threads.count == 1 or not write.is_scalar or is_read_as_tile):
            return True
        if write.is_scalar and threads.divergent and (is_read_as_tile or _is_elected(write, dependence)):
            return True
        if isinstance(write.stmt, Store) and not is_read_as_tile and _is_handed_over(write.stmt, reads):
            return True
    return False


def _are_rivals(one: _Use, other: _Use) -> bool:
    """Whether separate threads store to the same element, each for itself."""
    a, b = one.stmt, other.stmt
    if a.threads.first < b.threads.end and b.threads.first < a.threads.end:
        return False
    if isinstance(a, Store) and isinstance(b, Store):
        return all(x is y for x, y in zip(a.indices, b.indices, strict=True))
    return all(isinstance(stmt, Copy | Fill) and stmt.target.is_whole for stmt in (a, b))


def _is_elected(use: _Use, dependence: ThreadDependence) -> bool:
    """Whether a test such as `thread == owner` picks its thread at run time."""
    tests = (test for condition in use.conditions for test in conjuncts(condition))
    pairs = (test.args[::order] for test in tests if isinstance(test, Op) and test.op == "eq" for order in (1, -1))
    owners = [b for a, b in pairs if a.pure and expand(a).free == {THREAD} and not isinstance(b, Const)]
    return any(not dependence.differs([owner], use.stmt.threads) for owner in owners)


def _is_not_rewritten(read: _Use, writes: list[_Use], write: _Use) -> bool:
    """Separate thread sets may each use a fragment as their own."""
    return read.covers(write) or not any(other.covers(read) and not other.covers(write) for other in writes)


def _is_handed_over(store: Store, reads: list[_Use]) -> bool:
    """Whether each thread writes an element of its own, and some read another."""
    indices = [expand(index) for index in store.indices]
    own = [index for index in indices if index.pure and index.free == {THREAD}]
    if not own or store.threads.count == 1:
        return False
    places = np.stack([in_each_thread(index, store.threads)[0] for index in own])
    if np.unique(places, axis=1).shape[1] < store.threads.count:
        return False
    loads = (x for read in reads for x in own_accesses(read.stmt) if x.buffer is store.buffer)
    pairs = (pair for load in loads for pair in zip(indices, load.indices, strict=True))
    return any(written.free == {THREAD} and written is not expand(read) for written, read in pairs)


def share_fragments(program: Program) -> None:
    """Moves a fragment to shared memory if only some of its holders change it, and others read that."""
    assign_thread_sets(program.body, program.everyone)
    uses: dict[Buffer, list[_Use]] = defaultdict(list)
    for fragment, use in _uses(program.body, None, ()):
        uses[fragment].append(use)
    dependence, tiles = ThreadDependence(program.body), {}
    for fragment, found in uses.items():
        if fragment.layout is None and _can_be_shared(found) and _must_be_shared(fragment, found, dependence):
            layout = SharedLayout.widest(fragment.shape, fragment.dtype.bytes)
            tiles[fragment] = shared_tile(fragment.name, fragment.dtype, layout, fragment.site)
    if tiles:
        program.tiles += tiles.values()
        views = {buffer for stmt in walk(program.body) for buffer, _ in own_operands(stmt) if buffer.parent}
        for view in (view for view in views if view.root in tiles):
            tile = tiles[view.root]
            tiles[view] = replace(view, scope=Scope.SHARED, address=tile.address, parent=tile)
        program.body = builder.expanded(Rewriter(buffers=tiles).block(program.body), Reduce, _reduce_in_registers)


def _reduce_in_registers(reduction: Reduce) -> None:
    def held(tile: Buffer, keep_values: bool) -> Buffer:
        if tile.scope is Scope.FRAGMENT:
            return tile
        fragment = Buffer(f"{tile.name}_held", Scope.FRAGMENT, tile.dtype, tile.shape)
        if keep_values:
            builder.emit(Copy(tile.region, fragment.region))
        return fragment

    source, target = held(reduction.source, True), held(reduction.target, not reduction.clear)
    builder.emit(replace(reduction, source=source, target=target))
    if target is not reduction.target:
        builder.emit(Copy(target.region, reduction.target.region))
