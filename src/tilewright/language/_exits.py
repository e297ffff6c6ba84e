"""`T.thread_return`, which becomes a branch around the rest of the kernel."""

from dataclasses import dataclass, replace

from tilewright._ir import arith, builder
from tilewright._ir.dtypes import boolean
from tilewright._ir.expr import Mutable
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assign, Break, For, If, Loop, Parallel, Stmt, walk


@dataclass(eq=False)
class _Return(Stmt):
    pass


def thread_return() -> None:
    """Ends the threads that run this. Those that are left share all later tile operations."""
    builder.emit(_Return())


def _may_return(block: list[Stmt]) -> bool:
    return any(isinstance(stmt, _Return) for stmt in walk(block))


def _must_return(block: list[Stmt]) -> bool:
    return any(isinstance(x, _Return) or (isinstance(x, If) and all(map(_must_return, x.blocks))) for x in block)


def without_returns(body: list[Stmt]) -> list[Stmt]:
    if not _may_return(body):
        return body
    has_returned = Mutable("has_returned", boolean)
    start = Assign(has_returned, arith.lift(False), declares=True, site=body[0].site)
    return [start, *_structured(body, has_returned, in_loop=False)]


def _structured(block: list[Stmt], has_returned: Mutable, in_loop: bool) -> list[Stmt]:
    position = next((at for at, stmt in enumerate(block) if _may_return([stmt])), None)
    if position is None:
        return block
    before, stmt, rest, site = block[:position], block[position], block[position + 1 :], block[position].site
    if isinstance(stmt, _Return):
        noted = [*before, Assign(has_returned, arith.lift(True), site=site)]
        return [*noted, Break(site=site)] if in_loop else noted
    if isinstance(stmt, Parallel):
        place = next(inner.site for inner in walk([stmt]) if isinstance(inner, _Return))
        raise KernelError("T.thread_return cannot stand inside T.Parallel; put the rest of it under an `if`", place)
    if isinstance(stmt, If) and not in_loop and any(map(_must_return, stmt.blocks)):
        body, otherwise = (side if _must_return(side) else side + rest for side in stmt.blocks)
        stmt, rest = replace(stmt, body=body, otherwise=otherwise), []  # so the compiler sees which threads go on
    is_loop = isinstance(stmt, For | Loop)
    for inner in stmt.blocks:
        inner[:] = _structured(inner, has_returned, in_loop or is_loop)
    rest = _structured(rest, has_returned, in_loop)
    if in_loop and is_loop:
        rest = [If(has_returned, body=[Break(site=site)], site=site), *rest]
    elif rest and not in_loop:
        rest = [If(arith.rebuild("not", (has_returned,), boolean), body=rest, site=site)]
    return [*before, stmt, *rest]
