"""Makes warpgroups take turns to start their overlapped GEMMs, so that one's arithmetic hides behind another's."""

from tilewright._ir import builder
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Var
from tilewright._ir.instructions.sync import MbarrierWait, NamedBarrier
from tilewright._ir.program import Program
from tilewright._ir.statements import WARPGROUP, Assign, Call, For, Let, Role, Stmt, WaitWgmma, Wgmma


def _starts(loop: For) -> tuple[int, int] | None:
    """Where an iteration starts its two GEMMs, if nothing between them waits for another warpgroup."""
    places = [at for at, stmt in enumerate(loop.body) if isinstance(stmt, Wgmma)]
    if len(places) != 2 or not isinstance(wait := loop.body[places[1] + 1], WaitWgmma) or wait.pending != 1:
        return None
    between = (stmt for stmt in loop.body[places[0] + 1 : places[1]] if not isinstance(stmt, Let | Assign))
    free = all(isinstance(stmt, Call) and isinstance(stmt.instruction, MbarrierWait) for stmt in between)
    return (places[0], places[1] + 1) if free else None


def ping_pong(program: Program, consumers: Role) -> None:
    """For the role beside a producer of the compiler's, once all its other barriers are in place."""
    groups = consumers.members.count // 128
    barriers = Var("barriers", int32, (1, 15))

    def visit(loop: Stmt) -> None:
        for block in loop.blocks:
            block[:] = builder.expanded(block, For, visit)
        if not isinstance(loop, For) or (starts := _starts(loop)) is None:
            builder.emit(loop)
            return
        program.named_barriers = [(barriers, groups)]
        with builder.into([]) as calls:
            builder.call(NamedBarrier(wait=True), barriers + WARPGROUP % groups, 256)
            builder.call(NamedBarrier(wait=False), barriers + (WARPGROUP + 1) % groups, 256)
        take, give = calls
        loop.body = [*loop.body[: starts[0]], take, *loop.body[slice(*starts)], give, *loop.body[starts[1] :]]
        with builder.when(groups - 1 == WARPGROUP):
            builder.call(NamedBarrier(wait=False), barriers, 256)
        builder.emit(loop)
        with builder.when(WARPGROUP == 0):  # takes the turn that is left over
            builder.call(NamedBarrier(wait=True), barriers, 256)

    if groups > 1:
        consumers.body = builder.expanded(consumers.body, For, visit)
