"""Instructions that exchange values within a warp."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright._ir.instructions.base import Hardware, Instruction
from tilewright._ir.source import SimulationError
from tilewright._ir.target import Feature

_THREADS = np.arange(128)
_LANES = _THREADS % 32


def require_whole_warps(hardware: Hardware, name: str) -> None:
    running = hardware.active().reshape(-1, 32)
    if (running.any(axis=1) != running.all(axis=1)).any():
        raise SimulationError("divergence", f"{name} needs all 32 threads of a warp, but only some of them run it")


@dataclass(frozen=True)
class Shuffle(Instruction):
    """(value, lane or distance) -> another lane's value, or our own where that lane does not exist.

    The lanes form groups of `width`. Only "bfly" reaches outside its own, and only into earlier ones.
    """

    mode: Literal["bfly", "idx", "up", "down"]
    width: int = 32
    together = 32
    touches_memory = False

    def ptx(self) -> str:
        limits = (32 - self.width) << 8 | (0 if self.mode == "up" else 31)
        return f"shfl.sync.{self.mode}.b32 $2, $0, $1, {limits}, 0xffffffff;"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        require_whole_warps(hardware, "a shuffle")
        value, step, first = args[0], args[1] & 31, _LANES // self.width * self.width
        lanes = {"bfly": _LANES ^ step, "idx": first + step % self.width, "up": _LANES - step, "down": _LANES + step}
        lane = lanes[self.mode]
        exists = lane >= first if self.mode == "up" else lane < first + self.width
        source = np.where(exists, _THREADS - _LANES + lane, _THREADS)
        value, source = np.broadcast_arrays(value, source)
        return np.take_along_axis(value, source, axis=-1)


@dataclass(frozen=True)
class Ballot(Instruction):
    """(test) -> one bit for each lane."""

    together = 32
    touches_memory = False

    def ptx(self) -> str:
        return "{.reg .pred p; setp.ne.b32 p, $0, 0; vote.sync.ballot.b32 $1, p, 0xffffffff;}"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        require_whole_warps(hardware, "a vote")
        bits = (args[0] != 0).astype(np.uint32) << _LANES.astype(np.uint32)
        return bits.reshape(*bits.shape[:-1], 4, 32).sum(axis=-1, dtype=np.uint32).repeat(32, axis=-1)


@dataclass(frozen=True)
class Vote(Ballot):
    """(test) -> 1 if it holds in any lane, else 0."""

    def ptx(self) -> str:
        return "{.reg .pred p; setp.ne.b32 p, $0, 0; vote.sync.any.pred p, p, 0xffffffff; selp.u32 $1, 1, 0, p;}"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        return (super().simulate(hardware, *args) != 0).astype(np.uint32)


@dataclass(frozen=True)
class MatchAny(Instruction):
    """(32 bits) -> one bit for each lane that has the same."""

    together = 32
    touches_memory = False

    def ptx(self) -> str:
        return "match.any.sync.b32 $1, $0, 0xffffffff;"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        require_whole_warps(hardware, "a match")
        values = args[0] + np.zeros(128, np.uint32)
        warps = values.reshape(*values.shape[:-1], 4, 32)
        bits = (warps[..., None] == warps[..., None, :]).astype(np.uint32) << np.arange(32, dtype=np.uint32)
        return bits.sum(axis=-1, dtype=np.uint32).reshape(values.shape)


@dataclass(frozen=True)
class WarpSum(Instruction):
    """(int32) -> its sum over the lanes."""

    together = 32
    touches_memory = False

    def ptx(self) -> str:
        return "redux.sync.add.s32 $1, $0, 0xffffffff;"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        require_whole_warps(hardware, "a warp's sum")
        values = args[0] + np.zeros(128, np.int32)
        return values.reshape(*values.shape[:-1], 4, 32).sum(axis=-1, dtype=np.int32).repeat(32, axis=-1)


@dataclass(frozen=True)
class ElectLane(Instruction):
    """() -> 1 in one lane of the warp, always the same one, else 0."""

    feature = Feature.TMA
    together = 32

    def ptx(self) -> str:
        return "{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 $0, 1, 0, p;}"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        require_whole_warps(hardware, "an election")
        return (_LANES == 0).astype(np.uint32)
