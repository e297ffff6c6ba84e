"""Orders a team's own memory accesses, by inserting barriers and proxy fences between those that conflict.

It never adds a wait for another role, or for an asynchronous operation: those are the author's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright._compiler.accesses import own_accesses
from tilewright._ir.buffers import Buffer
from tilewright._ir.instructions.memory import AsyncCopyWait, Atomic
from tilewright._ir.instructions.sync import ProxyFence
from tilewright._ir.instructions.tma import TmaStoreWait
from tilewright._ir.statements import (
    Break,
    Call,
    Continue,
    For,
    Gemm,
    If,
    Loop,
    Parallel,
    Role,
    Stmt,
    Sync,
    Team,
    TmaCopy,
    WaitGemm,
    walk,
)

Buffers = frozenset[Buffer]


@dataclass(frozen=True)
class _Effects:
    """Buffers touched since the last barrier. `unfenced` ones hold stores that TMA and `wgmma` cannot see yet."""

    reads: Buffers = frozenset()
    writes: Buffers = frozenset()
    atomics: Buffers = frozenset()
    unfenced: Buffers = frozenset()
    by_engines: Buffers = frozenset()

    def __or__(self, other: _Effects) -> _Effects:
        return _Effects(
            *(mine | theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def conflicts(self, later: _Effects) -> bool:
        plain, later_plain = self.reads | self.writes, later.reads | later.writes
        return bool(
            self.writes & later_plain or plain & later.writes or self.atomics & later_plain or plain & later.atomics
        )


def _roots(*buffers: Buffer) -> Buffers:
    return frozenset(buffer.root for buffer in buffers if buffer.in_memory)


def _own_effects(stmt: Stmt) -> _Effects:
    touched = list(own_accesses(stmt))
    writes = _roots(*(access.buffer for access in touched if access.writes))
    effects = _Effects(_roots(*(access.buffer for access in touched if not access.writes)), writes, unfenced=writes)
    if isinstance(stmt, Call):
        changed = _roots(*stmt.writes)
        kind = "atomics" if isinstance(stmt.instruction, Atomic) else "writes"
        return effects | _Effects(**{kind: changed, "unfenced": changed})
    if isinstance(stmt, Gemm):
        operands = _roots(stmt.a.buffer, stmt.b.buffer)
        return effects | _Effects(operands, by_engines=operands)
    if isinstance(stmt, TmaCopy):
        source, target = _roots(stmt.source.buffer), _roots(stmt.target.buffer)
        if stmt.barrier is None:
            return effects | _Effects(source, by_engines=source)
        return effects | _Effects(source, target, by_engines=source | target)
    return effects


def _effects(statements: list[Stmt]) -> _Effects:
    total = _Effects()
    for stmt in walk(statements):
        total |= _own_effects(stmt)
    return total


def _opens_with_barrier(loop: For | Loop) -> bool:
    """Whether each turn meets a barrier before it touches anything."""
    first = next((stmt for stmt in loop.body if isinstance(stmt, Sync) or _effects([stmt]) != _Effects()), None)
    return isinstance(first, Sync)


def insert_barriers(body: list[Stmt], team: Team, hoist: bool) -> None:
    """With `hoist`, one barrier before a loop stands for one in each turn."""
    _Ordering(body, team, hoist).visit(body, _Effects())


class _Ordering:
    def __init__(self, body: list[Stmt], team: Team, hoist: bool) -> None:
        self.team, self.hoist = team, hoist
        self.at_exits = _Effects()
        statements = list(walk(body))
        # An asynchronous operation goes on touching its operands until its wait.
        self.products = _effects([stmt for stmt in statements if isinstance(stmt, Gemm)]).reads
        self.stores = _effects([s for s in statements if isinstance(s, TmaCopy) and s.barrier is None]).reads
        self.copies = _effects([s for s in statements if isinstance(s, Parallel) and s.asynchronous]).writes

    def is_ours(self, stmt: Stmt) -> bool:
        inner = [child.team for block in stmt.blocks for child in block]
        return isinstance(stmt, If | For | Loop) and all(team == self.team and not team.divergent for team in inner)

    def visit(self, block: list[Stmt], pending: _Effects) -> _Effects:
        position = 0
        while position < len(block):
            stmt = block[position]
            unit = [stmt]
            while isinstance(stmt, Role) and position + len(unit) < len(block):  # neighbouring roles run side by side
                if not isinstance(block[position + len(unit)], Role):
                    break
                unit.append(block[position + len(unit)])
            effects = _own_effects(stmt) if self.is_ours(stmt) else _effects(unit)
            hoisted = self.hoist and isinstance(stmt, For | Loop) and not _opens_with_barrier(stmt)
            coming = _effects(unit) if hoisted else effects
            needs_fence = bool(pending.unfenced & coming.by_engines)
            if needs_fence or pending.conflicts(coming):
                everywhere = any(buffer.shared_layout is None for buffer in pending.unfenced & coming.by_engines)
                fence = [Call(ProxyFence(everywhere), site=stmt.site, team=self.team)] * needs_fence
                block[position:position] = [*fence, Sync(site=stmt.site, team=self.team)]
                continue
            pending = self.after(unit, pending, effects)
            position += len(unit)
        return pending

    def after(self, unit: list[Stmt], pending: _Effects, effects: _Effects) -> _Effects:
        stmt = unit[0]
        if isinstance(stmt, Sync):
            return _Effects(unfenced=pending.unfenced)
        if isinstance(stmt, Call) and isinstance(stmt.instruction, ProxyFence):
            return replace(pending, writes=pending.writes | pending.unfenced, unfenced=frozenset())
        if self.is_ours(stmt):
            return self.through(stmt, pending | effects)
        for inner in unit:
            self.order_inside(inner)
        loaded = _roots(*(s.target.buffer for s in walk(unit) if isinstance(s, TmaCopy)))
        if isinstance(stmt, Parallel) and stmt.asynchronous:  # its wait brings its stores
            effects = _Effects(effects.reads)
        pending |= replace(effects, writes=effects.writes - (loaded - effects.unfenced))  # an mbarrier orders those
        for inner in walk(unit):
            if isinstance(inner, WaitGemm):
                pending |= _Effects(self.products)
            elif isinstance(inner, Call) and isinstance(inner.instruction, TmaStoreWait):
                pending |= _Effects(self.stores)
            elif isinstance(inner, Call) and isinstance(inner.instruction, AsyncCopyWait):
                pending |= _Effects(writes=self.copies, unfenced=self.copies)
            elif isinstance(inner, Break | Continue):
                self.at_exits |= pending
        return pending

    def through(self, stmt: Stmt, pending: _Effects) -> _Effects:
        if isinstance(stmt, If):
            return self.visit(stmt.body, pending) | self.visit(stmt.otherwise, pending)
        outer, self.at_exits = self.at_exits, _Effects()
        while (grown := pending | self.visit(stmt.blocks[0], pending) | self.at_exits | _own_effects(stmt)) != pending:
            pending = grown
        self.at_exits = outer
        return pending

    def order_inside(self, stmt: Stmt) -> None:
        if isinstance(stmt, Parallel) or (isinstance(stmt, Role) and not stmt.auto_sync):
            return
        for block in stmt.blocks:
            if block and not block[0].team.divergent:
                insert_barriers(block, block[0].team, self.hoist)
