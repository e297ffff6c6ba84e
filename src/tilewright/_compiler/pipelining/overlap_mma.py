"""Lets a loop's last GEMM run beside the next iteration's arithmetic, as attention's second GEMM beside its softmax.

for each iteration:           first GEMM; arithmetic            (of the first iteration)
    first GEMM                for each further iteration:
    arithmetic          ->        start the first GEMM, and the last one of the iteration before
    last GEMM                     arithmetic, with each wait as late as it can stand
                              last GEMM                         (of the last iteration)
"""

from dataclasses import replace

from tilewright._compiler.analysis.accesses import changed_by, touched_by
from tilewright._compiler.analysis.control_flow import leaves_its_loop
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir import builder
from tilewright._ir.buffers import Scope
from tilewright._ir.instructions.sync import MbarrierWait
from tilewright._ir.statements import (
    Assert,
    Assign,
    Call,
    For,
    Let,
    Print,
    Stmt,
    Sync,
    WaitWgmma,
    Wgmma,
    named_in,
    set_in,
    walk,
)


def _conflict(one: list[Stmt], other: list[Stmt]) -> bool:
    pairs = (one, other), (other, one)
    return any(
        changed_by(a) & touched_by(b) or set_in(a, Let, Assign) & (named_in(b) | set_in(b, Let, Assign))
        for a, b in pairs
    )


def _only_computes(stmt: Stmt) -> bool:
    """Whether its buffers and variables tell all that its place in the order depends on."""
    acts = any(isinstance(inner, Assert | Call | Print | Sync) for inner in walk([stmt]))
    return not acts and all(buffer.scope is not Scope.GLOBAL for buffer in changed_by([stmt]))


def overlapped(loop: For, start: int) -> list[Stmt] | None:
    """What replaces the loop, if the rest of its body from `start`, which holds the last GEMM, may run late."""
    head, tail = loop.body[:start], loop.body[start:]
    wgmmas = [stmt for stmt in walk(loop.body) if isinstance(stmt, Wgmma)]
    if len(wgmmas) != 2 or wgmmas[0] not in head or wgmmas[1] not in tail or any(leaves_its_loop(loop.body)):
        return None
    first, last = head.index(wgmmas[0]) + 1, tail.index(wgmmas[1]) + 1  # where their waits stand
    if wgmmas[1].a.buffer.scope is not Scope.FRAGMENT or touched_by(tail[last:]) or loop.step.lo <= 0:
        return None
    if _conflict(head[:first], tail) or not named_in(tail).isdisjoint({loop.var, *set_in(head, Let, Assign)}):
        return None
    beside: list[Stmt] = []
    after: list[Stmt] = []
    for stmt in head[first + 1 :]:
        held_back = after and not all(map(_only_computes, [*after, stmt]))
        (after if held_back or _conflict([stmt], tail + after) else beside).append(stmt)

    with builder.into([]) as result, builder.standing_for(loop), builder.when(loop.start < loop.stop):
        for stmt in Rewriter({loop.var: loop.start}).block(head):
            builder.emit(stmt)
        late, wait = Rewriter().block(tail), WaitWgmma(1, site=loop.site, threads=loop.threads)
        # ptxas lifts a wait for GEMMs over any arithmetic, but not over the branch in a repeated wait for a tile.
        border = [replace(x) for x in late[:last] if isinstance(x, Call) and isinstance(x.instruction, MbarrierWait)]
        body = [*head[:first], *late[:last], wait, *beside, *border[:1], *late[last:], *after]
        for stmt in replace(loop, start=loop.start + loop.step, body=body), *tail:
            builder.emit(stmt)
    return result
