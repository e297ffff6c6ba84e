"""Chooses the backward kernels' configurations, and divides their work."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright._ir.integers import cdiv
from tilewright._ir.target import HOPPER
from tilewright._kernels.attention.score_mod import Functions
from tilewright._kernels.attention.traced import Traced
from tilewright._kernels.attention_bwd.blocks import Blocks
from tilewright._kernels.attention_bwd.config import SLAB, Config
from tilewright._kernels.attention_bwd.scheduler import Schedule
from tilewright._ops.attention.division import L2_BYTES
from tilewright._ops.attention.heuristics import Shape

HEAD_DIMS = (32, 64, 96, 128, 192, 256, 512)  # those that are compiled; others take the next

_MOST_COLUMNS = 320  # of dK and dV together, that a consumer's registers hold beside a step's scores
_MOST_OF_ONE = 256
_TILE_STEPS, _SPLIT_STEPS = 1, 5  # what it costs to end a tile: by storing dK and dV, and by adding to them
_HEADS_AT_ONCE = 8  # even if they do not fit in L2: enough tiles of each still walk side by side


class Launch(NamedTuple):
    config: Config
    first_slab: int


def _compiled_dims(shape: Shape) -> tuple[int, int]:
    head_dim, head_dim_v = (next(n for n in HEAD_DIMS if n >= x) for x in (shape.head_dim, shape.head_dim_v))
    return head_dim, head_dim_v


def _block_m(shape: Shape) -> int:
    """As many queries as the registers hold scores for."""
    head_dim, head_dim_v = _compiled_dims(shape)
    is_lean = shape.functions == Functions() and not shape.is_listed
    learns = any(isinstance(mod, Traced) and mod.learns for mod in shape.functions.score_mods)
    if max(head_dim, head_dim_v) > _MOST_OF_ONE:
        return 16
    if head_dim + head_dim_v > _MOST_COLUMNS or max(head_dim, head_dim_v) > 192:
        return 32
    if max(head_dim, head_dim_v) > 128:
        return 48 if is_lean else 32
    if max(head_dim, head_dim_v) > 64 and learns:
        return 32
    if max(head_dim, head_dim_v) > 64:
        return 80 if is_lean and not shape.is_uneven and shape.q_length >= 1024 else 64
    return 128 if is_lean and shape.q_length > 64 else 64


def base_config(shape: Shape) -> Config:
    head_dim, head_dim_v = _compiled_dims(shape)
    return Config(
        dtype=shape.dtype,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        dk_columns=head_dim,
        dv_columns=head_dim_v,
        consumers=1 if max(head_dim, head_dim_v) > _MOST_OF_ONE else 2,
        block_m=_block_m(shape),
        early_dv=head_dim + head_dim_v < _MOST_COLUMNS or _block_m(shape) < 48,
        tables="none" if shape.tables == "none" else "all",
        functions=shape.functions,
    )


def launches(config: Config) -> Iterator[Launch]:
    """Wide heads find dV and dK apart, and so their scores twice. Fewer keys a tile would double dQ's additions."""
    if config.head_dim + config.head_dim_v <= _MOST_COLUMNS:
        yield Launch(_with_stages(config), 0)
        return
    for field, columns in ("dv_columns", config.head_dim_v), ("dk_columns", config.head_dim):
        part = replace(replace(config, dk_columns=0, dv_columns=0), **{field: min(columns, _MOST_OF_ONE)})  # type: ignore[arg-type]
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
    seen_queries = min(shape.q_length, shape.seen_keys * cdiv(shape.q_length, max(shape.k_length, 1)))
    steps = cdiv(seen_queries, config.block_m)

    def time(heads: int) -> float:
        """In steps. Tiles of many lengths go longest first, and end together if each worker has a few."""
        tiles, each = (
            n_blocks * shape.heads / heads,
            heads * steps + (_TILE_STEPS if heads == shape.group else _SPLIT_STEPS),
        )
        if shape.is_uneven and seen_queries == shape.q_length:
            return each * max(tiles / sms + (3 if shape.k_is_packed else 0), 3.6) / 2
        return each * math.ceil(tiles / sms)

    divisors = [heads for heads in range(1, 2 if needs_one_head else shape.group + 1) if shape.group % heads == 0]
    heads_per_tile = min(divisors, key=time)
    tiles = n_blocks * shape.heads // heads_per_tile
    # Ordered sums need no clearing, which pays as long as few tiles queue for each.
    has_short_queues = shape.seen_keys <= 8 * config.block_n and not (shape.k_is_packed or shape.is_listed)
    is_ordered = is_deterministic or (has_short_queues and heads_per_tile == shape.group)
    query_bytes = 6 * shape.head_dim + 2 * shape.head_dim_v  # q, dO and dQ's sums
    fit_l2 = L2_BYTES // max(heads_per_tile * seen_queries * query_bytes, 1)
    heads_at_once = max(fit_l2, _HEADS_AT_ONCE) if shape.is_uneven or is_ordered else 1
    return Schedule(min(sms, tiles), tiles, heads_per_tile, heads_at_once, is_ordered)
