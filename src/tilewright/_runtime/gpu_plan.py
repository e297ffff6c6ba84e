"""A launch on the GPU, prepared up to its addresses."""

import ctypes
import struct
from functools import cache
from itertools import accumulate
from typing import Any

import torch

from tilewright._ir.dtypes import as_dtype
from tilewright._runtime import driver
from tilewright._runtime.binding import Binding, MapShape

_CODES = {"bool": "?", "float32": "f", "float64": "d", "int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_REMEMBERED = 256  # sets of addresses for each plan


@cache
def _packing(maps: int, dtypes: tuple[str, ...]) -> tuple[struct.Struct, list[int], Any]:
    """One buffer holds a pointer to each argument, which is what the driver takes, and then the arguments."""
    codes = ["128s"] * maps + [_code(dtype) for dtype in dtypes]
    layout = struct.Struct(f"={len(codes)}Q{''.join(codes)}")
    offsets = list(accumulate((struct.calcsize(f"={code}") for code in codes), initial=8 * len(codes)))[:-1]
    return layout, offsets, ctypes.c_char * (layout.size + 1)


def _code(dtype: str) -> str:
    kind = as_dtype(dtype)
    return _CODES.get(dtype) or _CODES[f"int{kind.bits}"].upper()


def _raw(value: Any, dtype: str) -> Any:
    kind = as_dtype(dtype)
    if kind.is_narrow_float:
        return int.from_bytes(kind.numpy.type(value).tobytes(), "little")
    return ctypes.c_float(value).value if dtype == "float32" else value


class GpuPlan:
    """Call it with the address of each tensor or pointer parameter. It holds no tensor, and is safe across threads."""

    def __init__(self, binding: Binding, function: Any, device: int, overlap: bool) -> None:
        interface = binding.interface
        self._binding, self._function, self._device, self._overlap = binding, function, device, overlap
        self._shape = (function, *binding.grid, interface.threads, 1, 1, interface.shared_bytes)
        self._packed: dict[tuple[int, ...], tuple[int, Any]] = {}
        self._launch = self._launch_overlapping if overlap else driver.library().cuLaunchKernel

    def __call__(self, *addresses: int) -> None:
        packed = self._packed.get(addresses) or self._pack(addresses)
        device = self._device
        stream = torch._C._cuda_getCurrentRawStream(device)
        if torch._C._cuda_getDevice() != device or self._launch(*self._shape, stream, packed[0], 0)[0] != 0:
            with driver.context(device):  # another device is current, or this thread has no context yet
                driver.checked(self._launch(*self._shape, stream, packed[0], 0))

    def _launch_overlapping(self, *args: Any) -> Any:
        interface, (stream, arguments, extra) = self._binding.interface, args[-3:]
        settings = driver.launch_settings(self._binding.grid, interface.threads, interface.shared_bytes, overlap=True)
        settings.hStream = stream
        return driver.library().cuLaunchKernelEx(settings, self._function, arguments, extra)

    def _tensor_map(self, shape: MapShape, addresses: tuple[int, ...]) -> bytes:
        recipe, address, sizes, strides = (
            shape.recipe,
            addresses[shape.pointer] + shape.offset,
            shape.sizes,
            shape.strides,
        )
        if min(sizes) <= 0:
            address = driver.placeholder(self._device, self._binding.pointers[shape.pointer].written).data_ptr()
            sizes, strides = (1,) * len(sizes), (16,) * len(strides)
        return driver.tensor_map(self._device, address, recipe.dtype, sizes, strides, tuple(recipe.box), recipe.swizzle)

    def _pack(self, addresses: tuple[int, ...]) -> tuple[int, Any]:
        binding = self._binding
        binding.check_alignment(addresses)
        known = {parameter.name: address for parameter, address in zip(binding.pointers, addresses, strict=True)}
        arguments = binding.interface.arguments
        layout, offsets, buffer_type = _packing(len(binding.maps), tuple([dtype for _, dtype in arguments]))
        maps = [self._tensor_map(shape, addresses) for shape in binding.maps]
        values = [known[name] if name in known else _raw(binding.values[name], dtype) for name, dtype in arguments]
        buffer = buffer_type()
        start = ctypes.addressof(buffer)
        layout.pack_into(buffer, 0, *[start + offset for offset in offsets], *maps, *values)
        if len(self._packed) >= _REMEMBERED:
            self._packed.clear()
        packed = self._packed[addresses] = start, buffer
        return packed
