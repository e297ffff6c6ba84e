"""Copies tile IR, with some of its variables or buffers replaced."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from tilewright._ir.buffers import Buffer, Gather, Load, Region, Scope
from tilewright._ir.expr import Expr, Var, rewrite
from tilewright._ir.statements import Compound, If, Let, Stmt, Store

_PLACING = "parent", "address", "shape", "strides", "safe_value"


class Rewriter:
    """Puts `values` in place of variables and `buffers` in place of buffers. Subclasses can also change indices."""

    def __init__(
        self, values: Mapping[Var, Expr] | None = None, buffers: Mapping[Buffer, Buffer] | None = None
    ) -> None:
        self.values, self.buffers = dict(values or {}), dict(buffers or {})

    def buffer(self, buffer: Buffer) -> Buffer:
        """A view follows its parent, and a global tensor the variables that place it."""
        if buffer not in self.buffers:
            names = _PLACING if buffer.scope is Scope.GLOBAL else ("parent",)
            new = {name: self.part(getattr(buffer, name)) for name in names}
            same = all(value is getattr(buffer, name) for name, value in new.items())
            self.buffers[buffer] = buffer if same else replace(buffer, **new)
        return self.buffers[buffer]

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Load:
        return Load(self.buffer(buffer), indices)

    def load(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
        return self.element(buffer, indices)

    def store(self, store: Store) -> list[Stmt]:
        """`store` has its new indices and value already."""
        element = self.element(store.buffer, store.indices)
        return [replace(store, buffer=element.buffer, indices=element.args)]

    def region(self, region: Region) -> Region:
        return Region(self.buffer(region.buffer), self.part(region.starts), self.part(region.extents), region.axes)

    def value(self, expr: Expr) -> Expr:
        return rewrite(expr, self._leaf)

    def _leaf(self, node: Expr) -> Expr | None:
        if isinstance(node, Load):
            return self.load(node.buffer, self.part(node.args))
        if node.pure and node.free.isdisjoint(self.values):
            return node
        return self.values.get(node) if isinstance(node, Var) else None

    def part(self, part: Any) -> Any:
        """Any field of a statement."""
        match part:
            case Expr():
                return self.value(part)
            case Buffer():
                return self.buffer(part)
            case Region():
                return self.region(part)
            case Gather():
                return Gather(self.region(part.matrix), self.part(part.rows))
            case tuple():
                items = tuple(map(self.part, part))
                return part if all(new is old for new, old in zip(items, part, strict=True)) else items
        return part

    def statement(self, stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Store):
            return self.store(replace(stmt, indices=self.part(stmt.indices), value=self.value(stmt.value)))
        names = [item.name for item in fields(stmt) if item.name not in ("var", "vars", "results")]
        new = {name: self.part(getattr(stmt, name)) for name in names}
        if isinstance(stmt, Let) and stmt.var.definition is not None and new["value"] is not stmt.value:
            new["var"] = self.values[stmt.var] = Var.standing_for(new["value"], stmt.var.name)
        new |= {name: self.block(value) for name, value in new.items() if isinstance(value, list)}
        return [replace(stmt, **new)]

    def block(self, block: Iterable[Stmt]) -> list[Stmt]:
        return [new for stmt in block for new in self.statement(stmt)]


def cloned(block: list[Stmt], keeps: Callable[[Stmt], bool] = lambda stmt: True) -> list[Stmt]:
    """New statements in new lists, with the same expressions and buffers."""
    clones = [replace(stmt) for stmt in block if keeps(stmt)]
    for stmt in clones:
        if isinstance(stmt, Compound):
            stmt.body = cloned(stmt.body, keeps)
        if isinstance(stmt, If):
            stmt.otherwise = cloned(stmt.otherwise, keeps)
    return clones
