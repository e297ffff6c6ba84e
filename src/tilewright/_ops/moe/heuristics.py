"""Chooses the tilings of gated layers' products from their sizes. Nothing here runs a kernel."""

from typing import NamedTuple

from tilewright._ir.integers import cdiv
from tilewright._kernels.gemm.config import Tiling
from tilewright._ops.route import STREAM_BYTES


class Load(NamedTuple):
    """`pairs` rows, from `tokens` tokens, over `groups` matrices. A dense layer has one."""

    tokens: int
    pairs: int
    groups: int
    is_fp8: bool
    sms: int

    @property
    def busy_groups(self) -> int:
        return min(self.groups, self.pairs)


class Width(NamedTuple):
    """What the products of one layer share, since one table lists their tiles."""

    block_n: int
    in_pairs: bool  # two blocks share a tile of the weights by multicast

    @property
    def tile_rows(self) -> int:
        return self.block_n * (2 if self.in_pairs else 1)


def width(load: Load) -> Width:
    """A tile costs only what its own width does, so a wide limit is cheap, and a busy expert is then read once."""
    mean = load.pairs / load.busy_groups
    widest, likely = 112 if load.is_fp8 else 192, min(load.tokens, 3 * mean + 8)
    block_n = next((size for size in (16, 32, 64) if likely <= size), widest)
    return Width(block_n, mean > widest and load.sms > 1)


def swapped_tiling(load: Load, features: int, is_gated: bool, quantizes: bool = False) -> Tiling:
    """For a result with `features` columns."""
    block_n, in_pairs = width(load)
    warpgroup_m, block_k = 64 if is_gated else 128, 128 if load.is_fp8 else 64
    is_few = load.busy_groups * cdiv(features, 2 * warpgroup_m) < load.sms and block_n <= 64
    consumers = 1 if is_few and not quantizes else 2
    return Tiling(
        consumers, warpgroup_m, block_n, block_k, "a" if in_pairs else "", out_panels=3 if block_n == 192 else 2
    )


def gradient_tiling(gathers: str, sms: int) -> Tiling:
    """The operand that TMA loads is the wider, and a pair of blocks shares it."""
    if gathers == "a":
        return Tiling(2, 64, 256, multicast="b" if sms > 1 else "")
    return Tiling(2, 128, 128, multicast="a" if sms > 1 else "")


def streams(load: Load, weight_bytes: int) -> bool:
    """Whether the weights should pass through L2 without staying."""
    return load.pairs <= load.busy_groups * width(load).tile_rows and weight_bytes < STREAM_BYTES
