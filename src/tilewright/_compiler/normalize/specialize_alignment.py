"""Rows of a run-time length can only be moved element by element. This makes a second program, for aligned rows."""

import math
from dataclasses import replace

from tilewright._compiler.analysis.accesses import touched_by
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir import arith
from tilewright._ir.buffers import Scope
from tilewright._ir.expr import Var, expand
from tilewright._ir.program import Pointer, Program, Size


def wanted_multiples(program: Program) -> dict[Var, int]:
    """The run-time sizes and scalars that rows depend on, each with the multiple that makes those 16 bytes whole."""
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
    rewriter = Rewriter(known)
    return replace(
        program,
        params=[known.get(var, var) for var in program.params],
        buffer_map={var: rewriter.buffer(tensor) for var, tensor in program.buffer_map.items()},
        grid=rewriter.part(program.grid),
        body=rewriter.block(program.body),
    )
