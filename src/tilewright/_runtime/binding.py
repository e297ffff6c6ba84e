"""Checks a call's arguments against a kernel's interface, and works out all that does not depend on addresses."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from tilewright._ir.dtypes import as_dtype
from tilewright._runtime.formulas import affine_parts, calculator
from tilewright._runtime.interface import Interface, MapRecipe, Parameter
from tilewright._runtime.recent import Recent

_GRID_LIMITS = 2**31 - 1, 65535, 65535
_STRIDE_BITS = (1 << 40) - 16  # that a tensor map's strides may have


class MapShape(NamedTuple):
    recipe: MapRecipe
    pointer: int  # its place among the call's addresses
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class Binding:
    interface: Interface
    device: torch.device | None  # None if no argument is a tensor
    values: dict[str, Any]
    pointers: list[Parameter]
    maps: list[MapShape]
    grid: tuple[int, int, int]

    def check_alignment(self, addresses: Sequence[int]) -> None:
        for parameter, address in zip(self.pointers, addresses, strict=True):
            if address % parameter.alignment:
                raise ValueError(f"`{parameter.name}` must start on a {parameter.alignment}-byte boundary")


class _Rules:
    """What an interface asks of every call, worked out once."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface  # which keeps its `id` from being used again
        self.pointers = [parameter for parameter in interface.parameters if parameter.kind != "scalar"]
        self.tensors = [(at, x) for at, x in enumerate(interface.parameters) if x.kind == "tensor"]
        self.layouts = calculator(tuple((tuple(x.shape), tuple(x.strides)) for _, x in self.tensors))
        self.maps = calculator(tuple((tuple(x.sizes), tuple(x.strides), x.offset) for x in interface.maps))
        self.grid = calculator(tuple(interface.grid))
        order = [parameter.name for parameter in self.pointers]
        self.map_pointers = [order.index(recipe.pointer) for recipe in interface.maps]
        self.untaken_strides = {name: 16 * multiple for name, (multiple, _) in interface.sizes.items()}
        self.limits = [
            (parameter.name, name, *interface.sizes[name])
            for _, parameter in self.tensors
            for formula in parameter.shape + parameter.strides
            if type(name := (affine_parts(formula) or [formula])[0]) is str and name in interface.sizes
        ]


_rules: Recent[int, _Rules] = Recent(1024)


def _check_scalar(parameter: Parameter, value: Any) -> Any:
    dtype = as_dtype(parameter.dtype)
    if type(value) is not int and not issubclass(type(value), numbers.Real if dtype.is_float else numbers.Integral):
        raise TypeError(f"`{parameter.name}` must be {'a number' if dtype.is_float else 'an integer'}, not {value!r}")
    if dtype.is_float:
        return float(value)
    if not dtype.limits[0] <= int(value) <= dtype.limits[1]:
        raise ValueError(f"`{parameter.name}` is {value}, which does not fit {dtype}")
    return int(value)


def _read_sizes(parameter: Parameter, tensor: Any, values: dict[str, Any], solved: dict[str, int]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"`{parameter.name}` must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype is not getattr(torch, parameter.dtype):
        raise ValueError(f"`{parameter.name}` must have dtype {parameter.dtype}, not {tensor.dtype}")
    if tensor.dim() != len(parameter.shape):
        raise ValueError(f"`{parameter.name}` must have rank {len(parameter.shape)}, not shape {tuple(tensor.shape)}")
    if tensor.is_neg():
        raise ValueError(f"`{parameter.name}` is a negated view, whose memory has the other sign; use `resolve_neg()`")
    filled = tensor.numel() > 0
    for size, stride, size_is, stride_is in zip(
        tensor.shape, tensor.stride(), parameter.shape, parameter.strides, strict=True
    ):
        if type(size_is) is str:
            values.setdefault(size_is, size)
        elif type(size_is) is list and (affine := affine_parts(size_is)):
            solved.setdefault(affine[0], max((size - affine[2]) // affine[1], 0))
        if type(stride_is) is str and size > 1 and filled:  # otherwise PyTorch's stride is arbitrary
            values.setdefault(stride_is, stride)


def _check_layout(name: str, tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"`{name}` must have shape {shape}, not {tuple(tensor.shape)}")
    if (found := tensor.stride()) != strides and 0 not in shape:
        for size, stride, wanted in zip(shape, found, strides, strict=True):
            if size > 1 and stride != wanted:
                raise ValueError(f"`{name}` must have strides {strides}, not {found}")


def _map_shape(
    recipe: MapRecipe, pointer: int, sizes: tuple[int, ...], steps: tuple[int, ...], offset: int
) -> MapShape:
    strides = tuple([step if size > 1 else 16 for step, size in zip(steps, sizes[1:], strict=True)])
    if min(sizes) > 0 and reduce(or_, strides, offset & 15) & ~_STRIDE_BITS:
        raise ValueError(
            f"TMA needs the strides of `{recipe.tensor}` to be multiples of 16 bytes, not {strides[::-1]} bytes"
        )
    if recipe.stores and min(sizes) > 0 and sizes[0] * as_dtype(recipe.dtype).bytes % 16:
        raise ValueError(
            f"TMA stores whole vectors of 16 bytes, so it would write past the {sizes[0]} columns of `{recipe.tensor}`"
        )
    return MapShape(recipe, pointer, offset, sizes, strides)


def read_arguments(
    name: str, parameters: Sequence[Parameter], args: Sequence[Any]
) -> tuple[dict[str, Any], torch.device | None]:
    """The scalars and run-time sizes of a call, and the device of its tensors."""
    if len(args) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise TypeError(f"`{name}` takes {len(parameters)} arguments ({names}), not {len(args)}")
    values: dict[str, Any] = {}
    solved: dict[str, int] = {}  # from sizes such as `n + 1`, for want of a plain `n`
    device = None
    for parameter, value in zip(parameters, args, strict=True):
        if parameter.kind == "tensor":
            _read_sizes(parameter, value, values, solved)
        elif parameter.kind == "scalar":
            values[parameter.name] = _check_scalar(parameter, value)
        elif not isinstance(value, torch.Tensor | numbers.Integral):
            raise TypeError(f"`{parameter.name}` must be a tensor or an address, not {type(value).__name__}")
        if isinstance(value, torch.Tensor):
            device = device or value.device
            if value.device != device:
                raise ValueError(
                    f"`{parameter.name}` is on {value.device}, but the arguments before it are on {device}"
                )
    return solved | values, device


def in_order(interface: Interface, named: Mapping[str, Any]) -> list[Any]:
    """Arguments by name, in the parameters' order. For a tensor, None becomes a meta tensor with no elements."""
    names = [parameter.name for parameter in interface.parameters]
    if unknown := [name for name in named if name not in names]:
        raise TypeError(f"`{interface.name}` has no parameter `{unknown[0]}`; it takes {', '.join(names)}")
    if missing := [name for name in names if name not in named]:
        raise TypeError(f"`{interface.name}` was given no {', '.join(missing)}")
    return [_empty(p) if named[p.name] is None else named[p.name] for p in interface.parameters]


def _empty(parameter: Parameter) -> torch.Tensor:
    shape = [size if type(size) is int else 0 for size in parameter.shape]
    if 0 not in shape:
        raise TypeError(f"`{parameter.name}` cannot be None, since it is no tensor that can be empty")
    return torch.empty(shape, dtype=getattr(torch, parameter.dtype), device="meta")


def bind(interface: Interface, args: Sequence[Any]) -> Binding:
    if (rules := _rules.get(id(interface))) is None:
        rules = _rules[id(interface)] = _Rules(interface)
    values, device = read_arguments(interface.name, interface.parameters, args)
    values = rules.untaken_strides | values
    for (at, parameter), layout in zip(rules.tensors, rules.layouts(values), strict=True):
        _check_layout(parameter.name, args[at], *layout)
    for tensor, name, multiple, limit in rules.limits:
        if values[name] % multiple or values[name] > limit:
            need = f"a multiple of {multiple}" if values[name] % multiple else f"at most {limit}"
            raise ValueError(f"`{tensor}` has {name[1:]} = {values[name]}, which must be {need}")
    geometries = zip(interface.maps, rules.map_pointers, rules.maps(values), strict=True)
    maps = [_map_shape(recipe, pointer, *geometry) for recipe, pointer, geometry in geometries]
    x, y, z = grid = [max(extent, 0) for extent in rules.grid(values)]
    if x % interface.cluster or any(extent > limit for extent, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise ValueError(f"a grid of {grid} must be within {_GRID_LIMITS}, in whole clusters of {interface.cluster}")
    return Binding(interface, device, values, rules.pointers, maps, (x, y, z))
