"""What the host must know to launch a kernel. It is plain data, so a cached kernel needs no tracing."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright._ir.expr import Const, Expr, Op, Sum, Var, expand
from tilewright._ir.program import Lowered, Pointer, Size
from tilewright._ir.source import KernelError
from tilewright._runtime.formulas import ON_PYTHON_NUMBERS, Formula, affine_parts, symbol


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
        if node.op in ON_PYTHON_NUMBERS and node.dtype in ("int32", "int64"):  # the other types wrap or round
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
        offset = formula(made.address - pointers[0])
        geometry = [*map(formula, made.sizes)], [*map(formula, made.strides)], [*made.box], made.swizzle
        maps.append(MapRecipe(made.name, made.dtype, pointers[0].name, offset, *geometry, made.stores))
    arguments = [(formula(var), str(var.dtype)) for var in kernel.arguments[len(maps) :]]
    grid = [*map(formula, program.grid), 1, 1][:3]
    shown = {x for p in parameters for x in p.shape + p.strides if type(x) is str}
    shown |= {affine[0] for p in parameters for x in p.shape if (affine := affine_parts(x))}
    if unread := set(sizes) - shown:
        raise KernelError(f"no parameter has the run-time size `{min(unread)[1:]}` as a size or a stride", program.site)
    launch = grid, program.threads, program.cluster, kernel.shared_bytes, program.is_cooperative
    return Interface(program.name, parameters, sizes, maps, arguments, *launch)
