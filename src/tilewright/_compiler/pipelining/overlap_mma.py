"""Lets a loop's last product run beside the next turn's arithmetic, as attention's second product beside its softmax.

for each turn:                    first product; arithmetic            (of the first turn)
    first product                 for each further turn:
    arithmetic            ->          start the first product, and the last one of the turn before
    last product                      arithmetic, with each wait as late as it can stand
                                  last product                         (of the last turn)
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
    Gemm,
    Let,
    Print,
    Stmt,
    Sync,
    WaitGemm,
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
    """What replaces the loop, if the rest of its body from `start`, which holds the last product, may run late."""
    head, tail = loop.body[:start], loop.body[start:]
    products = [stmt for stmt in walk(loop.body) if isinstance(stmt, Gemm)]
    if len(products) != 2 or products[0] not in head or products[1] not in tail or any(leaves_its_loop(loop.body)):
        return None
    first, last = head.index(products[0]) + 1, tail.index(products[1]) + 1  # where their waits stand
    if products[1].a.buffer.scope is not Scope.FRAGMENT or touched_by(tail[last:]) or loop.step.lo <= 0:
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
        late, wait = Rewriter().block(tail), WaitGemm(1, site=loop.site, team=loop.team)
        # ptxas lifts a wait for products over any arithmetic, but not over the branch in a repeated wait for a tile.
        border = [replace(x) for x in late[:last] if isinstance(x, Call) and isinstance(x.instruction, MbarrierWait)]
        body = [*head[:first], *late[:last], wait, *beside, *border[:1], *late[last:], *after]
        for stmt in replace(loop, start=loop.start + loop.step, body=body), *tail:
            builder.emit(stmt)
    return result
