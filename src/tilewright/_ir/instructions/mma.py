"""The warp's matrix instruction, which takes all its operands from registers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilewright._ir.dtypes import DType
from tilewright._ir.instructions.base import Array, Hardware, Instruction
from tilewright._ir.instructions.warp import require_whole_warps
from tilewright._ir.instructions.wgmma import OPERAND_TYPES, STEP_BYTES, operand_values
from tilewright._ir.target import Feature


def _rows(words: Array, dtype: DType) -> Array:
    """Each warp's operand as (..., warp, row, depth). Its words go down the groups of 8 rows first, and then along."""
    outer = words.shape[1:-1]
    values = operand_values(np.ascontiguousarray(words).view(np.uint8), dtype)
    values = values.reshape(2, len(words) // 2, -1, 4, 8, 16 // dtype.bytes)  # half, group, iteration, warp, row, depth
    return values.transpose(2, 3, 1, 4, 0, 5).reshape(*outer, 4, 4 * len(words), -1)


@dataclass(frozen=True)
class Mma(Instruction):
    """(accumulator, a, b). Adds one GEMM of 16 x 8 x 32 bytes."""

    a_type: DType
    b_type: DType
    together = 32
    touches_memory = False
    outputs: ClassVar[dict[int, str]] = {0: "+"}

    def needs(self) -> Feature | None:
        return Feature.FP8 if self.a_type.is_float and self.a_type.bits == 8 else None

    def ptx(self) -> str:
        a, b = OPERAND_TYPES[self.a_type], OPERAND_TYPES[self.b_type]
        acc, depth = "f32" if a.accumulator.is_float else "s32", STEP_BYTES // self.a_type.bytes
        return f"mma.sync.aligned.m16n8k{depth}.row.col.{acc}.{a.name}.{b.name}.{acc} $0, $1, $2, $0;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        require_whole_warps(hardware, "mma")
        kind = OPERAND_TYPES[self.a_type].accumulator.numpy
        acc, a, b = (arg.get() for arg in args)
        product = _rows(a, self.a_type) @ _rows(b, self.b_type).swapaxes(-1, -2)
        product = product.reshape(-1, 4, 2, 8, 4, 2).transpose(2, 5, 0, 1, 3, 4).reshape(acc.shape)
        args[0].set((product + acc.view(kind)).astype(kind).view(np.uint32))
