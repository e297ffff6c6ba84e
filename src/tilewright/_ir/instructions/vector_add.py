"""One atomic addition to four neighbouring floats, which costs the L2 cache a quarter of the requests."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright._ir.buffers import Scope
from tilewright._ir.instructions.base import Hardware, Instruction
from tilewright._ir.source import SimulationError
from tilewright._ir.target import Feature


@dataclass(frozen=True)
class VectorAdd(Instruction):
    """(global address, four float32)"""

    feature = Feature.TMA  # it came with the same generation

    def ptx(self) -> str:
        return "red.relaxed.gpu.global.add.v4.f32 [$0], {$1, $2, $3, $4};"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        if np.any(hardware.active() & (args[0] % 16 != 0)):
            raise SimulationError("misaligned", "an addition of four floats must start on a 16-byte boundary")
        for place, values in enumerate(args[1:]):
            hardware.update(Scope.GLOBAL, args[0] + 4 * place, values, np.add, "relaxed")
