"""Sizes that follow from a call's arguments, as plain data that the host can evaluate.

A *formula* is a number, a symbol's name, or a list of an operator's name and its arguments.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from tilewright._ir.dtypes import as_dtype
from tilewright._ir.expr import Var
from tilewright._ir.integers import cdiv
from tilewright._ir.operators import meaning
from tilewright._ir.program import Size

Formula = Any


def symbol(var: Var) -> str:
    """Sizes of one name are the same size, and never collide with a parameter."""
    return f"#{var.name}" if isinstance(var, Size) else var.name


def _written(function: str, separator: str) -> Callable[[Iterable[str]], str]:
    return lambda args: f"{function}({separator.join(args)})"


ON_PYTHON_NUMBERS = {
    "sum": _written("", " + "),
    "mul": _written("", " * "),
    "floordiv": _written("", " // "),
    "floormod": _written("", " % "),
    "ceildiv": _written("cdiv", ", "),
    "min": _written("min", ", "),
    "max": _written("max", ", "),
}


def _typed(op: str, result: str, *args: tuple[str, Any]) -> Any:
    return meaning(op, as_dtype(result))(*[as_dtype(dtype).numpy.type(arg) for dtype, arg in args]).item()


def _source(formula: Formula) -> str:
    match formula:
        case str():
            return f"values[{formula!r}]"
        case tuple():
            return f"({''.join(f'{_source(part)}, ' for part in formula)})"
        case ["typed", op, result, *args]:
            return f"typed({op!r}, {result!r}, {', '.join(f'({dtype!r}, {_source(arg)})' for dtype, arg in args)})"
        case [op, *args]:
            return ON_PYTHON_NUMBERS[op](map(_source, args))
    return f"float('{formula}')" if type(formula) is float else repr(formula)


@lru_cache(maxsize=4096)
def _function(source: str) -> Callable[[dict[str, Any]], Any]:
    return eval(f"lambda values: {source}", {"typed": _typed, "cdiv": cdiv})


def calculator(formula: Formula) -> Callable[[dict[str, Any]], Any]:
    """A formula, or tuples of them, as one function of the symbols' values: a call with a new size has many to do."""
    return _function(_source(formula))


def calculate(formula: Formula, values: dict[str, Any]) -> Any:
    return calculator(formula)(values)


def affine_parts(formula: Formula) -> tuple[str, int, int] | None:
    """For `factor * size + offset`, those three: the size can be worked out from its value."""
    match formula:
        case ["sum", offset, str(size)] if size[0] == "#":
            return size, 1, offset
        case ["sum", offset, ["mul", str(size), int(factor)]] if size[0] == "#":
            return size, factor, offset
    return None
