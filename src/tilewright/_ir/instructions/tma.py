"""The tensor memory accelerator: copies of whole boxes between global and shared memory."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright._ir.buffers import Scope
from tilewright._ir.instructions.base import RANK_SHIFT, Array, Hardware, Instruction, SimulatedMap, modifier
from tilewright._ir.layouts import swizzled
from tilewright._ir.source import SimulationError
from tilewright._ir.target import Feature

# The cache policies that `createpolicy` makes for a whole range.
EVICTION = {"evict_normal": 0x1000000000000000, "evict_first": 0x12F0000000000000, "evict_last": 0x14F0000000000000}


class _Box(NamedTuple):
    """A box, cut into vectors of `width` bytes that lie wholly inside or outside the tensor."""

    width: int
    shared: Array
    inside: Array
    addresses: Array  # of the chunks inside


def _box(tensor: SimulatedMap, shared: int, corner: list[int]) -> _Box:
    item = tensor.dtype.bytes
    if shared % 128:
        raise SimulationError("misaligned", f"a TMA box starts {shared % 128} bytes past a 128-byte boundary")
    if corner[0] * item % 16:
        raise SimulationError("misaligned", f"a TMA box starts at column {corner[0]}, which is no multiple of 16 bytes")
    width = 16 if corner[0] + tensor.box[0] <= tensor.sizes[0] else math.gcd(16, tensor.sizes[0] * item)
    columns = corner[0] + np.arange(0, tensor.box[0], width // item)
    addresses, inside = tensor.address + columns * item, (columns >= 0) & (columns < tensor.sizes[0])
    for start, extent, size, stride in zip(corner[1:], tensor.box[1:], tensor.sizes[1:], tensor.strides, strict=True):
        at = start + np.arange(extent)[:, None]
        addresses, inside = (at * stride + addresses).ravel(), ((at >= 0) & (at < size) & inside).ravel()
    row, place = np.divmod(np.arange(inside.size), len(columns))
    pitch = max(tensor.box[0] * item, tensor.swizzle)  # a row of a narrow box still takes a whole row of its panel
    return _Box(width, swizzled(shared + pitch * row + width * place, tensor.swizzle), inside, addresses[inside])


def _coordinates(first: int, rank: int) -> str:
    return "{" + ", ".join(f"${first + axis}" for axis in range(rank)) + "}"


def _with_policy(opcode: str, operands: str, has_policy: bool, place: int) -> str:
    return f"{opcode}.L2::cache_hint {operands}, ${place};" if has_policy else f"{opcode} {operands};"


@dataclass(frozen=True)
class TmaLoad(Instruction):
    """(map, shared address, barrier, corner..., [mask of blocks], [cache policy]). What lies outside reads as zero."""

    rank: int
    multicast: bool = False
    has_policy: bool = False
    feature = Feature.TMA

    def ptx(self) -> str:
        opcode = f"cp.async.bulk.tensor.{self.rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = f"[$1], [$0, {_coordinates(3, self.rank)}], [$2]"
        if self.multicast:
            opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, ${3 + self.rank}"
        return _with_policy(opcode, operands, self.has_policy, 3 + self.rank + self.multicast)

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        for thread, shared, barrier, *corner in hardware.threads(*args[1 : 3 + self.rank + self.multicast]):
            mask = corner.pop() if self.multicast else 1 << hardware.rank
            box = _box(args[0], shared, corner)
            data = np.zeros((box.inside.size, box.width), np.uint8)
            for block in range(mask.bit_length()):
                if mask >> block & 1:
                    shift = block - hardware.rank << RANK_SHIFT
                    engine = hardware.loader(thread, barrier + shift, data.size)
                    data[box.inside] = engine.read(Scope.GLOBAL, box.addresses, box.width)
                    engine.write(Scope.CLUSTER, box.shared + shift, data)


@dataclass(frozen=True)
class TmaStore(Instruction):
    """(map, shared address, corner..., [cache policy]). Writes, or adds to, the part of the box inside the tensor."""

    rank: int
    add: bool = False
    has_policy: bool = False
    feature = Feature.TMA

    def ptx(self) -> str:
        copy = f"async.bulk.tensor.{self.rank}d.global.shared::cta"
        opcode = f"cp.reduce.{copy}.add" if self.add else f"cp.{copy}"
        operands = f"[$0, {_coordinates(2, self.rank)}], [$1]"
        return _with_policy(f"{opcode}.bulk_group", operands, self.has_policy, 2 + self.rank)

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        for thread, shared, *corner in hardware.threads(*args[1 : 2 + self.rank]):
            if min(corner) < 0:
                raise SimulationError("out of bounds", "a TMA store cannot start at a negative index")
            box, engine = _box(args[0], shared, corner), hardware.engine("store", thread)
            data = engine.read(Scope.SHARED, box.shared, box.width)[box.inside]
            if self.add:
                data = data.view(args[0].dtype.numpy)
            engine.write(Scope.GLOBAL, box.addresses, data, atomic=self.add)


@dataclass(frozen=True)
class TensorMapPrefetch(Instruction):
    """(map). A hint that fetches the map itself."""

    feature = Feature.TMA

    def ptx(self) -> str:
        return "prefetch.tensormap [$0];"


@dataclass(frozen=True)
class TmaStoreCommit(Instruction):
    feature = Feature.TMA

    def ptx(self) -> str:
        return "cp.async.bulk.commit_group;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.commit("store")


@dataclass(frozen=True)
class TmaStoreWait(Instruction):
    """Waits until all but `pending` of this thread's groups have read their source, or have landed."""

    pending: int
    reads_only: bool = True
    feature = Feature.TMA

    def ptx(self) -> str:
        return f"cp.async.bulk.wait_group{modifier('.read', self.reads_only)} {self.pending};"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.drain("store", self.pending, self.reads_only)
