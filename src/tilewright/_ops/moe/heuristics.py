"""Chooses the tilings of gated layers' products from their sizes. Nothing here runs a kernel.

The choices won on an H200, on the layers of Qwen3-30B-A3B, OLMoE and Mixtral, with even and with skewed routing.
"""

from typing import NamedTuple

from tilewright._ir.integers import cdiv
from tilewright._kernels.gemm.config import SCALE_BLOCK, Multicast, Tiling
from tilewright._kernels.gemm.sm90_gated_fp8 import BLOCK_N
from tilewright._ops.route import STREAM_BYTES

_NARROW = 16, 32, 64  # the widths at which reading the weights is all that takes time
_WIDE, _WIDE_FP8 = 176, 112  # the most that leaves four stages; and registers for a partial accumulator
_PING_PONG_ROWS = 480  # with fewer, a group's tiles are too narrow for one consumer's
# For the second product: up to so many rows, an expert takes narrow tiles, one pair of blocks, or wide tiles.
_FEW_ROWS, _PAIR_ROWS, _MANY_ROWS = 96, 300, 384
_LONG_K = 4096  # beyond which a tile's stores are too rare for ping-pong to pay
_DISPATCH_FEATURES = 134  # copying a row takes as long as so many features of the gated product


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

    @property
    def mean_rows(self) -> float:
        return self.pairs / self.busy_groups


def tile_rows(tiling: Tiling) -> int:
    """The most tokens in a cluster's tile."""
    return tiling.block_n * tiling.cluster_n


def _narrow_width(load: Load) -> int | None:
    """Routers are uneven, and a busy expert should be read once too."""
    likely = min(load.tokens, 3 * load.mean_rows + 8)
    return next((width for width in _NARROW if likely <= width), None)


def _shared(operand: Multicast, load: Load, beyond: float = 0) -> Multicast:
    """The operand that a pair of blocks loads once for both, if a group has more rows than `beyond`."""
    return operand if load.sms > 1 and load.mean_rows > beyond else ""


def first_tiling(load: Load, features: int, is_gated: bool, quantizes: bool = False) -> Tiling:
    """For a product that gathers its tokens. Its result has `features` columns."""
    warpgroup_m, width = 64 if is_gated else 128, _narrow_width(load)
    if load.is_fp8:
        consumers = (
            1 if width and not quantizes and load.busy_groups * cdiv(features, 2 * warpgroup_m) < load.sms else 2
        )
        multicast = _shared("a", load, beyond=8 * _WIDE_FP8)
        return Tiling(consumers, warpgroup_m, width or _WIDE_FP8, 128, multicast)
    if width:
        return Tiling(1, warpgroup_m, width, 128) if width < _NARROW[-1] else Tiling(2, warpgroup_m, width)
    multicast = _shared("a", load, beyond=_WIDE)
    return Tiling(2, warpgroup_m, _WIDE, 64, multicast, out_panels=1, panel_rows=32)


def dispatches(load: Load, features: int) -> bool:
    """Whether to copy 16-bit tokens into sorted rows first, so that TMA can load them. Gathering would cost more."""
    if load.is_fp8 or load.mean_rows <= _WIDE:
        return False
    gain = 0.06 if load.mean_rows < _PING_PONG_ROWS else 0.1 if load.mean_rows < 1000 else 0.15  # of the product's time
    return gain * features > _DISPATCH_FEATURES


def sorted_gated_tiling(load: Load, features: int) -> Tiling:
    """For a gated product whose rows need no gathering."""
    if load.is_fp8 or load.mean_rows < _PING_PONG_ROWS:
        return first_tiling(load, features, is_gated=True)
    return Tiling(2, 64, 192, 64, _shared("b", load), ping_pong=True, out_panels=1)


def second_tiling(load: Load, features: int, k: int) -> Tiling:
    """For a product whose rows lie sorted. TMA fills a tile's spare rows with zeros, so here a wide one has a cost."""
    if load.is_fp8 or _narrow_width(load):
        return first_tiling(load, features, is_gated=False)
    if load.mean_rows <= _FEW_ROWS:
        return Tiling(2, 128, 64)
    if _WIDE < load.mean_rows <= _PAIR_ROWS:
        return Tiling(2, 128, 160, 64, _shared("a", load), panel_rows=32)
    if load.mean_rows < _MANY_ROWS:
        return Tiling(2, 128, _WIDE, 64, _shared("b", load), out_panels=1, panel_rows=32)
    if k > _LONG_K:
        return Tiling(2, 64, 256, 64, _shared("b", load))
    return Tiling(2, 128, 192, 64, _shared("b", load), ping_pong=True, out_panels=1)  # storing would else take a fifth


def prefers_wide_fp8(load: Load) -> bool:
    """Swapped FP8 tiles are too narrow to hide promotion, which on many rows costs more than padding does."""
    return load.is_fp8 and load.mean_rows >= 256


def wide_fp8_tiling(columns: int, is_grouped: bool, sms: int) -> Tiling:
    """A cluster along m would double the overhang of a group's last tile."""
    multicast: Multicast = "b" if not is_grouped else "a" if columns % (2 * BLOCK_N) == 0 else ""
    return Tiling(2, 64, BLOCK_N, SCALE_BLOCK, multicast if sms > 1 else "")


def gradient_tiling(gathers: str, sms: int) -> Tiling:
    """The operand that TMA loads is the wider, and a pair of blocks shares it."""
    if gathers == "a":
        return Tiling(2, 64, 256, multicast="b" if sms > 1 else "")
    return Tiling(2, 128, 128, multicast="a" if sms > 1 else "")


def evicts_weights_first(load: Load, tiling: Tiling, weight_bytes: int) -> bool:
    """Whether the weights should pass through L2 without staying."""
    return load.mean_rows <= tile_rows(tiling) and weight_bytes < STREAM_BYTES
