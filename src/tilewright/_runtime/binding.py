"""Checks a call's arguments against a kernel's interface, and works out all that does not depend on addresses."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright._ir.dtypes import as_dtype
from tilewright._runtime.interface import Interface, MapRecipe, Parameter, affine_parts, calculate

_GRID_LIMITS = 2**31 - 1, 65535, 65535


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


def _calculate_all(formulas: Sequence[Any], values: dict[str, Any]) -> tuple[Any, ...]:
    """Most are names or numbers, and a call with a new size would spend much of its time on calling for each."""
    return tuple([values[x] if type(x) is str else x if type(x) is int else calculate(x, values) for x in formulas])


def _check_scalar(parameter: Parameter, value: Any) -> Any:
    dtype = as_dtype(parameter.dtype)
    if not issubclass(type(value), numbers.Real if dtype.is_float else numbers.Integral):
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
        elif affine := affine_parts(size_is):
            solved.setdefault(affine[0], max((size - affine[2]) // affine[1], 0))
        if type(stride_is) is str and size > 1 and filled:  # otherwise PyTorch's stride is arbitrary
            values.setdefault(stride_is, stride)


def _check_sizes(interface: Interface, parameter: Parameter, tensor: torch.Tensor, values: dict[str, Any]) -> None:
    shape, strides = tuple(tensor.shape), tensor.stride()
    if shape != (wanted := _calculate_all(parameter.shape, values)):
        raise ValueError(f"`{parameter.name}` must have shape {wanted}, not {shape}")
    wanted = _calculate_all(parameter.strides, values)
    if (
        strides != wanted
        and 0 not in shape
        and any(n > 1 and a != b for n, a, b in zip(shape, strides, wanted, strict=True))
    ):
        raise ValueError(f"`{parameter.name}` must have strides {wanted}, not {strides}")
    for formula in parameter.shape + parameter.strides:
        name = affine[0] if type(formula) is list and (affine := affine_parts(formula)) else formula
        if type(name) is str and name in interface.sizes:
            multiple, limit = interface.sizes[name]
            if values[name] % multiple or values[name] > limit:
                need = f"a multiple of {multiple}" if values[name] % multiple else f"at most {limit}"
                raise ValueError(f"`{parameter.name}` has {name[1:]} = {values[name]}, which must be {need}")


def _map_shape(recipe: MapRecipe, pointer: int, values: dict[str, Any]) -> MapShape:
    sizes = _calculate_all(recipe.sizes, values)
    strides = tuple(
        [calculate(x, values) if size > 1 else 16 for x, size in zip(recipe.strides, sizes[1:], strict=True)]
    )
    offset = calculate(recipe.offset, values)
    if min(sizes) > 0 and (offset % 16 or any(stride % 16 or not 0 <= stride < 1 << 40 for stride in strides)):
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
    parameters = interface.parameters
    values, device = read_arguments(interface.name, parameters, args)
    for name, (multiple, _) in interface.sizes.items():
        values.setdefault(name, 16 * multiple)  # a stride that is never taken
    for parameter, value in zip(parameters, args, strict=True):
        if parameter.kind == "tensor":
            _check_sizes(interface, parameter, value, values)
    pointers = [parameter for parameter in parameters if parameter.kind != "scalar"]
    order = [parameter.name for parameter in pointers]
    maps = [_map_shape(recipe, order.index(recipe.pointer), values) for recipe in interface.maps]
    x, y, z = grid = [max(calculate(extent, values), 0) for extent in interface.grid]
    if x % interface.cluster or any(extent > limit for extent, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise ValueError(f"a grid of {grid} must be within {_GRID_LIMITS}, in whole clusters of {interface.cluster}")
    return Binding(interface, device, values, pointers, maps, (x, y, z))
