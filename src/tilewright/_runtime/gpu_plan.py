"""A launch on the GPU, prepared up to its addresses. Every eager call runs this, so it counts microseconds."""

import ctypes
import struct
from functools import cache
from itertools import accumulate
from operator import mod
from typing import Any

import torch

from tilewright._ir.dtypes import as_dtype
from tilewright._runtime import driver
from tilewright._runtime.binding import Binding, MapShape
from tilewright._runtime.recent import Recent

_CODES = {"bool": "?", "float32": "f", "float64": "d", "int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_MAP_BYTES = 128  # also its alignment
_REMEMBERED = 256  # sets of addresses for each plan


def _code(dtype: str) -> str:
    return _CODES.get(dtype) or _CODES[f"int{as_dtype(dtype).bits}"].upper()


def _raw(value: Any, dtype: str) -> Any:
    if type(value) is not float or dtype == "float64":
        return value
    if dtype == "float32":
        return ctypes.c_float(value).value
    return int.from_bytes(as_dtype(dtype).numpy.type(value).tobytes(), "little")


class _Layout:
    """One buffer holds the tensor maps, the addresses, the numbers, and the pointers to them that the driver takes."""

    def __init__(self, maps: int, pointers: tuple[str, ...], arguments: tuple[tuple[str, str], ...]) -> None:
        self.scalars = [(name, dtype) for name, dtype in arguments if name not in pointers]
        self.addresses = struct.Struct(f"={len(pointers)}Q")
        self.maps_end = maps * _MAP_BYTES
        self.addresses_end = self.maps_end + self.addresses.size
        codes = [_code(dtype) for _, dtype in self.scalars]
        self.constants = struct.Struct(f"={maps + len(arguments)}Q{''.join(codes)}")
        self.size = self.addresses_end + self.constants.size

        places = {name: self.maps_end + 8 * index for index, name in enumerate(pointers)}
        first = self.addresses_end + 8 * (maps + len(arguments))
        starts = accumulate((struct.calcsize(f"={code}") for code in codes), initial=first)
        places.update(zip((name for name, _ in self.scalars), starts, strict=False))
        self.places = [*range(0, self.maps_end, _MAP_BYTES), *(places[name] for name, _ in arguments)]


_layout = cache(_Layout)


class _Arguments:
    """A kernel's arguments, ready for the driver. It copies them during a launch, so the next one can change them."""

    def __init__(self, binding: Binding, device: int, addresses: tuple[int, ...]) -> None:
        pointers = tuple([parameter.name for parameter in binding.pointers])
        layout = _layout(len(binding.maps), pointers, tuple(map(tuple, binding.interface.arguments)))
        memory = bytearray(layout.size + _MAP_BYTES)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        start = base + -base % _MAP_BYTES
        view = memoryview(memory)[start - base :]
        numbers = [_raw(binding.values[name], dtype) for name, dtype in layout.scalars]
        layout.constants.pack_into(view, layout.addresses_end, *[start + place for place in layout.places], *numbers)

        self.addresses = addresses
        self.table = start + layout.addresses_end
        self.changing = view[: layout.addresses_end]  # all that depends on the addresses
        self._layout, self._binding, self._device = layout, binding, device
        self._maps = []
        for place, shape in zip(layout.places, binding.maps, strict=False):
            self._encode(place, shape, addresses)
            if min(shape.sizes) > 0:
                self._maps.append((driver.library().CUtensorMap(start + place), place, shape))
        layout.addresses.pack_into(self.changing, layout.maps_end, *addresses)

    def point_at(self, addresses: tuple[int, ...]) -> None:
        """Moving a tensor map costs a small part of encoding one."""
        move = driver.library().cuTensorMapReplaceAddress
        self._layout.addresses.pack_into(self.changing, self._layout.maps_end, *addresses)
        for tensor_map, place, shape in self._maps:
            if move(tensor_map, addresses[shape.pointer] + shape.offset)[0] != 0:  # as in a thread without a context
                self._encode(place, shape, addresses)

    def _encode(self, place: int, shape: MapShape, addresses: tuple[int, ...]) -> None:
        recipe, pointer, offset, sizes, strides = shape
        address = addresses[pointer] + offset
        if min(sizes) <= 0:
            address = driver.placeholder(self._device, self._binding.pointers[pointer].written)
            sizes, strides = (1,) * len(sizes), (16,) * len(strides)
        self.changing[place : place + _MAP_BYTES] = driver.tensor_map(self._device, address, sizes, strides, recipe)


class GpuPlan:
    """Call it with the address of each tensor or pointer parameter. It holds no tensor, and is safe across threads."""

    def __init__(self, binding: Binding, function: Any, device: int, overlap: bool) -> None:
        interface = binding.interface
        self._binding, self._function, self._device = binding, function, device
        self._shape = (function, *binding.grid, interface.threads, 1, 1, interface.shared_bytes)
        self._launch = self._launch_overlapping if overlap else driver.library().cuLaunchKernel
        if interface.is_cooperative:
            self._launch = self._launch_cooperatively
        self._alignments = [parameter.alignment for parameter in binding.pointers]
        self._idle: list[_Arguments] = []  # one, unless threads have launched at the same time
        self._seen: Recent[tuple[int, ...], bytes] = Recent(_REMEMBERED)

    def __call__(self, *addresses: int) -> None:
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = None
        if arguments is None or arguments.addresses != addresses:
            arguments = self._pointed_at(addresses, arguments)
        device = self._device
        stream = torch._C._cuda_getCurrentRawStream(device)
        if torch._C._cuda_getDevice() != device or self._launch(*self._shape, stream, arguments.table, 0)[0] != 0:
            with driver.context(device):  # another device is current, or this thread has no context yet
                driver.checked(self._launch(*self._shape, stream, arguments.table, 0))
        self._idle.append(arguments)

    def _pointed_at(self, addresses: tuple[int, ...], arguments: _Arguments | None) -> _Arguments:
        seen = self._seen.get(addresses)
        if seen is None and any(map(mod, addresses, self._alignments)):
            self._binding.check_alignment(addresses)
        if arguments is None:
            arguments = _Arguments(self._binding, self._device, addresses)
        elif seen is None:
            arguments.point_at(addresses)
        else:
            arguments.changing[:] = seen
        if seen is None:
            self._seen[addresses] = bytes(arguments.changing)
        arguments.addresses = addresses
        return arguments

    def _launch_overlapping(self, *args: Any) -> Any:
        interface, (stream, arguments, extra) = self._binding.interface, args[-3:]
        settings = driver.launch_settings(self._binding.grid, interface.threads, interface.shared_bytes, overlap=True)
        settings.hStream = stream
        return driver.library().cuLaunchKernelEx(settings, self._function, arguments, extra)

    def _launch_cooperatively(self, *args: Any) -> Any:
        result = driver.library().cuLaunchCooperativeKernel(*args[:-1])
        if result[0] == driver.library().CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
            name, grid = self._binding.interface.name, self._binding.grid
            raise ValueError(f"`{name}` synchronises its grid, but the GPU cannot run {grid} of its blocks at once")
        return result
