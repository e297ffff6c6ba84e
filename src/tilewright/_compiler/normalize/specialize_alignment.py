"""Makes further forms of a program, for calls of which more is known: that rows are aligned, or tensors absent."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from tilewright._compiler.analysis.accesses import touched_by
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir import arith
from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.expr import Expr, Var, expand
from tilewright._ir.program import Pointer, Program, Size


def wanted_multiples(program: Program) -> dict[Var, int]:
    """The run-time sizes and scalars that rows depend on, each with the multiple that makes those 16 bytes whole.

    Rows of any other length can only be moved element by element.
    """
    wanted: dict[Var, int] = {}
    params = {var for var in program.params if var.dtype.is_integer and not isinstance(var, Pointer)}
    for tensor in (buffer for buffer in touched_by(program.body) if buffer.scope is Scope.GLOBAL):
        count = 16 // tensor.dtype.bytes
        for value in (expand(arith.lift(x)) for x in (*tensor.shape[-1:], *tensor.strides[-2:-1])):
            for var in value.free if value.multiple % count else ():
                if isinstance(var, Size) or var in params:
                    wanted[var] = max(wanted.get(var, 1), count)
    return wanted


def with_multiples(program: Program, multiples: dict[Var, int]) -> Program:
    """The same program, for calls whose values are known to have these divisors."""
    known = {
        var: type(var)(var.name, var.dtype, (var.lo, var.hi), math.lcm(count, var.multiple))
        for var, count in multiples.items()
    }
    return _with_values(program, known, [known.get(var, var) for var in program.params])


def _sizes_of(tensors: Iterable[Buffer]) -> set[Var]:
    values = (expand(arith.lift(x)) for tensor in tensors for x in (*tensor.shape, *tensor.strides))
    return {var for value in values for var in value.free if isinstance(var, Size)}


def without_parameters(program: Program, names: Collection[str]) -> Program:
    """The same program, less parameters that it never uses. A size that only those would have shown is 0."""
    shown = {var.name for var in _sizes_of(x for var, x in program.buffer_map.items() if var.name not in names)}
    unknown = [var for var in _sizes_of(program.buffer_map.values()) if var.name not in shown]
    params = [var for var in program.params if var.name not in names]
    return _with_values(program, {var: arith.cast(0, var.dtype) for var in unknown}, params)


def _with_values(program: Program, values: Mapping[Var, Expr], params: list[Var]) -> Program:
    rewriter = Rewriter(values)
    body = rewriter.block(program.body)  # first, since the parameters' shapes and the grid may use its names
    return replace(
        program,
        params=params,
        buffer_map={var: rewriter.buffer(tensor) for var, tensor in program.buffer_map.items() if var in set(params)},
        grid=rewriter.part(program.grid),
        body=body,
    )
