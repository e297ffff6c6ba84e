"""Loads, stores, atomics and `cp.async`: memory accesses that threads make themselves."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import DType
from tilewright._ir.instructions.base import Array, Hardware, Instruction, modifier
from tilewright._ir.instructions.warp import require_whole_warps
from tilewright._ir.target import Feature


def _to_words(data: Array) -> Array:
    return np.moveaxis(data.view(np.uint32), -1, 0)


def _to_bytes(words: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(words, 0, -1)).view(np.uint8)


def _vector(words: int) -> str:
    return f".v{words}.b32" if words > 1 else ".b32"


@dataclass(frozen=True)
class LoadWords(Instruction):
    """(registers, address)"""

    space: Scope
    words: int
    outputs: ClassVar[dict[int, str]] = {0: "="}

    def ptx(self) -> str:
        return f"ld.{self.space.value}{_vector(self.words)} $0, [$1];"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        args[0].set(_to_words(hardware.load(self.space, args[1], 4 * self.words)))


@dataclass(frozen=True)
class StoreWords(Instruction):
    """(registers, address)"""

    space: Scope
    words: int

    def ptx(self) -> str:
        return f"st.{self.space.value}{_vector(self.words)} [$1], $0;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.store(self.space, args[1], _to_bytes(args[0].get()))


@dataclass(frozen=True)
class AsyncStoreWords(Instruction):
    """(registers, address in the cluster, mbarrier of the same block). The bytes count on the barrier as they land."""

    words: int
    feature = Feature.CLUSTER

    def ptx(self) -> str:
        return f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{_vector(self.words)} [$1], $0, [$2];"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        data = _to_bytes(args[0].get())
        addresses = np.broadcast_to(args[1], data.shape[:-1])
        running = np.broadcast_to(hardware.active(), addresses.shape)
        for first in range(0, 128, 32):
            lanes = running & (np.arange(128) // 32 == first // 32)
            if lanes.any():
                engine = hardware.loader(np.nonzero(lanes)[-1], hardware.uniform(args[2]), data[lanes].size, False)
                engine.write(Scope.CLUSTER, addresses[lanes], data[lanes])


@dataclass(frozen=True)
class _Matrices(Instruction):
    """(registers, address). Moves 8x8 matrices of 16-bit elements. Lane 8i + r names row r of matrix i."""

    count: int
    transposed: bool
    together = 32

    def _modifiers(self) -> str:
        return f"sync.aligned.m8n8.x{self.count}{modifier('.trans', self.transposed)}.shared.b16"

    def _naming_lanes(self) -> Array:
        return np.arange(128) % 32 < 8 * self.count


@dataclass(frozen=True)
class LoadMatrices(_Matrices):
    outputs: ClassVar[dict[int, str]] = {0: "="}

    def ptx(self) -> str:
        return f"ldmatrix.{self._modifiers()} $0, [$1];"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        require_whole_warps(hardware, "ldmatrix")
        rows = hardware.load(Scope.SHARED, args[1], 16, self._naming_lanes())
        outer = rows.shape[:-2]
        matrices = rows.view(np.uint16).reshape(*outer, 4, 4, 8, 8)  # warp, matrix, row, column
        if self.transposed:
            matrices = np.ascontiguousarray(matrices.swapaxes(-1, -2))
        words = matrices.view(np.uint32).reshape(*outer, 4, 4, 32)
        args[0].set(np.moveaxis(words, -2, 0).reshape(4, *outer, 128)[: self.count])


@dataclass(frozen=True)
class StoreMatrices(_Matrices):
    feature = Feature.STMATRIX

    def ptx(self) -> str:
        return f"stmatrix.{self._modifiers()} [$1], $0;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        require_whole_warps(hardware, "stmatrix")
        # With fewer than four matrices, the spare lanes store nothing.
        words = args[0].get()[np.arange(4) % self.count]
        outer = words.shape[1:-1]
        by_warp = np.ascontiguousarray(np.moveaxis(words.reshape(4, *outer, 4, 32), 0, -2))
        matrices = by_warp.view(np.uint16).reshape(*outer, 4, 4, 8, 8)
        if self.transposed:
            matrices = np.ascontiguousarray(matrices.swapaxes(-1, -2))
        rows = matrices.reshape(*outer, 128, 8).view(np.uint8)
        hardware.store(Scope.SHARED, args[1], rows, where=self._naming_lanes())


@dataclass(frozen=True)
class AsyncCopy(Instruction):
    """(shared address, global address, bytes to read). Fills the rest of `size` bytes with zeros."""

    size: int

    def ptx(self) -> str:
        # No .L2::cache_hint: NVRTC 13.0 turns that form into an illegal instruction.
        level = "cg.shared.global.L2::128B" if self.size == 16 else "ca.shared.global"
        return f"cp.async.{level} [$0], [$1], {self.size}, $2;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        target, source, live = args
        data = hardware.load(Scope.GLOBAL, source, self.size, live != 0, queued=True)
        hardware.store(Scope.SHARED, target, data, queued=True)


@dataclass(frozen=True)
class AsyncCopyCommit(Instruction):
    def ptx(self) -> str:
        return "cp.async.commit_group;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.commit("copy")


@dataclass(frozen=True)
class AsyncCopyWait(Instruction):
    pending: int

    def ptx(self) -> str:
        return f"cp.async.wait_group {self.pending};"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.drain("copy", self.pending)


@dataclass(frozen=True)
class AsyncCopyHold(Instruction):
    """(mbarrier). Its phase does not end before this thread's earlier copies have landed. This is no arrival."""

    def ptx(self) -> str:
        return "cp.async.mbarrier.arrive.shared.b64 [$0];"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.arrive_after_copies(args[0], arrivals=0)


@dataclass(frozen=True)
class LinePrefetch(Instruction):
    """(global address). A hint that brings a line into the L2 cache."""

    def ptx(self) -> str:
        return "prefetch.global.L2 [$0];"


@dataclass(frozen=True)
class BulkPrefetch(Instruction):
    """(global address, bytes), both multiples of 16. A hint that has TMA bring a run into the L2 cache."""

    feature = Feature.TMA

    def ptx(self) -> str:
        return "cp.async.bulk.prefetch.L2.global [$0], $1;"


_COMPARED = {"int32": "s32", "uint32": "u32", "int64": "s64", "uint64": "u64"}
_COMPARED |= {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
ATOMIC_TYPES = {
    "add": {
        "int32": "s32",
        "uint32": "u32",
        "int64": "u64",
        "uint64": "u64",
        "float16": "noftz.f16",
        "bfloat16": "noftz.bf16",
        "float32": "f32",
        "float64": "f64",
    },
    "max": _COMPARED,
    "min": _COMPARED,
    "exch": {"int32": "b32", "uint32": "b32", "float32": "b32", "int64": "b64", "uint64": "b64"},
}
_COMBINE = {"add": np.add, "max": np.fmax, "min": np.fmin, "exch": lambda old, new: new}


@dataclass(frozen=True)
class Atomic(Instruction):
    """(address, value) -> the old value."""

    op: str
    space: Scope
    dtype: DType
    order: Literal["relaxed", "acquire", "release", "acq_rel"] = "relaxed"
    is_emulated: bool = False  # for a bfloat16 sum, on a GPU that has none

    def ptx(self) -> str:
        kind = ATOMIC_TYPES[self.op][self.dtype]
        if self.is_emulated:
            return self._retried("{.reg .b16 one; mov.b16 one, 0x3F80; fma.rn.bf16 new, old, one, $1;}")
        if self.op in ("max", "min") and self.dtype.is_float:  # the hardware has these only for integers
            return self._retried(f"{self.op}.{kind} new, old, $1;")
        return f"atom.{self.order}.gpu.{self.space.value}.{self.op}.{kind} $2, [$0], $1;"

    def _retried(self, update: str) -> str:
        """A loop of compare-and-swap, in which `update` makes `new` from `old`."""
        bits, space = f"b{self.dtype.bits}", self.space.value
        return (
            f"{{.reg .pred p; .reg .{bits} old, new, seen; ld.relaxed.gpu.{space}.{bits} seen, [$0]; "
            f"again: mov.{bits} old, seen; {update} "
            f"atom.{self.order}.gpu.{space}.cas.{bits} seen, [$0], old, new; "
            f"setp.ne.{bits} p, seen, old; @p bra again; mov.{bits} $2, old;}}"
        )

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        return hardware.update(self.space, args[0], args[1], _COMBINE[self.op], self.order)


@dataclass(frozen=True)
class AcquireLoad(Instruction):
    """(global address) -> a 32-bit value, after which all that its writer released is visible."""

    dtype: DType
    yields = True

    def ptx(self) -> str:
        return "ld.acquire.gpu.global.b32 $1, [$0];"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        return hardware.update(Scope.GLOBAL, args[0], self.dtype.numpy.type(0), None, "acquire")
