"""What the host must know to launch a kernel. It is plain data, so a cached kernel needs no tracing.

A *formula* is a number, a symbol's name, or a list of an operator's name and its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from tilewright._ir.dtypes import as_dtype
from tilewright._ir.expr import Const, Expr, Op, Sum, Var, expand
from tilewright._ir.integers import cdiv
from tilewright._ir.operators import meaning
from tilewright._ir.program import Lowered, Pointer, Size
from tilewright._ir.source import KernelError

Formula = Any


class Parameter(NamedTuple):
    name: str
    kind: str  # "tensor", "pointer" or "scalar"
    dtype: str
    shape: list[Formula]
    strides: list[Formula]
    alignment: int
    written: bool


class MapRecipe(NamedTuple):
    tensor: str
    dtype: str
    pointer: str
    offset: Formula
    sizes: list[Formula]
    strides: list[Formula]
    box: list[int]
    swizzle: int
    stores: bool


class Interface(NamedTuple):
    name: str
    parameters: list[Parameter]
    sizes: dict[str, tuple[int, int]]  # what each run-time size must be a multiple of, and its limit
    maps: list[MapRecipe]
    arguments: list[tuple[str, str]]  # after the maps: each symbol and its type
    grid: list[Formula]
    threads: int
    cluster: int
    shared_bytes: int
    is_cooperative: bool = False

    @staticmethod
    def from_json(fields: list[Any]) -> Interface:
        plain = Interface(*fields)
        return plain._replace(
            parameters=[Parameter(*x) for x in plain.parameters], maps=[MapRecipe(*x) for x in plain.maps]
        )


def symbol(var: Var) -> str:
    """Sizes of one name are the same size, and never collide with a parameter."""
    return f"#{var.name}" if isinstance(var, Size) else var.name


def _written(function: str, separator: str) -> Callable[[Iterable[str]], str]:
    return lambda args: f"{function}({separator.join(args)})"


_ON_PYTHON_NUMBERS = {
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
            return _ON_PYTHON_NUMBERS[op](map(_source, args))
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


def describe(kernel: Lowered) -> Interface:
    program, sizes = kernel.program, {}

    def formula(value: Expr | int) -> Formula:
        node = expand(value) if isinstance(value, Expr) else value
        if not isinstance(node, Expr) or isinstance(node, Const):
            return getattr(node, "value", node)
        if isinstance(node, Size):
            sizes[symbol(node)] = node.multiple, node.hi
        if isinstance(node, Var):
            return symbol(node)
        args = [formula(arg) for arg in node.args]
        if isinstance(node, Sum):
            terms = [
                arg if factor == 1 else ["mul", arg, factor] for arg, factor in zip(args, node.factors, strict=True)
            ]
            return ["sum", node.offset, *terms]
        assert isinstance(node, Op)
        if node.op == "within" or (node.op == "cast" and node.dtype == "int64" and node.args[0].dtype.is_integer):
            return args[0]
        if node.op in _ON_PYTHON_NUMBERS and node.dtype in ("int32", "int64"):  # the other types wrap or round
            return [node.op, *args]
        return ["typed", node.op, node.dtype, *([arg.dtype, text] for arg, text in zip(node.args, args, strict=True))]

    parameters = []
    for var in program.params:
        tensor = program.buffer_map.get(var)
        kind = "tensor" if tensor else "pointer" if isinstance(var, Pointer) else "scalar"
        shape, strides = (
            [formula(x) for x in part] for part in ((tensor.shape, tensor.strides) if tensor else ((), ()))
        )
        dtype, alignment = (tensor or var).dtype, kernel.alignment.get(var, 1)
        parameters.append(Parameter(var.name, kind, dtype, shape, strides, alignment, var in kernel.written))
    maps = []
    for made in kernel.tensor_maps:
        pointers = [var for var in made.address.free if isinstance(var, Pointer)]
        if len(pointers) != 1 or pointers[0] in (made.address - pointers[0]).free:
            raise KernelError(f"TMA needs `{made.name}` to lie in one of the kernel's parameters", program.site)
        offset, lengths, steps = (
            formula(made.address - pointers[0]),
            map(formula, made.sizes),
            map(formula, made.strides),
        )
        geometry = [*lengths], [*steps], [*made.box], made.swizzle
        maps.append(MapRecipe(made.name, made.dtype, pointers[0].name, offset, *geometry, made.stores))
    arguments = [(formula(var), str(var.dtype)) for var in kernel.arguments[len(maps) :]]
    grid = [*map(formula, program.grid), 1, 1][:3]
    shown = {x for p in parameters for x in p.shape + p.strides if type(x) is str}
    shown |= {affine[0] for p in parameters for x in p.shape if (affine := affine_parts(x))}
    if unread := set(sizes) - shown:
        raise KernelError(f"no parameter has the run-time size `{min(unread)[1:]}` as a size or a stride", program.site)
    launch = grid, program.threads, program.cluster, kernel.shared_bytes, program.is_cooperative
    return Interface(program.name, parameters, sizes, maps, arguments, *launch)
