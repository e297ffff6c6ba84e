"""One configuration of `fmha` or `fmhca`."""

import random
from dataclasses import dataclass
from typing import Literal

PAGE = 64  # tokens
INTERLEAVED_COLUMNS = 32

EPSILONS = {"fp16": 0.015, "bf16": 0.025, "e4m3": 0.15, "int8": 0.0}

# How the tokens of a batch are ordered: [total], [b, s] or [s, b].
Tokens = Literal["packed", "padded", "v1"]
# Which of Q, K and V share a buffer.
Buffers = Literal["qkv", "interleaved", "q-kv", "separate", "paged"]


@dataclass(frozen=True)
class Case:
    """Defaults are filled in and hints are left out, so command lines that mean the same give equal cases."""

    cross: bool
    b: int
    h: int
    h_kv: int
    d: int
    dv: int
    s: int  # the longest sequence of keys
    s_q: int  # and of queries
    min_s: int
    fix_s: bool
    dtype: str
    out_dtype: str
    tokens: Tokens
    buffers: Buffers
    causal: bool
    window: int  # 0: none
    chunk: int
    custom_mask: bool
    alibi: bool
    softcap: float
    sinks: bool
    save_softmax: bool
    scale_bmm1: float
    scale_softmax: float
    scale_bmm2: float
    ranges: tuple[int, int, int]  # of Q, K and V
    scales: tuple[float, float, float]
    epsilon: float
    skip_checks: bool
    runs: int
    warm_up_runs: int
    verbosity: int

    @property
    def out_scale(self) -> float:
        return self.scale_softmax * self.scale_bmm2

    def lengths(self) -> tuple[list[int], list[int]]:
        """Each sequence's queries and keys."""
        if self.cross:
            queries = min(self.s_q, self.min_s)
            return [queries] * self.b, [min(self.s, queries)] * self.b
        draw, shortest = random.Random(0), min(self.min_s, self.s)
        keys = [draw.randint(shortest, shortest if self.fix_s else self.s) for _ in range(self.b)]
        return [min(length, self.s_q) for length in keys], keys

    def slopes(self) -> list[float]:
        """ALiBi's, for each head."""
        n = 1 << (self.h.bit_length() - 1)
        return [2 ** (-8 * (t + 1) / n if t < n else -4 * (2 * (t - n) + 1) / n) for t in range(self.h)]
