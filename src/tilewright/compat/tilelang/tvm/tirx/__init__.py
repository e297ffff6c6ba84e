"""Scalar expressions, as helpers of kernels build them, and enough of a function to take markers out of it."""

from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import language as T
from tilewright._ir.statements import Refused as Evaluate
from tilewright._ir.statements import Stmt
from tilewright.compat._hooks.drop_in import NotOffered, not_offered

__all__ = ["Evaluate"]
__getattr__ = not_offered(__name__)

PrimExpr, Cast, Select, Min, Max, reinterpret = T.Expr, T.Cast, T.if_then_else, T.min, T.max, T.reinterpret


def const(value: Any, dtype: Any = None) -> T.Expr:
    return T.cast(value, dtype or type(value))


def IntImm(dtype: Any, value: int) -> T.Expr:
    return const(value, dtype)


class StringImm(NamedTuple):
    value: str


class Call(NamedTuple):
    """What a `T.call_extern` with no result evaluates. The first argument is the function's name."""

    args: list[Any]


def PrimFunc(
    params: Any, body: list[Stmt], ret_type: Any = None, buffer_map: Any = None, attrs: Any = None
) -> T.Program:
    """The function whose `attrs` these are, with another body."""
    program = (attrs or {}).get("program")
    if program is None or list(map(id, params)) != list(map(id, program.params)):
        raise NotOffered("a PrimFunc with parameters of its own")
    return replace(program, body=body)
