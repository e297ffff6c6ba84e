"""Chooses the backward kernels' configurations, and divides their work."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright._ir.integers import cdiv
from tilewright._ir.target import HOPPER
from tilewright._kernels.attention.score_mod import Functions
from tilewright._kernels.attention_bwd.blocks import Blocks
from tilewright._kernels.attention_bwd.config import MOST_COLUMNS, SLAB, Config, Turn
from tilewright._kernels.attention_bwd.scheduler import Schedule
from tilewright._kernels.common.divisor import Divisor
from tilewright._ops.attention.division import L2_BYTES
from tilewright._ops.attention.heuristics import Shape

HEAD_DIMS = (32, 64, 96, 128, 192, 256, 512)  # those that are compiled; others take the next

_MOST_OF_ONE, _DV_STEPS = 256, 2
_TILE_STEPS, _SPLIT_STEPS = 1, 3  # what it costs to end a tile: by storing dK and dV, and by adding to them
_SCRATCH_STEPS = 7  # and to clear and convert their sums, which a group's tiles share
_SPLIT_SLOWDOWN = 1.05  # as those sums take room in L2
_ORDERED_HEADS = 8  # that run at once even if they do not fit in L2, so that few tiles queue for each sum


class Launch(NamedTuple):
    config: Config
    first_slab: int


def _compiled_dims(shape: Shape) -> tuple[int, int]:
    head_dim, head_dim_v = (next(n for n in HEAD_DIMS if n >= x) for x in (shape.head_dim, shape.head_dim_v))
    return head_dim, head_dim_v


def _is_lean(shape: Shape) -> bool:
    return shape.functions == Functions() and not shape.is_listed


def _block_m(shape: Shape, is_deterministic: bool) -> int:
    """As many queries as the registers hold scores for."""
    head_dim, head_dim_v = _compiled_dims(shape)
    is_lean = _is_lean(shape)
    if max(head_dim, head_dim_v) > _MOST_OF_ONE:
        return 16
    if head_dim + head_dim_v > MOST_COLUMNS or max(head_dim, head_dim_v) > 192:
        return 32
    if max(head_dim, head_dim_v) > 128:
        return 48 if is_lean else 32
    if max(head_dim, head_dim_v) > 64 and shape.functions.learns:
        return 32
    if max(head_dim, head_dim_v) > 64:
        if shape.is_uneven:  # 80 wastes more along a mask's edge, and ordered sums wait for the late dQ
            is_long = min(shape.q_length, shape.seen_keys) >= 4096 and not (shape.k_is_packed or is_deterministic)
        else:
            is_long = shape.q_length >= 1024
        return 80 if is_lean and is_long else 64
    only_drops = shape.functions == Functions(dropout=True) and not shape.is_listed
    return 128 if (is_lean or only_drops) and shape.q_length > 64 else 64


def _seen_queries(shape: Shape) -> int:
    """By one key, at most."""
    return min(shape.q_length, shape.seen_keys * cdiv(shape.q_length, max(shape.k_length, 1)))


def _turn(shape: Shape, block_m: int, is_deterministic: bool) -> Turn:
    """Turns pay on long tiles only, since a tile's last dQ then runs alone. Ordered sums would wait for it, too."""
    if not _is_lean(shape) or is_deterministic:
        return "none"
    widest, queries = max(_compiled_dims(shape)), _seen_queries(shape) // (2 if shape.is_uneven else 1)
    if widest <= SLAB:
        return "scores" if queries >= 1200 else "none"
    return "softmax" if widest <= 128 and block_m == 64 and queries >= 900 else "none"


def base_config(shape: Shape, is_deterministic: bool) -> Config:
    (head_dim, head_dim_v), block_m = _compiled_dims(shape), _block_m(shape, is_deterministic)
    turn, is_narrow = _turn(shape, block_m, is_deterministic), max(head_dim, head_dim_v) <= SLAB
    return Config(
        dtype=shape.dtype,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        dk_columns=head_dim,
        dv_columns=head_dim_v,
        consumers=1 if max(head_dim, head_dim_v) > _MOST_OF_ONE else 2,
        block_m=block_m,
        dq_place="next_step" if block_m == 80 or turn != "none" else "after_dk" if is_narrow else "before_dk",
        turn=turn,
        do_stages=1 if turn == "none" else 2,
        tables="none" if shape.tables == "none" else "all",
        functions=shape.functions,
    )


def launches(config: Config) -> Iterator[Launch]:
    """Wide heads find dV and dK apart, and so their scores twice. Fewer keys a tile would double dQ's additions."""
    if config.head_dim + config.head_dim_v <= MOST_COLUMNS:
        yield Launch(_with_stages(config), 0)
        return
    for field, columns in ("dv_columns", config.head_dim_v), ("dk_columns", config.head_dim):
        part = replace(replace(config, dk_columns=0, dv_columns=0), **{field: min(columns, _MOST_OF_ONE)})  # type: ignore[arg-type]
        if not part.dk_columns and config.functions == Functions():  # without dP, twice as many scores fit
            part = replace(part, block_m=_DV_STEPS * config.block_m)
        for first in range(0, columns, _MOST_OF_ONE):
            yield Launch(_with_stages(part), first // SLAB)


def _with_stages(config: Config) -> Config:
    """Spends the shared memory that is left, on what helps most first."""
    wishes = ("out_stages", 1), ("do_stages", 2), ("out_stages", 2), ("kv_stages", 2), ("q_stages", 3), ("do_stages", 3)
    for field, count in wishes:
        richer = replace(config, **{field: count})  # type: ignore[arg-type]
        if richer.shared_bytes <= HOPPER.shared_bytes:
            config = richer
    return config


def divide(shape: Shape, config: Config, sms: int, is_deterministic: bool, needs_one_head: bool) -> Schedule:
    """A tile that takes a group's heads together writes dK and dV once, and needs no scratch for them."""
    n_blocks = Blocks.total(shape.k_is_packed, shape.batch, shape.max_seqlen_k, config.block_n)
    seen_queries = _seen_queries(shape)
    steps, is_triangular = cdiv(seen_queries, config.block_m), shape.is_uneven and seen_queries == shape.q_length

    def time(heads: int) -> float:
        """In steps. Tiles of many lengths go longest first, and end together if each worker has a few."""
        ending = _TILE_STEPS if heads == shape.group else _SPLIT_STEPS + _SCRATCH_STEPS * heads / shape.group
        tiles, each = n_blocks * shape.heads / heads, heads * steps / (2 if is_triangular else 1) + ending
        each *= 1 if heads == shape.group else _SPLIT_SLOWDOWN
        if is_triangular:
            return each * max(tiles / sms + (1 if shape.k_is_packed else 0), 2 if heads == shape.group else 3.6)
        return each * math.ceil(tiles / sms)

    divisors = [heads for heads in range(1, 2 if needs_one_head else shape.group + 1) if shape.group % heads == 0]
    heads_per_tile = min(divisors, key=time)
    tiles = n_blocks * shape.heads // heads_per_tile
    # Ordered sums need no clearing, which pays as long as few tiles queue for each.
    has_short_queues = shape.seen_keys <= 8 * config.block_n and not (shape.k_is_packed or shape.is_listed)
    is_ordered = is_deterministic or (has_short_queues and heads_per_tile == shape.group)
    query_bytes = 6 * shape.head_dim + 2 * shape.head_dim_v  # q, dO and dQ's sums
    fit_l2 = L2_BYTES // max(heads_per_tile * seen_queries * query_bytes, 1)
    # The last heads' longest tiles must start early enough. Without a split, that matters more than L2.
    two_rounds = cdiv(2 * sms, cdiv(max(shape.k_length, 1), config.block_n))
    least = _ORDERED_HEADS if is_ordered or heads_per_tile == shape.group > 1 else min(two_rounds, _ORDERED_HEADS)
    heads_at_once = max(fit_l2, least) if is_triangular or is_ordered else 1
    is_ascending = shape.is_uneven and not (is_triangular or is_ordered or shape.is_listed)
    return Schedule(min(sms, tiles), tiles, *Divisor.of(heads_per_tile), heads_at_once, is_ordered, is_ascending)
