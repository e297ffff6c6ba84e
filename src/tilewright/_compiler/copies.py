"""Turns copies and fills into parallel loops, so that one lowering serves all three."""

from tilewright._compiler.transposing import expand_transposition
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Gather, Region, Scope
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Expr, Var
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Copy, Fill, Parallel, Stmt


def expand_copies(block: list[Stmt]) -> None:
    statements, block[:] = list(block), []
    for stmt in statements:
        with builder.into(block), builder.standing_for(stmt):
            if isinstance(stmt, Copy) and stmt.transposes:
                expand_transposition(stmt)
            elif isinstance(stmt, Copy):
                _copy(stmt)
            elif isinstance(stmt, Fill):
                loop = _loop([stmt.target.extents[axis] for axis in stmt.target.long_axes], stmt.target)
                with builder.inside(loop):
                    builder.store(stmt.target.element(stmt.target.long_axes, _indices(loop, stmt.target)), stmt.value)
            else:
                for inner in builder.emit(stmt).blocks:
                    expand_copies(inner)


def _loop(extents: list[int], region: Region, asynchronous: bool = False) -> Parallel:
    if not all(isinstance(extent, int) for extent in extents):
        raise KernelError(f"the extents of this region of `{region.buffer.name}` must be known at build time")
    extents = extents or [1]
    names = (Var(f"i{axis}", int32, (0, extent - 1)) for axis, extent in enumerate(extents))
    return Parallel(tuple(names), tuple(extents), asynchronous)


def _indices(loop: Parallel, region: Region) -> tuple[Var, ...]:
    return loop.vars[: len(region.long_axes)]


def paired_extents(source: Region, target: Region) -> list[int]:
    """The extents of a copy, which pairs the axes that are not 1 long and takes the on-chip side's where in doubt."""
    sides = [[side.extents[axis] for axis in side.long_axes] for side in (source, target)]
    if len(sides[0]) != len(sides[1]) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(*sides, strict=True)
    ):
        raise KernelError(
            f"cannot copy {sides[0]} elements of `{source.buffer.name}` to {sides[1]} of `{target.buffer.name}`"
        )
    return [a if isinstance(a, int) else b for a, b in zip(*sides, strict=True)]


def _copy(copy: Copy) -> None:
    source, target = copy.source, copy.target
    value: Expr
    if isinstance(source, Gather):
        matrix, rows = source.matrix, source.rows
        extents = list(matrix.extents)
        for axis in matrix.axes[:-1]:
            extents[axis] = rows[0].shape[0] if axis == matrix.axes[0] else 1
        picked = Region(matrix.buffer, matrix.starts, tuple(extents), matrix.axes)
        loop = _loop(paired_extents(picked, target), target, copy.asynchronous)
        turns = iter(loop.vars)  # an axis of one element has no variable
        row, column = (next(turns) if extent != 1 else arith.lift(0) for extent in (rows[0].shape[0], extents[-1]))
        value = matrix.element(matrix.axes, (*(listed[row] for listed in rows), column))
    else:
        loop = _loop(paired_extents(source, target), target, copy.asynchronous)
        value = source.element(source.long_axes, _indices(loop, source))
    if copy.asynchronous and (target.buffer.scope is not Scope.SHARED or value.dtype is not target.dtype):
        raise KernelError("an asynchronous copy goes from global to shared memory, and cannot convert")
    with builder.inside(loop):
        builder.store(target.element(target.long_axes, _indices(loop, target)), arith.cast(value, target.dtype))
