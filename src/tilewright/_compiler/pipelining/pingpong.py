"""Makes warpgroups take turns to start their overlapped products, so that one's arithmetic hides behind another's."""

from tilewright._ir import builder
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Var
from tilewright._ir.instructions.sync import MbarrierWait, NamedBarrier
from tilewright._ir.program import Program
from tilewright._ir.statements import WARPGROUP, Assign, Call, For, Gemm, Let, Stmt, WaitGemm


def _starts(loop: For) -> tuple[int, int] | None:
    """Where a turn starts its two products, if nothing between them waits for another warpgroup."""
    places = [at for at, stmt in enumerate(loop.body) if isinstance(stmt, Gemm)]
    if len(places) != 2 or not isinstance(wait := loop.body[places[1] + 1], WaitGemm) or wait.pending != 1:
        return None
    between = (stmt for stmt in loop.body[places[0] + 1 : places[1]] if not isinstance(stmt, Let | Assign))
    free = all(isinstance(stmt, Call) and isinstance(stmt.instruction, MbarrierWait) for stmt in between)
    return (places[0], places[1] + 1) if free else None


def alternate_warpgroups(program: Program) -> None:
    """For a program with a producer of the compiler's, once all its other barriers are in place."""
    consumers = program.body[-2].blocks[0]
    groups = consumers[0].team.count // 128
    turns = Var("turns", int32, (1, 15))

    def visit(loop: Stmt) -> None:
        for block in loop.blocks:
            block[:] = builder.expanded(block, For, visit)
        if not isinstance(loop, For) or (starts := _starts(loop)) is None:
            builder.emit(loop)
            return
        program.named_barriers = [(turns, groups)]
        with builder.into([]) as calls:
            builder.call(NamedBarrier(wait=True), turns + WARPGROUP % groups, 256)
            builder.call(NamedBarrier(wait=False), turns + (WARPGROUP + 1) % groups, 256)
        take, give = calls
        loop.body = [*loop.body[: starts[0]], take, *loop.body[slice(*starts)], give, *loop.body[starts[1] :]]
        with builder.when(groups - 1 == WARPGROUP):
            builder.call(NamedBarrier(wait=False), turns, 256)
        builder.emit(loop)
        with builder.when(WARPGROUP == 0):  # takes the turn that is left over
            builder.call(NamedBarrier(wait=True), turns, 256)

    if groups > 1:
        consumers[:] = builder.expanded(consumers, For, visit)
