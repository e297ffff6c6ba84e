"""Orders a thread set's own memory accesses, by inserting barriers and proxy fences between those that conflict.

It never adds a wait for another role, or for an asynchronous operation: those are the author's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright._compiler.analysis.accesses import is_async_copy, own_accesses
from tilewright._compiler.analysis.disjoint import kept_apart
from tilewright._ir.buffers import Buffer
from tilewright._ir.instructions import sync
from tilewright._ir.instructions.memory import AsyncCopyWait, Atomic
from tilewright._ir.instructions.tma import TmaStoreWait
from tilewright._ir.statements import (
    BLOCK,
    Break,
    Call,
    Continue,
    For,
    If,
    Loop,
    Parallel,
    Role,
    Stmt,
    Sync,
    ThreadSet,
    TmaCopy,
    WaitWgmma,
    Wgmma,
    walk,
)

Buffers = frozenset[Buffer]
_ARRIVALS = sync.MbarrierArrive, sync.MbarrierArriveAfterCopies, sync.NamedBarrier, sync.ClusterArrive


@dataclass(frozen=True)
class _Effects:
    """Buffers touched since the last barrier, and since the last proxy fence.

    TMA and `wgmma` go through the async proxy. They are ordered after ordinary stores (`unfenced`), and TMA's writes
    after ordinary loads too (`unfenced_reads`), only by a fence.
    """

    reads: Buffers = frozenset()
    writes: Buffers = frozenset()
    atomics: Buffers = frozenset()
    unfenced: Buffers = frozenset()
    unfenced_reads: Buffers = frozenset()
    async_reads: Buffers = frozenset()
    async_writes: Buffers = frozenset()

    def __or__(self, other: _Effects) -> _Effects:
        return _Effects(
            *(mine | theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def fenced(self, everywhere: bool) -> _Effects:
        """A fence serves its own thread, so what it covers needs a barrier again before another thread's TMA."""
        touched = self.unfenced | self.unfenced_reads
        covered = touched if everywhere else touched - _in_global(touched)
        return replace(
            self,
            reads=self.reads | self.unfenced_reads & covered,
            writes=self.writes | self.unfenced & covered,
            unfenced=self.unfenced - covered,
            unfenced_reads=self.unfenced_reads - covered,
        )

    def conflicts(self, later: _Effects) -> Buffers:
        plain, later_plain = self.reads | self.writes, later.reads | later.writes
        return (self.writes | self.atomics) & later_plain | plain & (later.writes | later.atomics)


def _roots(*buffers: Buffer) -> Buffers:
    return frozenset(buffer.root for buffer in buffers if buffer.in_memory)


def _own_effects(stmt: Stmt) -> _Effects:
    touched = list(own_accesses(stmt))
    writes = _roots(*(access.buffer for access in touched if access.writes))
    reads = _roots(*(access.buffer for access in touched if not access.writes))
    effects = _Effects(reads, writes, unfenced=writes, unfenced_reads=reads)
    if isinstance(stmt, Call):
        changed = _roots(*stmt.writes)
        kind = "atomics" if isinstance(stmt.instruction, Atomic) else "writes"
        return effects | _Effects(**{kind: changed, "unfenced": changed})
    if isinstance(stmt, Wgmma):
        operands = _roots(stmt.a.buffer, stmt.b.buffer)
        return effects | _Effects(operands, async_reads=operands)
    if isinstance(stmt, TmaCopy):
        source, target = _roots(stmt.source.buffer), _roots(stmt.target.buffer)
        engine = _Effects(source, async_reads=source, async_writes=target)
        return effects | (engine if stmt.barrier is None else replace(engine, writes=target))
    return effects


def _effects(statements: list[Stmt]) -> _Effects:
    total = _Effects()
    for stmt in walk(statements):
        total |= _own_effects(stmt)
    return total


def _opens_with_barrier(loop: For | Loop) -> bool:
    """Whether each iteration meets a barrier before it touches anything."""
    first = next((stmt for stmt in loop.body if isinstance(stmt, Sync) or _effects([stmt]) != _Effects()), None)
    return isinstance(first, Sync)


def _signals(stmt: Stmt) -> bool:
    """Whether it may tell another role that a tile is free."""
    if not isinstance(stmt, Call):
        return False
    if isinstance(stmt.instruction, sync.MbarrierExpect):
        return stmt.instruction.arrive
    return isinstance(stmt.instruction, _ARRIVALS)


def _in_global(buffers: Buffers) -> Buffers:
    return frozenset(buffer for buffer in buffers if buffer.shared_layout is None)


def insert_barriers(body: list[Stmt], threads: ThreadSet, inferred: bool) -> None:
    """In an `inferred` kernel one barrier before a loop stands for one in each iteration, and tensors may overlap."""
    loads = (stmt for stmt in walk(body) if isinstance(stmt, TmaCopy) and stmt.barrier is not None)
    refilled = _roots(*(load.target.buffer for load in loads))
    apart = kept_apart(body, frozenset(BLOCK)) if inferred else frozenset()
    _Ordering(body, threads, inferred, refilled, apart).visit(body, _Effects())


class _Ordering:
    def __init__(self, body: list[Stmt], threads: ThreadSet, inferred: bool, refilled: Buffers, apart: Buffers) -> None:
        self.apart = apart  # here each thread keeps to its own elements of these
        self.threads, self.inferred, self.refilled = threads, inferred, refilled
        self.at_exits, self.fixed = _Effects(), frozenset(BLOCK)
        statements = list(walk(body))
        # An asynchronous operation goes on touching its operands until its wait.
        self.wgmmas = _effects([stmt for stmt in statements if isinstance(stmt, Wgmma)]).reads
        self.stores = _effects([s for s in statements if isinstance(s, TmaCopy) and s.barrier is None]).reads
        self.copies = _effects([stmt for stmt in statements if is_async_copy(stmt)]).writes

    def is_ours(self, stmt: Stmt) -> bool:
        inner = [child.threads for block in stmt.blocks for child in block]
        return isinstance(stmt, If | For | Loop) and all(
            threads == self.threads and not threads.divergent for threads in inner
        )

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
            hoisted = self.inferred and isinstance(stmt, For | Loop) and not _opens_with_barrier(stmt)
            coming = _effects(unit) if hoisted else effects
            if missing := self.missing_before(unit, pending, coming):
                block[position:position] = [replace(new, site=stmt.site, threads=self.threads) for new in missing]
                continue
            pending = self.after(unit, pending, effects)
            position += len(unit)
        return pending

    def missing_before(self, unit: list[Stmt], pending: _Effects, coming: _Effects) -> list[Stmt]:
        touched = pending.unfenced | pending.unfenced_reads
        crossing = pending.unfenced & coming.async_reads | touched & coming.async_writes
        if self.inferred and _in_global(coming.async_writes):  # the call may be in place
            crossing |= _in_global(touched)
        if crossing:
            return [Call(sync.ProxyFence(everywhere=bool(_in_global(crossing)))), Sync()]
        if pending.conflicts(coming) - self.apart:
            return [Sync()]
        # An arrival does not wait for `ld.shared`, so without a fence the next TMA load could overtake it.
        if touched & self.refilled and not self.is_ours(unit[0]) and any(map(_signals, walk(unit))):
            return [Call(sync.ProxyFence())]
        return []

    def after(self, unit: list[Stmt], pending: _Effects, effects: _Effects) -> _Effects:
        stmt = unit[0]
        if isinstance(stmt, Sync):
            return _Effects(unfenced=pending.unfenced, unfenced_reads=pending.unfenced_reads)
        if isinstance(stmt, Call) and isinstance(stmt.instruction, sync.ProxyFence):
            return pending.fenced(stmt.instruction.everywhere)
        if self.is_ours(stmt):
            return self.through(stmt, pending | effects)
        for inner in unit:
            self.order_inside(inner)
        loaded = _roots(*(s.target.buffer for s in walk(unit) if isinstance(s, TmaCopy)))
        if is_async_copy(stmt):  # its wait brings its stores
            effects = _Effects(effects.reads, unfenced_reads=effects.unfenced_reads)
        pending |= replace(effects, writes=effects.writes - (loaded - effects.unfenced))  # an mbarrier orders those
        for inner in walk(unit):
            if isinstance(inner, WaitWgmma):
                pending |= _Effects(self.wgmmas)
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
        outer, self.at_exits = (self.at_exits, self.apart, self.fixed), _Effects()
        if self.inferred and isinstance(stmt, For | Loop) and not _opens_with_barrier(stmt):
            self.apart |= kept_apart([stmt], self.fixed)  # a barrier before the loop orders all that came earlier
        self.fixed |= {stmt.var} if isinstance(stmt, For) else set()
        while (grown := pending | self.visit(stmt.blocks[0], pending) | self.at_exits | _own_effects(stmt)) != pending:
            pending = grown
        self.at_exits, self.apart, self.fixed = outer
        return pending

    def order_inside(self, stmt: Stmt) -> None:
        if isinstance(stmt, Parallel) or (isinstance(stmt, Role) and not stmt.auto_sync):
            return
        tested = _own_effects(stmt) if self.inferred else _Effects()
        for block in stmt.blocks:
            if block and not block[0].threads.divergent:
                _Ordering(block, block[0].threads, self.inferred, self.refilled, self.apart).visit(block, tested)
