"""The warpgroup matrix instructions, and the descriptors through which they read shared memory."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilewright._ir import dtypes
from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import DType
from tilewright._ir.instructions.base import RANK_SHIFT, Array, Hardware, Instruction, modifier
from tilewright._ir.layouts import matrix_layout, swizzled
from tilewright._ir.source import SimulationError
from tilewright._ir.target import Feature


class OperandType(NamedTuple):
    name: str
    accumulator: DType
    widths: tuple[int, ...]  # the legal n
    transposable: bool  # may lie in shared memory with m or n contiguous, and not only with k


_EVERY_EIGHTH = tuple(range(8, 257, 8))
_INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))

OPERAND_TYPES = {
    dtypes.float16: OperandType("f16", dtypes.float32, _EVERY_EIGHTH, True),
    dtypes.bfloat16: OperandType("bf16", dtypes.float32, _EVERY_EIGHTH, True),
    dtypes.float32: OperandType("tf32", dtypes.float32, _EVERY_EIGHTH, False),
    dtypes.float8_e4m3fn: OperandType("e4m3", dtypes.float32, _EVERY_EIGHTH, False),
    dtypes.float8_e5m2: OperandType("e5m2", dtypes.float32, _EVERY_EIGHTH, False),
    dtypes.int8: OperandType("s8", dtypes.int32, _INTEGER_WIDTHS, False),
    dtypes.uint8: OperandType("u8", dtypes.int32, _INTEGER_WIDTHS, False),
}
STEP_BYTES = 32  # the depth of one instruction


class Descriptor(NamedTuple):
    """The build-time half of a matrix descriptor.

    The run-time half is a word with the start address in its low 14 bits, and from bit 16 the distance between
    panels, both in units of 16 bytes.
    """

    swizzle: int
    group_bytes: int  # from one group of 8 rows in memory to the next
    k_major: bool

    @property
    def high_word(self) -> int:
        return {128: 1, 64: 2, 32: 3}[self.swizzle] << 30 | self.group_bytes >> 4


@lru_cache(maxsize=4096)
def _chunks(descriptor: Descriptor, low_word: int, rows: int) -> Array:
    """The addresses of an operand's 16-byte chunks, row by row as it lies in memory."""
    start, panel_bytes, width = (low_word & 0x3FFF) << 4, (low_word >> 16 & 0x3FFF) << 4, descriptor.swizzle
    row = np.arange(rows if descriptor.k_major else 16)[:, None]
    byte = np.arange(0, STEP_BYTES if descriptor.k_major else 2 * rows, 16)
    along = byte if descriptor.k_major else byte // width * panel_bytes + byte % width
    return swizzled(start + row // 8 * descriptor.group_bytes + row % 8 * width + along, width).ravel()


@cache
def _positions(columns: int, run: int) -> Array:
    """For each register and thread, the index of its element in the row-major matrix."""
    layout = matrix_layout(64, columns, run)
    row, column = layout.coordinates(np.arange(128), np.arange(layout.registers)[:, None])
    return row * columns + column


def operand_values(data: Array, dtype: DType) -> Array:
    if dtype is dtypes.bfloat16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if dtype is dtypes.float32:  # TF32 ignores the low 13 bits
        data = data.view(np.uint32) & np.uint32(0xFFFFE000)
    return data.view(dtype.numpy).astype(np.float64)


@dataclass(frozen=True)
class WgmmaMmaAsync(Instruction):
    """(accumulator, a, b, whether to add, a's advance, b's). One step of 64 x n x 32 bytes.

    `a` is in registers if it is None here. An advance is added to a whole descriptor, which takes one instruction.
    """

    n: int
    a_type: DType
    b_type: DType
    a: Descriptor | None
    b: Descriptor
    together = 128
    feature = Feature.WGMMA
    touches_memory = False  # its fence and its wait hold other accesses in place
    outputs: ClassVar[dict[int, str]] = {0: "+"}

    def ptx(self) -> str:
        kind = OPERAND_TYPES[self.a_type]
        types = f"{'f32' if kind.accumulator.is_float else 's32'}.{kind.name}.{OPERAND_TYPES[self.b_type].name}"
        setup = "".join(
            f"mov.b64 {x}, {{{word}, {d.high_word:#x}}}; add.s64 {x}, {x}, {advance}; "
            for x, d, word, advance in (("a", self.a, "$1", "$4"), ("b", self.b, "$2", "$5"))
            if d
        )
        flags = modifier(", 1, 1", kind.accumulator.is_float)
        if kind.transposable:
            flags += "".join(f", {int(not d.k_major)}" for d in (self.a, self.b) if d)
        return (
            f"{{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, $3, 0; {setup}"
            f"wgmma.mma_async.sync.aligned.m64n{self.n}k{STEP_BYTES // self.a_type.bytes}.{types} "
            f"$0, {'a' if self.a else '$1'}, b, p{flags};}}"
        )

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        if not hardware.active().all():
            raise SimulationError("divergence", "wgmma needs all 128 threads of a warpgroup")
        accumulator, a_operand, b_operand, add, a_advance, b_advance = args
        if self.a:
            a = self._from_shared(hardware, self.a, a_operand + a_advance, 64, self.a_type)
        else:
            run = 4 // self.a_type.bytes
            words = a_operand.lend(read=True, written=False)
            held = operand_values(words.view(np.uint8), self.a_type).reshape(4, 128, run)
            a = np.empty((64, 8 * run))
            a.ravel()[_positions(8 * run, run)] = held.swapaxes(1, 2).reshape(-1, 128)
        b = self._from_shared(hardware, self.b, b_operand + b_advance, self.n, self.b_type)
        # In float64 a step's sum is all but exact, so BLAS's order of addition does not reach the result's bits.
        product = (a @ b.T).take(_positions(self.n, 2))
        adds = bool(hardware.uniform(add))
        acc = accumulator.lend(read=adds, written=True).view(OPERAND_TYPES[self.a_type].accumulator.numpy)
        acc[...] = product + acc if adds else product

    @staticmethod
    def _from_shared(hardware: Hardware, descriptor: Descriptor, word: Any, rows: int, dtype: DType) -> Array:
        addresses = _chunks(descriptor, hardware.uniform(word), rows) + (hardware.rank << RANK_SHIFT)
        values = operand_values(hardware.engine("wgmma").read(Scope.SHARED, addresses, 16), dtype)
        return values.reshape(rows, -1) if descriptor.k_major else values.reshape(-1, rows).T


@dataclass(frozen=True)
class WgmmaFence(Instruction):
    together = 128
    feature = Feature.WGMMA

    def ptx(self) -> str:
        return "wgmma.fence.sync.aligned;"


@dataclass(frozen=True)
class WgmmaCommit(Instruction):
    together = 128
    feature = Feature.WGMMA

    def ptx(self) -> str:
        return "wgmma.commit_group.sync.aligned;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.commit("wgmma")


@dataclass(frozen=True)
class WgmmaWait(Instruction):
    pending: int
    together = 128
    feature = Feature.WGMMA

    def ptx(self) -> str:
        return f"wgmma.wait_group.sync.aligned {self.pending};"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.drain("wgmma", self.pending)


@dataclass(frozen=True)
class Pin(Instruction):
    """(registers). No instruction: it keeps NVRTC from moving the registers' uses across a fence or a wait."""

    outputs: ClassVar[dict[int, str]] = {0: "+"}

    def ptx(self) -> str:
        return ""
