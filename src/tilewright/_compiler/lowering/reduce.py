"""Lowers a reduction: within each thread, then across a warp by shuffles, then across warps in shared memory."""

import math
from collections.abc import Callable, Iterable

from tilewright._compiler.layout.fragments import LayoutConflict
from tilewright._compiler.layout.inference import reduced_layout
from tilewright._compiler.lowering.resources import Resources
from tilewright._ir import arith, builder
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Expr, Var
from tilewright._ir.instructions.warp import Shuffle
from tilewright._ir.layouts import Digit, weighted
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Fold, MergePartials, Read, Reduce, Registers, Stmt, Write


def _fold(op: str, count: int, value: Callable[[Expr], Expr], initial: Expr | None) -> Expr:
    skipped = int(initial is None)
    initial = value(arith.lift(0)) if initial is None else initial
    if count == skipped:
        return initial
    index = Var("j", int32, (0, count - skipped - 1))
    return builder.emit(
        Fold(Var(op, initial.dtype), op, (index,), count - skipped, value(index + skipped), initial)
    ).var


def _number(index: Expr, digits: Iterable[tuple[int, int]]) -> Expr:
    """Spread an index over (extent, place value) pairs."""
    total = arith.lift(0)
    for extent, weight in digits:
        total, index = total + index % extent * weight, index // extent
    return total


def _across_threads(
    stmt: Stmt, op: str, values: Registers, digits: list[tuple[Digit, int]], resources: Resources
) -> None:
    """Combine `values` in place among the threads that differ in these digits."""
    threads, far = stmt.threads, []
    for digit, weight in digits:
        extent = digit.extent
        while extent % 2 == 0 and weight in (1, 2, 4, 8, 16) and threads.is_whole(32) and values.dtype.bits == 32:
            with builder.each(values.count) as i:
                own = Read(values, i, values.dtype)
                other = builder.compute(Shuffle("bfly"), values.dtype, own, weight)
                builder.emit(Write(values, i, arith.binary(op, own, other)))
            extent, weight = extent // 2, weight * 2
        if extent > 1:
            far.append((extent, weight))
    if not far:
        return
    if threads.divergent:
        raise KernelError("this reduction needs a barrier, but its condition differs among the threads")
    scratch = resources.scratch(
        "partials", threads, values.dtype, (threads.copies, values.count, threads.count), stmt.site
    )
    copy = threads.copy
    with builder.each(values.count) as i:
        builder.emit(Write(scratch.scope, scratch.locate([copy, i, threads.rank]), Read(values, i, values.dtype)))
    resources.sync(threads)
    first = threads.rank - sum(threads.rank // weight % extent * weight for extent, weight in far)
    with builder.each(values.count) as i:

        def peer(j: Expr) -> Expr:
            return Read(scratch.scope, scratch.locate([copy, i, first + _number(j, far)]), values.dtype)

        builder.emit(Write(values, i, _fold(op, math.prod(extent for extent, _ in far), peer, None)))
    resources.sync(threads)


def lower_reduce(stmt: Reduce, resources: Resources) -> None:
    layout, op, axis = resources.layouts[stmt.source], stmt.op, stmt.axis
    if resources.layouts[stmt.target] != reduced_layout(stmt, layout) or layout.threads != stmt.threads.count:
        raise LayoutConflict(stmt.target, f"is not held by the threads that hold the rows of `{stmt.source.name}`")
    if stmt.partial and layout.copies > 1:
        raise KernelError(
            f"`{stmt.source.name}` has copies in several threads, which partial results would count twice"
        )
    source, target = resources.registers(stmt.source), resources.registers(stmt.target)
    dtype = arith.accumulator_type(source.dtype, target.dtype, not stmt.clear)
    along = [(d.extent, weight) for d, weight in weighted(layout.register_digits) if d.axis == axis]
    others = [(d.extent, weight) for d, weight in weighted(layout.register_digits) if d.axis != axis]
    # A maximum may take in the old value early, since taking it in several threads changes nothing.
    old_first = not stmt.clear and (stmt.partial or op != "add")
    values = Registers(f"{target.name}_new", dtype, target.count)
    with builder.each(target.count) as i:

        def element(j: Expr) -> Expr:
            register = _number(i, others) + _number(j, along)
            at = layout.coordinates(stmt.threads.rank, register)[axis]
            value = arith.cast(Read(source, register, source.dtype), dtype)
            return arith.select((at >= 0) & (at < layout.shape[axis]), value, arith.identity(op, dtype))

        old = arith.cast(Read(target, i, target.dtype), dtype) if old_first else None
        builder.emit(Write(values, i, _fold(op, math.prod(extent for extent, _ in along), element, old)))
    if not stmt.partial:
        _across_threads(stmt, op, values, [x for x in weighted(layout.thread_digits) if x[0].axis == axis], resources)
    with builder.each(target.count) as i:
        result: Expr = Read(values, i, dtype)
        if not stmt.clear and not old_first:
            result = arith.binary(op, Read(target, i, target.dtype), result)
        builder.emit(Write(target, i, arith.cast(result, target.dtype)))


def lower_merge(stmt: MergePartials, resources: Resources) -> None:
    layout = resources.layouts.get(stmt.target)
    if layout is None or stmt.target.dtype.bits < 32:
        raise KernelError(f"`{stmt.target.name}` must be a 32- or 64-bit fragment that a partial reduction has filled")
    copies = [x for x in weighted(layout.thread_digits) if x[0].axis is None]
    _across_threads(stmt, stmt.op, resources.registers(stmt.target), copies, resources)
