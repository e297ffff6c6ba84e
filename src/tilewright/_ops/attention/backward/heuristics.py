"""Chooses the backward kernels' configurations, and divides their work."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright._ir.integers import cdiv
from tilewright._ir.target import HOPPER
from tilewright._kernels.attention.score_mod import Functions
from tilewright._kernels.attention.seqlen import count_blocks
from tilewright._kernels.attention_bwd.config import MOST_COLUMNS, SLAB, Config, Turn
from tilewright._kernels.attention_bwd.scheduler import Schedule
from tilewright._kernels.common.divisor import Divisor
from tilewright._ops.attention.heuristics import Shape
from tilewright._ops.route import L2_BYTES

HEAD_DIMS = (32, 64, 96, 128, 192, 256, 512)  # those that are compiled; others take the next

_MOST_OF_ONE = 256  # columns of dK or of dV in one launch
_TILE_STEPS, _SPLIT_STEPS = 1, 3  # what it costs to end a tile: by storing dK and dV, and by adding to them
_SCRATCH_STEPS = 7  # and to clear and convert their sums, which a group's tiles share
_SPLIT_SLOWDOWN = 1.05  # as those sums take room in L2
_LEAST_HEADS = 8  # at once, so that few tiles queue for each ordered sum, and that lists of any length end together
# Lists need fewer heads than that if those fill so many waves for each head of a tile, and then miss L2 less. H100,
# a video of 115,200 tokens: 6.8 GB from memory with one head at a time, and 17.5 with three.
_LISTED_WAVES = 8
# Of L2, for heads whose equal tiles add in order. H200, 32 x 16 heads of 64 on 1,024 tokens: 653 us with all of it,
# 635 with this share, and 738 with a quarter, where tiles queue.
_ORDERED_SHARE = 2 / 3


class Launch(NamedTuple):
    config: Config
    first_slab: int


def _compiled_dims(shape: Shape) -> tuple[int, int]:
    head_dim, head_dim_v = (next(n for n in HEAD_DIMS if n >= x) for x in (shape.head_dim, shape.head_dim_v))
    return head_dim, head_dim_v


def _is_plain(shape: Shape) -> bool:
    """Whether no function, no dropout and no list takes registers."""
    return shape.functions == Functions() and not shape.is_listed


def _block_m(shape: Shape, is_deterministic: bool) -> int:
    """As many queries as the registers hold scores for."""
    dims, is_plain = _compiled_dims(shape), _is_plain(shape)
    widest = max(dims)
    if widest > _MOST_OF_ONE:
        return 16
    if sum(dims) > MOST_COLUMNS or widest > 192:
        return 32
    if widest > 128:
        return 48 if is_plain else 32
    if widest > 64 and shape.functions.learns:
        return 32
    if widest > 64:
        if shape.is_uneven:  # 80 wastes more along a mask's edge, and ordered sums wait for the late dQ
            is_long = min(shape.q_length, shape.seen_keys) >= 6144 and not (shape.k_is_packed or is_deterministic)
        else:
            is_long = shape.q_length >= 1024
        return 80 if is_plain and is_long else 64
    only_drops = shape.functions == Functions(dropout=True) and not shape.is_listed
    return 128 if (is_plain or only_drops) and shape.q_length > 64 else 64


def _seen_queries(shape: Shape) -> int:
    """By one key, at most."""
    return min(shape.q_length, shape.seen_keys * cdiv(shape.q_length, max(shape.k_length, 1)))


def _turn(shape: Shape, block_m: int, is_deterministic: bool) -> Turn:
    """Turns pay on long tiles only, since a tile's last dQ then runs alone. Ordered sums wait for it, too.

    Steps of 80 queries have no registers to overlap their own GEMMs, so they always take turns.
    """
    widest, queries = max(_compiled_dims(shape)), _seen_queries(shape) // (2 if shape.is_uneven else 1)
    if widest > SLAB and block_m > 64:  # `_block_m` has found the tiles long
        return "softmax"
    if shape.functions != Functions() or is_deterministic:
        return "none"
    if widest <= SLAB:
        return "scores" if queries >= 1200 and not shape.is_listed else "none"
    return "softmax" if widest <= 128 and block_m == 64 and queries >= 900 else "none"


def base_config(shape: Shape, is_deterministic: bool) -> Config:
    (head_dim, head_dim_v), block_m = _compiled_dims(shape), _block_m(shape, is_deterministic)
    turn = _turn(shape, block_m, is_deterministic)
    return Config(
        dtype=shape.dtype,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        dk_columns=head_dim,
        dv_columns=head_dim_v,
        consumers=1 if max(head_dim, head_dim_v) > _MOST_OF_ONE else 2,
        block_m=block_m,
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
            part = replace(part, block_m=2 * config.block_m)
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
    n_blocks = count_blocks(shape.k_is_packed, shape.batch, shape.max_seqlen_k, config.block_n)
    steps, is_triangular = cdiv(_seen_queries(shape), config.block_m), _is_triangular(shape)

    def time(heads: int) -> float:
        """In steps. Tiles of many lengths go longest first, and end together after an even number of waves."""
        ending = _TILE_STEPS if heads == shape.group else _SPLIT_STEPS + _SCRATCH_STEPS * heads / shape.group
        tiles, each = n_blocks * shape.heads / heads, heads * steps / (2 if is_triangular else 1) + ending
        each *= 1 if heads == shape.group else _SPLIT_SLOWDOWN
        if is_triangular:
            waves = max(tiles / sms, 2 if heads == shape.group else 3.6)
            return each * (waves + (1 if shape.k_is_packed else math.sin(math.pi * waves / 2) ** 2 / waves))
        return each * math.ceil(tiles / sms)

    divisors = [heads for heads in range(1, 2 if needs_one_head else shape.group + 1) if shape.group % heads == 0]
    heads_per_tile = min(divisors, key=time)
    tiles = n_blocks * shape.heads // heads_per_tile
    # Ordered sums need no clearing, which pays as long as few tiles queue for each.
    has_short_queues = shape.seen_keys <= 8 * config.block_n and not (shape.k_is_packed or shape.is_listed)
    is_ordered = is_deterministic or (has_short_queues and heads_per_tile == shape.group)
    walk = _walk(shape, config, sms, heads_per_tile, is_ordered)
    return Schedule(min(sms, tiles), tiles, *Divisor.of(heads_per_tile), is_ordered, *walk)


def _is_triangular(shape: Shape) -> bool:
    """Whether tiles of keys differ in length, and some meet all queries. A sliding window's make a band instead."""
    return shape.is_uneven and _seen_queries(shape) == shape.q_length


def _walk(shape: Shape, config: Config, sms: int, heads_per_tile: int, is_ordered: bool) -> tuple[int, bool, int]:
    """The schedule's `heads_at_once`, `alternates` and `period`, which decide how often a step misses L2."""
    query_bytes = 6 * shape.head_dim + 2 * shape.head_dim_v  # q, dO and dQ's sums
    fit_l2 = L2_BYTES // max(heads_per_tile * _seen_queries(shape) * query_bytes, 1)
    if shape.is_uneven and not _is_triangular(shape):  # a window, whose tiles all start on queries of their own
        rotates = not (is_ordered or shape.is_listed)
        return 1, False, cdiv(_seen_queries(shape), config.block_m) + 1 if rotates else 0
    n_blocks = cdiv(shape.max_seqlen_k, config.block_n)
    if is_ordered:
        share = 1 if shape.is_uneven else _ORDERED_SHARE
        return max(int(share * fit_l2), _LEAST_HEADS), False, 0
    if shape.is_listed:
        enough = _LISTED_WAVES * heads_per_tile * sms // max(n_blocks, 1)
        return max(fit_l2, min(enough, _LEAST_HEADS), 1), False, 0
    if not shape.is_uneven:
        return 1, False, 0
    if shape.k_is_packed:
        return max(fit_l2, 2), False, 0
    heads = shape.batch * shape.heads // heads_per_tile
    paired = _heads_in_wave_pairs(heads, n_blocks, sms)
    return max(fit_l2, paired), fit_l2 < paired, 0


def _heads_in_wave_pairs(heads: int, n_blocks: int, sms: int) -> int:
    """How many causal heads run at once, longest tiles first. If they make an even number of whole waves, all blocks
    end together, and the next heads' tiles start side by side. The more heads, the fewer tiles share a load."""

    def misses(at_once: int) -> float:
        pairs = at_once * n_blocks / (2 * sms)
        return (0 if at_once == heads else 1 - pairs / max(math.ceil(pairs), 1)) + 1.3 * at_once / sms

    return min((count for count in range(1, min(heads, sms) + 1) if heads % count == 0), key=misses)
