"""Trades the last bits of float32 quotients, exponentials and logarithms for speed, where a kernel asks for that."""

import math
from collections.abc import Callable

from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir import arith
from tilewright._ir.buffers import Load
from tilewright._ir.dtypes import float32
from tilewright._ir.expr import Expr, Op
from tilewright._ir.program import Program

_APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    "div": lambda a, b: a * arith.call("fast_rcp", b),  # a row that shares its divisor then takes one reciprocal
    "exp": lambda x: arith.call("fast_exp2", x * math.log2(math.e)),
    "log": lambda x: arith.call("fast_log2", x) * math.log(2),
    "log2": lambda x: arith.call("fast_log2", x),
}


class _Approximations(Rewriter):
    def _leaf(self, node: Expr) -> Expr | None:
        if isinstance(node, Op) and node.dtype is float32 and node.op in _APPROXIMATIONS:
            return _APPROXIMATIONS[node.op](*map(self.value, node.args))
        return None if node.args and not isinstance(node, Load) else super()._leaf(node)


def approximate_math(program: Program) -> None:
    if program.fast_math:
        program.body = _Approximations().block(program.body)
