"""Address spaces: the tensors of a launch, or the tiles of a cluster's shared memory."""

import bisect
import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright._ir.instructions.base import Array
from tilewright._ir.source import SimulationError
from tilewright._simulator.clocks import Actor, Names
from tilewright._simulator.shadow import Shadow

_CARRIERS: dict[int, Any] = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.dtype("V16")}


class Span(NamedTuple):
    """Bytes of this process that a kernel may touch."""

    name: str
    start: int
    end: int
    written: bool = False


class Segment:
    """One tensor or tile. `data` starts at `base`, the 16-byte boundary at or before `start`."""

    def __init__(self, name: str, start: int, end: int, data: Array, names: Names, is_global: bool) -> None:
        self.name, self.start, self.end, self.base, self.names = name, start, end, start & -16, names
        self.views = {width: data.view(carrier) for width, carrier in _CARRIERS.items()}
        self.shadow: Shadow | None = None if is_global else Shadow(name, end - self.base, names, False)

    @staticmethod
    def over(span: Span, names: Names) -> "Segment":
        base = span.start & -16
        data = np.frombuffer(memoryview((ctypes.c_uint8 * (span.end - base + 15 & -16)).from_address(base)), np.uint8)
        segment = Segment(span.name, span.start, span.end, data, names, is_global=True)
        if span.written:
            segment.watch()
        return segment

    def watch(self) -> Shadow:
        """A tensor that is only read needs no history."""
        self.shadow = self.shadow or Shadow(self.name, self.end - self.base, self.names, True)
        return self.shadow

    def get(self, addresses: Array, width: int) -> Array:
        return self.views[width].take((addresses - self.base) // width).view(np.uint8).reshape(-1, width)

    def put(self, addresses: Array, data: Array) -> None:
        width = data.shape[-1]
        self.views[width][(addresses - self.base) // width] = np.ascontiguousarray(data).view(_CARRIERS[width]).ravel()


class AddressSpace:
    def __init__(self, segments: list[Segment], discover: Callable[[int], Segment | None] = lambda _: None) -> None:
        self.segments = sorted(segments, key=lambda segment: segment.start)
        self.discover = discover

    def segment_at(self, address: int) -> Segment:
        position = bisect.bisect_right(self.segments, address, key=lambda segment: segment.start)
        before = self.segments[position - 1] if position else None
        if before and address < before.end:
            return before
        if found := self.discover(address):
            self.segments.insert(position, found)
            return found
        near = before and address - before.end < 1 << 20
        where = f"{address - before.end} bytes past the end of `{before.name}`" if before and near else "in no buffer"
        raise SimulationError("out of bounds", f"the address {address:#x} lies {where}")

    def split(self, addresses: Array, width: int, actor: Actor) -> Iterator[tuple[Segment, Any, Actor]]:
        """The segments that the addresses touch, each with an index that picks its share of them."""
        if addresses.size == 0:
            return
        low, high = int(addresses.min()), int(addresses.max())
        segment = self.segment_at(low)
        if int(np.bitwise_or.reduce(addresses)) % width:
            raise SimulationError(
                "misaligned", f"an access of {width} bytes to `{segment.name}` is not aligned to them"
            )
        if high + width <= segment.end:
            yield segment, slice(None), actor
            return
        left = np.arange(addresses.size)
        while left.size:
            segment = self.segment_at(int(addresses[left].min()))
            inside = addresses[left] + width <= segment.end
            if not inside.any():
                raise SimulationError(
                    "out of bounds", f"an access of {width} bytes crosses the end of `{segment.name}`"
                )
            share, left = left[inside], left[~inside]
            yield segment, share, actor._replace(thread=actor.thread[share]) if np.ndim(actor.thread) else actor
