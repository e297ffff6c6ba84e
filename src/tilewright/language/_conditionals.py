"""Expressions that evaluate only one of their sides: `a if c else b`, `and`, `or` and `T.if_then_else`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer
from tilewright._ir.dtypes import DType, boolean
from tilewright._ir.expr import Const, Expr, Op
from tilewright._ir.expr import walk as walk_expr
from tilewright._ir.statements import Assign, Call, If, Let, Stmt, walk
from tilewright._ir.tracer import active
from tilewright.language._reads import Reading, this_point, without_points
from tilewright.language._scopes import current

Lazy = Callable[[], Any]
_DIVISIONS = "floordiv", "floormod", "ceildiv", "truncdiv", "truncmod"


def is_run_time(value: Any) -> bool:
    return isinstance(value, Expr) and not isinstance(value, Const)


def _common_type(a: Any, b: Any) -> DType:
    return arith.common_type(arith.lift(a).dtype, arith.lift(b).dtype)


def _folded(picked: Lazy, other: Lazy) -> Any:
    """The test has folded to a constant, as `bx == 0` does in a grid of one block. The type must not depend on that."""
    value, trace = picked(), current()
    if not arith.is_scalar(value) or trace.is_side_unused:
        return value
    dtype, tiles, outdated = arith.lift(value).dtype, len(trace.program.tiles), trace.containers.outdated
    trace.containers.outdated, trace.is_side_unused = {}, True
    with suppress(Exception), trace.run_time_block([]):  # the test may be all that makes that side valid
        dtype = _common_type(value, other())
    trace.containers.outdated, trace.is_side_unused = outdated, False
    kept: set[Buffer] = {barriers.buffer for barriers in trace.program.barriers}
    trace.program.tiles[tiles:] = [tile for tile in trace.program.tiles[tiles:] if tile in kept]
    return arith.cast(value, dtype)


def _is_harmless(stmt: Stmt) -> bool:
    """Whether it may as well run where its side is not picked."""
    if not isinstance(stmt, Let) or not stmt.value.pure:
        return False
    divisions = (node for node in walk_expr(stmt.value) if isinstance(node, Op) and node.op in _DIVISIONS)
    return all(isinstance(division.args[1], Const) for division in divisions)


def _may_run_anyway(statements: list[Stmt]) -> bool:
    """For the sides of `T.if_then_else`. A shuffle or a vote needs its whole warp, whichever side each lane picks."""
    if all(map(_is_harmless, statements)):
        return True
    calls = [stmt for stmt in statements if isinstance(stmt, Call)]
    only_computes = all(isinstance(stmt, Let | Call) for stmt in statements)
    return only_computes and bool(calls) and not any(call.instruction.touches_memory for call in calls)


def choose(test: Any, chosen: Lazy, otherwise: Lazy, may_run_anyway: Callable[[list[Stmt]], bool] | None = None) -> Any:
    if not isinstance(test, Expr):
        return chosen() if test else otherwise()
    if isinstance(test, Const):
        return _folded(chosen, otherwise) if test else _folded(otherwise, chosen)
    return _at_run_time(test, chosen, otherwise, may_run_anyway)


def _at_run_time(
    test: Expr, chosen: Lazy, otherwise: Lazy, may_run_anyway: Callable[[list[Stmt]], bool] | None = None
) -> Expr:
    trace, branch = current(), If(arith.cast(test, boolean))
    sides = []
    for block, side in zip(branch.blocks, (chosen, otherwise), strict=True):
        with trace.run_time_block(block) as scope:
            value = side()
            sides.append((block, scope, arith.lift(value) if isinstance(value, Expr) else value))
    (_, _, a), (_, _, b) = sides
    for block, scope, _ in sides:
        statements = without_points(list(walk(block)))
        if statements and (trace.threads is None or (may_run_anyway and may_run_anyway(statements))):
            trace.splice(block, scope)
            block.clear()
    if not any(without_points(block) for block in branch.blocks):
        selected = arith.select(branch.condition, a, b)
        has_reads = any(branch.blocks) and not selected.pure
        # Its sides are read as one, so that they stay behind their test.
        return active.tracer.computed(Reading(selected, this_point()) if has_reads else selected)
    result = builder.variable(arith.cast(0, _common_type(a, b)), "chosen")
    for block, value in zip(builder.emit(branch).blocks, (a, b), strict=True):
        block.append(Assign(result, arith.cast(value, result.dtype), site=branch.site))
    return builder.let(result, "chosen")


def if_then_else(condition: Lazy, chosen: Lazy, otherwise: Lazy) -> Any:
    return choose(condition(), chosen, otherwise, _may_run_anyway)


def logical(op: str, left: Any, right: Lazy) -> Any:
    """`and` or `or`, where only the result's truth matters."""
    if not is_run_time(left):
        return right() if bool(left) == (op == "and") else left

    def truth() -> Expr:
        return arith.cast(right(), boolean)

    result = _at_run_time(left, truth, lambda: False) if op == "and" else _at_run_time(left, lambda: True, truth)
    return _without_select(op, result)


def _without_select(op: str, result: Expr) -> Expr:
    """The compiler tells from a conjunction which threads pass it."""
    if isinstance(result, Reading):
        return result.with_args((_without_select(op, result.args[0]),))
    if isinstance(result, Op) and result.op == "select" and result.dtype is boolean:
        test, chosen, otherwise = result.args
        if (otherwise if op == "and" else chosen) is arith.lift(op == "or"):
            return arith.binary(op, test, chosen if op == "and" else otherwise)
    return result


def either(op: str, left: Any, right: Lazy) -> Any:
    """`and` or `or` as a value, which is that of one of its sides."""
    if not isinstance(left, Expr):
        return logical(op, left, right)

    def own() -> Any:
        return arith.lift(op == "or") if left.dtype is boolean else left

    return _without_select(op, choose(left, right, own) if op == "and" else choose(left, own, right))
