"""Turns copies and fills into parallel loops, so that one lowering serves all three."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright._compiler.normalize.transpose import expand_transposition
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Gather, Region, Scope
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Expr, Var
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Copy, Fill, Parallel, Stmt


def expand_copies(block: list[Stmt]) -> list[Stmt]:
    return builder.expanded(builder.expanded(block, Copy, expand_copy), Fill, _fill)


def parallel_loop(extents: Sequence[Any], asynchronous: bool = False) -> Parallel:
    extents = tuple(extents) or (1,)
    names = (Var(f"i{axis}", int32, (0, max(arith.lift(extent).hi - 1, 0))) for axis, extent in enumerate(extents))
    return Parallel(tuple(names), extents, asynchronous)


def _fill(fill: Fill) -> None:
    target = fill.target
    value = fill.value if fill.value.pure else builder.let(fill.value, "filler")
    with builder.inside(parallel_loop([target.extents[axis] for axis in target.long_axes])) as loop:
        builder.store(target.element(target.long_axes, _indices(loop, target)), value)


def _indices(loop: Parallel, region: Region) -> tuple[Var, ...]:
    return loop.vars[: len(region.long_axes)]


def paired_extents(source: Region, target: Region) -> list[Any]:
    """The extents of a copy, which pairs the axes that are not 1 long and takes the on-chip side's where in doubt."""
    sides = [[side.extents[axis] for axis in side.long_axes] for side in (source, target)]
    if len(sides[0]) != len(sides[1]) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(*sides, strict=True)
    ):
        raise KernelError(
            f"cannot copy {sides[0]} elements of `{source.buffer.name}` to {sides[1]} of `{target.buffer.name}`"
        )
    first, second = sides if target.buffer.scope is Scope.GLOBAL else sides[::-1]
    return [b if isinstance(b, int) else a for a, b in zip(first, second, strict=True)]


def with_extents(side: Region, extents: Sequence[Any]) -> Region:
    """One side of a copy, with the copy's own extents."""
    long = dict(zip(side.long_axes, extents, strict=True))
    return replace(side, extents=tuple(long.get(axis, 1) for axis in range(len(side.extents))))


def expand_copy(copy: Copy) -> None:
    if copy.transposes:
        expand_transposition(copy)
        return
    source, target = copy.source, copy.target
    value: Expr
    if isinstance(source, Gather):
        matrix, rows = source.matrix, source.rows
        extents = list(matrix.extents)
        for axis in matrix.axes[:-1]:
            extents[axis] = rows[0].shape[0] if axis == matrix.axes[0] else 1
        picked = Region(matrix.buffer, matrix.starts, tuple(extents), matrix.axes)
        loop = parallel_loop(paired_extents(picked, target), copy.asynchronous)
        indices = iter(loop.vars)  # an axis of one element has no variable
        row, column = (next(indices) if extent != 1 else arith.lift(0) for extent in (rows[0].shape[0], extents[-1]))
        value = matrix.element(matrix.axes, (*(listed[row] for listed in rows), column))
    else:
        loop = parallel_loop(paired_extents(source, target), copy.asynchronous)
        value = source.element(source.long_axes, _indices(loop, source))
    if copy.asynchronous and (target.buffer.scope is not Scope.SHARED or value.dtype is not target.dtype):
        raise KernelError("an asynchronous copy goes from global to shared memory, and cannot convert")
    with builder.inside(loop):
        builder.store(target.element(target.long_axes, _indices(loop, target)), arith.cast(value, target.dtype))
