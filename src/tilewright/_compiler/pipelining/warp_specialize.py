"""Warp specialization: a producer role loads a loop's tiles by TMA, some stages ahead of the author's threads."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from tilewright._compiler.analysis.accesses import touched_by
from tilewright._compiler.analysis.control_flow import leaves_its_loop
from tilewright._compiler.lowering.tma import fits_tma
from tilewright._compiler.mma.registers import RESERVED, registers_at_entry
from tilewright._compiler.mma.wgmma import operand_layouts
from tilewright._compiler.pipelining.candidates import InStage, Refill, drop_unused_tiles, staged_tile
from tilewright._compiler.pipelining.overlap_mma import overlapped
from tilewright._compiler.pipelining.producer_slice import Slicer
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.dtypes import int32, uint64
from tilewright._ir.expr import Expr, Mutable
from tilewright._ir.instructions import sync
from tilewright._ir.layouts import SharedLayout
from tilewright._ir.program import Barriers, Program, shared_tile
from tilewright._ir.statements import (
    THREAD,
    Assign,
    Call,
    For,
    If,
    Let,
    Role,
    Stmt,
    ThreadSet,
    TmaCopy,
    WaitWgmma,
    Wgmma,
    walk,
)

# For each number of consumer warpgroups, the registers of a producer's thread and of a consumer's.
_BUDGETS = {2: (24, 240), 3: (32, 160)}
_AROUND_WGMMAS = 40  # registers that a thread needs beside its GEMMs' operands


@dataclass(eq=False)
class _Pipeline:
    """Stages that hold one or more tiles. Each role counts in `state` how many it has passed."""

    stages: int
    full: Buffer
    empty: Buffer
    state: Mutable
    tiles: dict[Buffer, Buffer] = field(default_factory=dict)

    def next_stage(self) -> tuple[Expr, Expr]:
        """Its stage, and the parity of its phase."""
        state = builder.let(arith.within(self.state, 0, 2 * self.stages - 1), "state")
        builder.emit(Assign(self.state, arith.select(state == 2 * self.stages - 1, 0, state + 1)))
        return builder.let(state % self.stages, "stage"), state // self.stages

    def release(self, stage: Expr) -> None:
        """`insert_barriers` adds the proxy fence that ordinary loads and stores of the stage need."""
        builder.call(sync.WarpSync())
        with builder.when(THREAD % 32 == 0):
            builder.call(sync.MbarrierArrive(), self.empty.locate([stage]))


def _stages(refill: Refill) -> int:
    return refill.loop.stages if isinstance(refill.loop, For) else 0


@dataclass(frozen=True)
class Specialization:
    """What later passes need to know of a program that has got a producer."""

    consumers: ThreadSet
    staged_tiles: frozenset[Buffer]

    def consumer_role(self, program: Program) -> Role:
        return next(stmt for stmt in program.body if isinstance(stmt, Role) and stmt.members == self.consumers)


def warp_specialize(program: Program, refills: list[Refill], most_stages: int) -> Specialization | None:
    """None if no copy can go to a producer."""
    calls = (stmt for stmt in walk(program.body) if isinstance(stmt, Call))
    if program.is_scheduled or not all(_suits_a_consumer(call, program) for call in calls):
        return None
    if program.threads % 32 or not _leaves_registers(program):
        return None
    slicer = Slicer(program)
    fitting = [x for x in refills if fits_tma(program, x.source, x.copy.target) and slicer.can_run_ahead(x.copy)]
    chosen = [refill for refill in fitting if _stages(refill)]
    if not chosen:
        return None
    # What is loaded once before the first such loop may as well come the same way.
    start = next(at for at, stmt in enumerate(program.body) if chosen[0].copy in set(walk([stmt])))
    chosen = [refill for refill in fitting if refill.copy in program.body[:start]] + chosen
    return _Specializer(program, chosen, most_stages).run(slicer)


def _suits_a_consumer(call: Call, program: Program) -> bool:
    """Barrier 0 would count the producer too, and one inside a loop could meet those of the ping-pong."""
    if isinstance(call.instruction, sync.NamedBarrier):
        return call in program.body and call.expressions()[0].lo > 0
    return not call.instruction.needs()


def _held_by_wgmmas(program: Program) -> int:
    """How many registers of a thread the operands of all `wgmma`s take."""
    layouts = dict(pair for stmt in walk(program.body) if isinstance(stmt, Wgmma) for pair in operand_layouts(stmt))
    return sum(layout.registers * buffer.dtype.bits // 32 for buffer, layout in layouts.items())


def _budgets(program: Program) -> tuple[int, int] | None:
    """A producer that is a whole warpgroup can give its registers away. Otherwise one warp is enough."""
    tight = _held_by_wgmmas(program) + _AROUND_WGMMAS + RESERVED > registers_at_entry(program.threads + 32, 1)
    return _BUDGETS.get(program.threads // 128) if tight and program.threads % 128 == 0 else None


def _can_overlap(program: Program) -> bool:
    """Running GEMMs side by side takes registers, which a single warpgroup's block had better leave to others."""
    budgets = _budgets(program)
    limit = budgets[1] if budgets else registers_at_entry(program.threads + 32, program.blocks_per_sm)
    return program.threads > 128 and _held_by_wgmmas(program) + _AROUND_WGMMAS + RESERVED <= limit


def _leaves_registers(program: Program) -> bool:
    if program.threads > 384 or program.threads % 128:
        return False
    widest = max((stmt.c.shape[1] for stmt in walk(program.body) if isinstance(stmt, Wgmma)), default=0)
    at_entry = registers_at_entry(program.threads + 32, program.blocks_per_sm)
    if program.blocks_per_sm > 1:
        return _held_by_wgmmas(program) + RESERVED <= at_entry
    return program.threads < 384 or (min(widest, 256) // 2 + RESERVED <= at_entry and _held_by_wgmmas(program) <= 128)


class _Specializer:
    def __init__(self, program: Program, refills: list[Refill], most_stages: int) -> None:
        self.program, self.consumers = program, program.everyone
        self.groups = self._grouped(refills)
        self.pipelines: dict[Buffer, _Pipeline] = {}
        self.stages: dict[Stmt, list[InStage]] = defaultdict(list)  # where each statement finds its tiles
        self.before: dict[Stmt, list[Stmt]] = defaultdict(list)
        self.after: dict[Stmt, list[Stmt]] = defaultdict(list)
        self.last_waits: dict[Stmt, Stmt] = {}  # in each loop, where the wait for its last tile begins
        for group in self.groups:
            if group[0].tile not in self.pipelines:
                wanted = max(_stages(refill) for refill in refills if refill.tile is group[0].tile)
                self._add_pipeline([refill.tile for refill in group], max(min(wanted, most_stages), 1))

    @staticmethod
    def _grouped(refills: list[Refill]) -> list[list[Refill]]:
        """Neighbouring copies whose tiles are needed and freed together share their barriers."""
        counts = Counter(refill.tile for refill in refills)
        groups: list[list[Refill]] = []
        for refill in refills:
            last = groups[-1][-1] if groups else None
            together = last and last.block is refill.block and counts[last.tile] == counts[refill.tile] == 1
            if last and together and (last.uses[0], last.uses[-1]) == (refill.uses[0], refill.uses[-1]):
                groups[-1].append(refill)
            else:
                groups.append([refill])
        return groups

    def _add_pipeline(self, tiles: list[Buffer], stages: int) -> None:
        def barriers(state: str, arrivals: int) -> Buffer:
            buffer = shared_tile(f"{tiles[0].name}.{state}", uint64, SharedLayout((stages,), 8, 0), tiles[0].site)
            self.program.tiles.append(buffer)
            self.program.barriers.append(Barriers(buffer, (arrivals,) * stages))
            return buffer

        state = Mutable(f"{tiles[0].name}_state", int32)
        pipeline = _Pipeline(stages, barriers("full", 1), barriers("empty", self.consumers.count // 32), state)
        for tile in tiles:
            pipeline.tiles[tile], self.pipelines[tile] = staged_tile(self.program, tile, stages), pipeline

    def run(self, slicer: Slicer) -> Specialization:
        program, count, budgets = self.program, self.consumers.count, _budgets(self.program)
        loader = ThreadSet(count, 1)
        loads = slicer.sliced(self._loads(loader), loader)
        for block in {id(group[0].block): group[0].block for group in self.groups}.values():
            self._consume(block)
        consumed = self._in_stages(program.body)
        producers = ThreadSet(count, 128 if budgets else 32)
        consumer_role = Role(self.consumers, site=program.site)
        producer_role = Role(producers, auto_sync=False, site=program.site)
        elected = If(arith.binary("eq", THREAD, count), body=loads, site=program.site, threads=producers)
        self._fill(consumer_role, consumed, sync.SetRegisters(budgets[1], increase=True) if budgets else None)
        self._fill(producer_role, [elected], sync.SetRegisters(budgets[0], increase=False) if budgets else None)
        program.body, program.block_shape = [consumer_role, producer_role], (count + producers.count,)
        drop_unused_tiles(program, set(self.pipelines))
        staged = (tile for pipeline in self.pipelines.values() for tile in pipeline.tiles.values())
        return Specialization(self.consumers, frozenset(staged))

    def _fill(self, role: Role, body: list[Stmt], budget: sync.SetRegisters | None) -> None:
        with builder.into(role.body), builder.standing_for(Stmt(site=role.site, threads=role.members)):
            if budget:
                builder.call(budget)
            for pipeline in dict.fromkeys(self.pipelines.values()):
                builder.emit(Assign(pipeline.state, arith.lift(0), declares=True))
        role.body += body

    def _loads(self, loader: ThreadSet) -> dict[Stmt, list[Stmt]]:
        """What the producer does in place of each copy."""
        loads: dict[Stmt, list[Stmt]] = {}
        for group in self.groups:
            pipeline, size = self.pipelines[group[0].tile], sum(x.tile.bytes for x in group)
            for refill in group:
                with builder.into([]) as loads[refill.copy], builder.standing_for(replace(refill.copy, threads=loader)):
                    if refill is group[0]:
                        stage, phase = pipeline.next_stage()
                        builder.call(sync.MbarrierWait(), pipeline.empty.locate([stage]), 1 - phase)
                        builder.call(sync.MbarrierExpect(arrive=True), pipeline.full.locate([stage]), size)
                    target = InStage(refill.tile, pipeline.tiles[refill.tile], stage).region(refill.copy.target)
                    builder.emit(TmaCopy(refill.source, target, pipeline.full.locate([stage])))
        return loads

    def _consume(self, block: list[Stmt]) -> None:
        """Drops a block's copies, and puts a wait before each tile's first use and a release after its last."""
        groups = [group for group in self.groups if group[0].block is block]
        before: dict[int, list[Stmt]] = defaultdict(list)
        after: dict[int, list[Stmt]] = defaultdict(list)
        loop = self._overlapping_loop(groups)
        for group in groups:
            pipeline, first, last = self.pipelines[group[0].tile], group[0].uses[0], group[0].uses[-1]
            users = block[first : last + 1]
            with builder.standing_for(group[0].copy):
                with builder.into(before[first]):
                    stage, phase = pipeline.next_stage()
                    builder.call(sync.MbarrierWait(), pipeline.full.locate([stage]), phase)
                if loop:
                    with builder.into(after[len(block) - 1]):
                        self._release_one_iteration_late(loop, pipeline, stage)
                else:
                    done = last + 1 if isinstance(block[last], Wgmma) else last  # its wait comes next
                    with builder.into(after[done]):
                        pipeline.release(stage)
            for refill in group:
                for user in users:
                    self.stages[user].append(InStage(refill.tile, pipeline.tiles[refill.tile], stage))
        around = groups[0][0].loop
        deep = all(self.pipelines[group[0].tile].stages > 1 for group in groups)  # or the producer could be stuck
        if around and around.body is block and deep and not loop and _can_overlap(self.program):
            self.last_waits[around] = before[max(group[0].uses[0] for group in groups)][0]
        dropped: set[Stmt] = {refill.copy for group in groups for refill in group}
        if loop:
            waits = [stmt for stmt in block if isinstance(stmt, WaitWgmma)]
            dropped.update(waits[:-1])
            waits[-1].pending = len(waits)
        rewritten = []
        for index, stmt in enumerate(block):
            rewritten += before[index]
            if stmt not in dropped:
                rewritten.append(stmt)
            rewritten += after[index]
        block[:] = rewritten

    def _overlapping_loop(self, groups: list[list[Refill]]) -> For | None:
        """The loop, if it only multiplies what is loaded: an iteration's GEMMs can then run on into the next."""
        loop, block = groups[0][0].loop, groups[0][0].block
        copies = {refill.copy for group in groups for refill in group}
        if not isinstance(loop, For) or loop.body is not block or any(leaves_its_loop(block)):
            return None
        wgmmas = [stmt for stmt in block if isinstance(stmt, Wgmma)]
        others = [stmt for stmt in block if stmt not in copies and not isinstance(stmt, Wgmma | WaitWgmma)]
        if not all(isinstance(x, Let) and all(b.scope is Scope.GLOBAL for b in touched_by([x])) for x in others):
            return None
        tiles = [refill.tile for group in groups for refill in group]
        deep = all(self.pipelines[tile].stages > 1 for tile in tiles) and len(set(tiles)) == len(tiles)
        in_shared = all(gemm.a.buffer.scope is Scope.SHARED for gemm in wgmmas)
        return loop if deep and in_shared and 0 < len(wgmmas) <= 4 and isinstance(block[-1], WaitWgmma) else None

    def _release_one_iteration_late(self, loop: For, pipeline: _Pipeline, stage: Expr) -> None:
        held = Mutable("held", int32)
        with builder.when(held >= 0):
            pipeline.release(held)
        builder.emit(Assign(held, stage))
        with builder.into(self.before[loop]):
            builder.emit(Assign(held, arith.lift(-1), declares=True))
        with builder.into(self.after[loop]):
            if not self.after[loop]:
                builder.emit(WaitWgmma(0))
            with builder.when(held >= 0):
                pipeline.release(held)

    def _in_stages(self, block: list[Stmt]) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            for inner in stmt.blocks:
                inner[:] = self._in_stages(inner)
            moved = [stmt]
            if isinstance(stmt, For) and (wait := self.last_waits.get(stmt)) in stmt.body:
                moved = overlapped(stmt, stmt.body.index(wait)) or moved
            for rewriter in self.stages[stmt]:
                moved = rewriter.block(moved)
            result += self.before[stmt] + moved + self.after[stmt]
        return result
