"""Expands tile IR into thread IR, and adds the kernel's opening: addresses, barrier numbers, mbarriers."""

from dataclasses import replace

from tilewright._compiler.analysis.accesses import accesses
from tilewright._compiler.layout.fragments import LayoutConflict, distributed_axes
from tilewright._compiler.layout.inference import Layouts
from tilewright._compiler.lowering.gemm import lower_mma_sync, lower_wait, lower_wgmma
from tilewright._compiler.lowering.predicated import lower_parallel
from tilewright._compiler.lowering.reduce import lower_merge, lower_reduce
from tilewright._compiler.lowering.resources import Resources
from tilewright._compiler.lowering.scalars import Scalars
from tilewright._compiler.lowering.tma import lower_tma
from tilewright._compiler.lowering.vectorized import can_vectorize, lower_vectorized
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Var, expand
from tilewright._ir.instructions.sync import ClusterArrive, ClusterWait, MbarrierInit, MbarrierInitFence
from tilewright._ir.instructions.tma import TensorMapPrefetch
from tilewright._ir.instructions.warp import Shuffle
from tilewright._ir.integers import cdiv
from tilewright._ir.program import Lowered, Program, Size
from tilewright._ir.source import KernelError
from tilewright._ir.statements import (
    SHARED_BASE,
    THREAD,
    WARPGROUP,
    For,
    If,
    Let,
    MergePartials,
    MmaSync,
    Parallel,
    Reduce,
    Role,
    Stmt,
    Sync,
    ThreadSet,
    TmaCopy,
    WaitWgmma,
    Wgmma,
    walk,
)
from tilewright._ir.target import Feature, Target


def _parts_warps(branch: If) -> bool:
    """Whether some whole warps of a role take a branch, by their index."""
    outer, inner = branch.threads, branch.body[0].threads if branch.body else branch.threads
    whole = outer.runs_as_whole(32) and inner.runs_as_whole(32)
    return whole and inner.count % 128 != 0 and inner != outer and expand(branch.condition).free == {THREAD}


class _Tiles(Scalars):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self.holders: dict[Buffer, ThreadSet] = {}
        self.last_role: tuple[If, int] | None = None  # with the end of its warpgroups

    def statement(self, stmt: Stmt) -> None:
        previous, self.last_role = self.last_role, None
        match stmt:
            case Role():
                self.role(stmt, previous)
                return
            case Parallel():
                self.claim(stmt.threads, *(access.buffer for access in accesses(stmt.body)))
                lower_parallel(stmt, self)
            case For() if can_vectorize(stmt):
                lower_vectorized(stmt, self)
            case Wgmma():
                self.claim(stmt.threads, stmt.a.buffer, stmt.c.buffer)
                lower_wgmma(stmt, self)
            case MmaSync():
                self.claim(stmt.threads, stmt.a, stmt.c)
                lower_mma_sync(stmt, self)
            case WaitWgmma():
                lower_wait(stmt, self)
            case TmaCopy():
                lower_tma(stmt, self)
            case Reduce():
                self.claim(stmt.threads, stmt.source, stmt.target)
                lower_reduce(stmt, self.resources)
            case MergePartials():
                lower_merge(stmt, self.resources)
            case Sync(whole_block=True) if (
                stmt.threads.divergent or stmt.threads.count < self.resources.program.threads
            ):
                raise KernelError("T.sync_grid needs all the threads of a block, but here only some may run")
            case Sync():
                self.resources.sync(stmt.threads)
            case If() if _parts_warps(stmt):
                # Through a shuffle, so that ptxas sees whole warps branch, and lets them use uniform registers.
                test = builder.compute(Shuffle("idx"), int32, arith.cast(self.value(stmt.condition), int32), 0)
                super().statement(replace(stmt, condition=test != 0))
            case _:
                super().statement(stmt)
        self.last_role = None

    def block(self, statements: list[Stmt]) -> list[Stmt]:
        self.last_role = None
        return super().block(statements)

    def claim(self, threads: ThreadSet, *buffers: Buffer) -> None:
        for buffer in buffers:
            spread = buffer.scope is Scope.FRAGMENT and distributed_axes(self.resources.layouts[buffer])
            holder = self.holders.setdefault(buffer, threads) if spread else threads
            if holder != threads:
                raise LayoutConflict(buffer, f"is held by {holder}, but used here by {threads}")

    def role(self, role: Role, previous: tuple[If, int] | None) -> None:
        """Neighbouring roles become one chain of branches, without which ptxas ignores register budgets."""
        first = role.members.first // 128
        end = first + cdiv(role.members.count * role.members.copies, 128)
        chained = previous is not None and previous[1] <= first
        last = 128 * end >= self.resources.program.threads
        # The last role of a chain that covers the block needs no test, so ptxas sees every thread take a budget.
        covered = previous[1] if previous and chained else 0
        test = (first <= WARPGROUP if first > covered else arith.lift(True)) & (True if last else end > WARPGROUP)
        branch = If(test, body=self.block(role.body), site=role.site)
        if previous and chained:
            previous[0].otherwise.append(branch)
        else:
            builder.emit(branch)
        self.last_role = (branch, end) if first == covered else None


def _start_barriers(resources: Resources) -> None:
    program = resources.program
    if resources.tensor_maps:
        with builder.when(min(32, program.threads - 1) == THREAD):
            for tensor_map in resources.tensor_maps.values():
                builder.call(TensorMapPrefetch(), tensor_map.var)
    if program.barriers:
        with builder.when(THREAD == 0):
            for barriers in program.barriers:
                for index, count in enumerate(barriers.counts):
                    builder.call(MbarrierInit(), barriers.buffer.locate([arith.lift(index)]), count)
            if resources.target.has(Feature.TMA):
                builder.call(MbarrierInitFence())
    if program.cluster > 1:  # also, no block may touch another before that one has started
        builder.call(ClusterArrive(relaxed=True))
        builder.call(ClusterWait())
    elif program.barriers:
        resources.sync(program.everyone)


def lower_to_threads(program: Program, layouts: Layouts, target: Target) -> Lowered:
    resources = Resources(program, layouts, target)
    with builder.into([]) as opening, builder.standing_for(Stmt(site=program.site)):
        for var, count in program.named_barriers:
            builder.emit(Let(var, arith.lift(resources.named_barriers(count))))
        body = _Tiles(resources).block(program.body)
        allocations = resources.place_shared_memory()
        for allocation in allocations:
            builder.emit(Let(allocation.var, SHARED_BASE + allocation.offset))
        _start_barriers(resources)
        resources.declare_parities()
        if any(WARPGROUP in value.free for stmt in walk(body) for value in stmt.expressions()):
            builder.emit(Let(WARPGROUP, arith.rebuild("uniform", (THREAD // 128,), int32)))
    body = opening + body
    params = set(program.params)
    nodes = (node for stmt in walk(body) for node in stmt.nodes())
    used = dict.fromkeys(node for node in nodes if isinstance(node, Size) or (isinstance(node, Var) and node in params))
    maps = list(resources.tensor_maps.values())
    arguments = [tensor_map.var for tensor_map in maps] + sorted(used, key=lambda var: -var.dtype.bits)
    return Lowered(program, body, arguments, maps, allocations, resources.alignment, resources.written)
