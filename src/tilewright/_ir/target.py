"""A GPU architecture, as what it offers. Nothing else in the compiler names one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from functools import cache


class Feature(Enum):
    """What sm_80 lacks. Each value says what it is, and which GPUs have it."""

    FP8 = "8-bit floats", "an Ada GPU or a later one"
    TMA = "TMA, its byte counts and its fences", "a Hopper GPU or a later one"
    CLUSTER = "clusters", "a Hopper GPU or a later one"
    TRY_WAIT = "a wait that sleeps", "a Hopper GPU or a later one"
    STMATRIX = "stmatrix", "a Hopper GPU or a later one"
    BF16_ATOMICS = "atomic sums of bfloat16", "a Hopper GPU or a later one"
    PDL = "programmatic dependent launch", "a Hopper GPU or a later one"
    SETMAXNREG = "register budgets", "a Hopper GPU or a later one"
    WGMMA = "wgmma", "a Hopper GPU"
    TCGEN05 = "tcgen05", "a Blackwell GPU with tensor memory"


_SINCE_HOPPER = Feature.TMA, Feature.CLUSTER, Feature.TRY_WAIT, Feature.STMATRIX, Feature.BF16_ATOMICS, Feature.PDL
_SHARED_BYTES = {80: 166912, 87: 166912, 90: 232448, 100: 232448, 103: 232448}
_LEAST_SHARED_BYTES = 101376  # of any GPU from sm_80 on


@dataclass(frozen=True)
class Target:
    name: str  # as NVRTC takes it
    shared_bytes: int  # the most that a block can have
    features: frozenset[Feature]

    def has(self, feature: Feature | None) -> bool:
        return feature is None or feature in self.features

    @staticmethod
    @cache
    def named(name: str) -> Target:
        """From a name such as "sm_80". From sm_90 on it stands for that very GPU, with the instructions of its own."""
        if not (found := re.fullmatch(r"(sm|compute)_(\d{2,3})([af]?)", name)):
            raise ValueError(f'an architecture is a name such as "sm_80", not {name!r}')
        kind, number, suffix = found[1], int(found[2]), found[3]
        if kind == "sm" and number >= 90:
            suffix = suffix or "a"
        features: set[Feature] = set(_SINCE_HOPPER) if number >= 90 else set()
        if number >= 89:
            features.add(Feature.FP8)
        if suffix:
            features.add(Feature.SETMAXNREG)
        if suffix and number == 90:
            features.add(Feature.WGMMA)
        if suffix and number // 10 in (10, 11):
            features.add(Feature.TCGEN05)
        return Target(f"{kind}_{number}{suffix}", _SHARED_BYTES.get(number, _LEAST_SHARED_BYTES), frozenset(features))


HOPPER = Target.named("sm_90a")  # what the simulator runs and `get_kernel_source` shows, unless they are told another
