"""Pipelines loops without a producer: the author's threads start each iteration's copies early, by `cp.async`."""

from dataclasses import replace
from itertools import groupby

from tilewright._compiler.analysis.accesses import changed_by, may_change, touched_by
from tilewright._compiler.analysis.control_flow import leaves_its_loop
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._compiler.layout.inference import coalesced_for
from tilewright._compiler.layout.vectorize import vector_atom
from tilewright._compiler.normalize.copies import expand_copies
from tilewright._compiler.pipelining.candidates import InStage, Refill, drop_unused_tiles, staged_tile
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Scope
from tilewright._ir.expr import Expr
from tilewright._ir.instructions.memory import AsyncCopyCommit, AsyncCopyWait
from tilewright._ir.instructions.sync import ProxyFence
from tilewright._ir.program import Program
from tilewright._ir.statements import (
    Assign,
    Call,
    Copy,
    For,
    Let,
    Parallel,
    Stmt,
    Store,
    Sync,
    Wgmma,
    named_in,
    set_in,
    walk,
)

_Staged = list[tuple[Refill, Buffer]]


def pipeline_with_cp_async(program: Program, refills: list[Refill], most_stages: int) -> None:
    calls = (stmt.instruction for stmt in walk(program.body) if isinstance(stmt, Call))
    if program.is_scheduled or any(isinstance(x, AsyncCopyCommit) for x in calls):  # the author counts the groups
        return

    def visit(block: list[Stmt]) -> bool:
        """Innermost loops first. Returns whether the block now holds a pipelined one."""
        found = False
        for stmt in list(block):
            nested = [visit(inner) for inner in stmt.blocks]
            found = found or any(nested)
            if isinstance(stmt, For) and not any(nested) and (stages := min(stmt.stages, most_stages)) > 1:
                own = [refill for refill in refills if refill.block is stmt.body and _can_prefetch(refill, stmt)]
                if own := [refill for refill in own if sum(other.tile is refill.tile for other in own) == 1]:
                    staged = [(refill, staged_tile(program, refill.tile, stages)) for refill in own]
                    with builder.into([]) as pipelined, builder.standing_for(stmt):
                        _pipeline(stmt, staged, stages)
                    position, found = block.index(stmt), True
                    block[position : position + 1] = pipelined
        return found

    if not visit(program.body) and program.regroups_accesses:
        _start_together(refills)
    drop_unused_tiles(program, {refill.tile for refill in refills})


def _start_together(refills: list[Refill]) -> None:
    """Neighbouring loads that no pipeline takes then wait for memory once, and not once each."""
    suited = {refill.copy for refill in refills if _suits_cp_async(refill)}
    sources = {refill.copy: refill.source for refill in refills}
    for block in {id(refill.block): refill.block for refill in refills}.values():
        with builder.into([]) as regrouped:
            for is_suited, group in groupby(block, lambda stmt: stmt in suited):
                run = list(group)
                copies = [stmt for stmt in run if is_suited and isinstance(stmt, Copy)]
                tiles = {copy.target.buffer for copy in copies}
                if len(tiles) < max(len(run), 2) or any(touched_by([x]) & tiles != {x.target.buffer} for x in copies):
                    regrouped.extend(run)
                    continue
                regrouped.extend(replace(copy, source=sources[copy], asynchronous=True) for copy in copies)
                with builder.standing_for(run[-1]):
                    builder.call(AsyncCopyCommit())
                    builder.call(AsyncCopyWait(0))
        block[:] = regrouped


def _leading_names(refill: Refill) -> list[Let]:
    """The names, given earlier in the iteration, that a copy's source needs."""
    needed, names = named_in([refill.copy]), []
    for stmt in reversed(refill.block[: refill.block.index(refill.copy)]):
        if isinstance(stmt, Let) and stmt.var in needed:
            needed |= stmt.value.free
            names.append(stmt)
    return names[::-1]


def _can_prefetch(refill: Refill, loop: For) -> bool:
    if any(leaves_its_loop(loop.body)) or loop.step.lo < 0 < loop.step.hi:
        return False
    leading, changed = [*_leading_names(refill), refill.copy], changed_by(loop.body)
    if not set_in(loop.body, Assign).isdisjoint(named_in(leading)):
        return False
    for buffer in touched_by(leading) - {refill.tile}:
        if may_change(buffer, changed) if buffer.scope is Scope.GLOBAL else buffer in changed:
            return False
    return _suits_cp_async(refill)


def _suits_cp_async(refill: Refill) -> bool:
    (copy,) = expand_copies([replace(refill.copy, source=refill.source)])
    (store,) = copy.blocks[0]
    assert isinstance(copy, Parallel) and isinstance(store, Store) and isinstance(store.value, Load)
    copy.layout = coalesced_for(copy)
    aligned = refill.tile.shared_layout is not None and refill.tile.shared_layout.bytes % 16 == 0
    return aligned and vector_atom(copy, store.value, Load(store.buffer, store.indices)) is not None


def _start_copies(loop: For, staged: _Staged, index: Expr, stage: Expr) -> None:
    """Those of the iteration at `index`, as one group. It is empty past the loop's end."""
    with builder.when(index < loop.stop if loop.step.lo >= 0 else index > loop.stop):
        ahead = Rewriter({loop.var: builder.let(arith.within(index, loop.var.lo, loop.var.hi), loop.var.name)})
        for refill, stages_tile in staged:
            for name in _leading_names(refill):
                if name.var not in ahead.values:
                    ahead.values[name.var] = builder.let(ahead.value(name.value), name.var.name)
            target = InStage(refill.tile, stages_tile, stage).region(refill.copy.target)
            builder.emit(Copy(ahead.region(refill.source), target, True, site=refill.copy.site, threads=loop.threads))
    builder.call(AsyncCopyCommit())


def _pipeline(loop: For, staged: _Staged, stages: int) -> None:
    with builder.inside(For.counting("early", stages - 1, unroll=True)) as early:
        _start_copies(loop, staged, loop.start + loop.step * early.var, early.var)
    state = builder.variable(arith.lift(0), "stage")
    body = list(loop.body)
    with builder.inside(replace(loop, body=[])):
        stage = builder.let(arith.within(state, 0, stages - 1), "stage")
        builder.emit(Assign(state, arith.select(stage == stages - 1, 0, stage + 1)))
        builder.call(AsyncCopyWait(stages - 2))
        if any(isinstance(stmt, Wgmma) for stmt in walk(body)):
            builder.call(ProxyFence())
        builder.emit(Sync())
        free = builder.let(arith.select(stage == 0, stages - 1, stage - 1), "free")
        _start_copies(loop, staged, loop.var + loop.step * (stages - 1), arith.within(free, 0, stages - 1))
        for position, stmt in enumerate(body):
            moved = [] if any(stmt is refill.copy for refill, _ in staged) else [stmt]
            for refill, stages_tile in staged:
                if position in refill.uses:
                    moved = InStage(refill.tile, stages_tile, stage).block(moved)
            for new in moved:
                builder.emit(new)
