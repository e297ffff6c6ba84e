"""Finds the elements that statements read and write."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tilewright._ir.buffers import Buffer, Load
from tilewright._ir.expr import Expr
from tilewright._ir.statements import Stmt, Store, loads, walk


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
