"""Dropout on the host: its seed, its threshold, and its mask in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.attention.dropout import LEVELS, MULTIPLIER, Stream, Words

_WORD = (1 << 32) - 1


def draw_rng_state(like: Tensor) -> Tensor:
    """By an ordinary random operation, so that checkpointing, CUDA graphs and `torch.compile` treat it as one."""
    return torch.randint(-(2**63), 2**63 - 1, (2,), dtype=torch.int64, device=like.device)


def threshold(dropout: float) -> int:
    return min(round(dropout * LEVELS), LEVELS - 1) << 16


def kept_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _multiply(word: Any) -> tuple[Any, Any]:
    product = word * MULTIPLIER  # it wraps, which keeps all 64 bits
    return product >> 32 & _WORD, product & _WORD


def _wrap(value: Any) -> Any:
    return value & _WORD


def keeps(rng_state: Any, dropout: float, sequence: Any, head: Any, query: Any, key: Any) -> Any:
    """For int64 indices that broadcast."""
    return Stream.of(Words(_wrap, _multiply), rng_state[0], rng_state[1], sequence, head, threshold(dropout)).keeps(
        query, key
    )
