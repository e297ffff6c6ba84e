"""Finds the elements that statements read and write."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tilewright._ir.buffers import Buffer, Gather, Load, Region, Scope
from tilewright._ir.expr import Expr, Op
from tilewright._ir.instructions.memory import AsyncCopy
from tilewright._ir.program import pointers_in
from tilewright._ir.statements import Call, Copy, Parallel, Stmt, Store, loads, walk


class Access(NamedTuple):
    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool
    stmt: Stmt

    @property
    def element(self) -> Load:
        return Load(self.buffer, self.indices)


def own_accesses(stmt: Stmt) -> Iterator[Access]:
    for load in loads(stmt):
        yield Access(load.buffer, load.args, False, stmt)
    if isinstance(stmt, Store):
        yield Access(stmt.buffer, stmt.indices, True, stmt)


def accesses(block: Iterable[Stmt]) -> Iterator[Access]:
    """In the order in which they happen."""
    for stmt in walk(block):
        yield from own_accesses(stmt)


def own_operands(stmt: Stmt) -> Iterator[tuple[Buffer, bool]]:
    """Each buffer or view that a statement of tile IR itself names, and whether it may change it."""
    yield from ((access.buffer, access.writes) for access in own_accesses(stmt))
    for name, value in vars(stmt).items():
        parts = (value.matrix, *value.rows) if isinstance(value, Gather) else value
        for part in parts if isinstance(parts, tuple) else (parts,):
            if isinstance(part, Buffer | Region) and not isinstance(stmt, Store):
                yield part if isinstance(part, Buffer) else part.buffer, name in ("target", "c", "writes")


def own_footprint(stmt: Stmt) -> Iterator[tuple[Buffer, bool]]:
    """`own_operands`, with the buffer beneath each view."""
    return ((buffer.root, changes) for buffer, changes in own_operands(stmt))


def viewed_in(block: Iterable[Stmt]) -> set[Buffer]:
    """The buffers that are used under another name and shape too."""
    return {buffer.root for stmt in walk(block) for buffer, _ in own_operands(stmt) if buffer.parent}


def touched_by(block: Iterable[Stmt]) -> set[Buffer]:
    return {buffer for stmt in walk(block) for buffer, _ in own_footprint(stmt)}


def changed_by(block: Iterable[Stmt]) -> set[Buffer]:
    return {buffer for stmt in walk(block) for buffer, changes in own_footprint(stmt) if changes}


def may_change(tensor: Buffer, changed: Iterable[Buffer]) -> bool:
    """Two parameters are taken not to overlap, but an address from a table may lie anywhere."""
    ours = pointers_in(tensor.root.address)
    others = (pointers_in(other.root.address) for other in changed if other.scope is Scope.GLOBAL)
    return any(not ours or not theirs or ours & theirs for theirs in others)


def has_conditional_reads(stmt: Stmt) -> bool:
    """Whether a test within the statement may keep some of its reads from happening."""
    return any(isinstance(node, Op) and node.op in ("select", "and", "or") for node in stmt.nodes())


def is_async_copy(stmt: Stmt) -> bool:
    """Whether it starts `cp.async`: for a tile, or for one chunk of each thread."""
    if isinstance(stmt, Call):
        return isinstance(stmt.instruction, AsyncCopy)
    return isinstance(stmt, Copy | Parallel) and stmt.asynchronous
