"""Chooses an attention kernel's configuration, and divides its tiles among the multiprocessors."""

from dataclasses import replace
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config, Source, tile_width

HEAD_SIZES = (16, 32, 40, 64, 80, 96, 128, 160, 192, 256)  # those that are compiled; others take the next
_HALF_SIZES = (64, 128, 192, 256)
_SHARED_BYTES = 226 * 1024  # of 227, leaving one for barriers and posts
_L2_BYTES = 32 << 20  # of 50, for the keys and values in use


class Shape(NamedTuple):
    """What the choice depends on. Lengths are those of an average sequence."""

    dtype: str
    out_dtype: str
    size: int
    value_size: int
    batch: int
    heads: int
    kv_heads: int
    q_length: int
    k_length: int
    packed_rows: int | None  # all the sequences' queries, if they are packed
    seen_keys: int  # how many of its keys a query sees at most
    is_uneven: bool  # tiles differ in their keys, under a mask or by their sequences
    general: bool
    boolean_mask: bool
    source: Source
    page_size: int
    has_stretches: bool  # a sequence may have more 8-bit keys than one accumulator should sum


class Schedule(NamedTuple):
    """The kernel's last arguments."""

    workers: int
    tiles: int
    whole_tiles: int
    shares: int
    lanes_at_once: int
    look_ahead: int


def choose(shape: Shape, sms: int) -> tuple[Config, Schedule]:
    config = _tile_shape(shape, sms)
    schedule = divide(shape, config, sms)
    return replace(config, splits=shape.general or shape.has_stretches or schedule.shares > 0), schedule


def _tile_shape(shape: Shape, sms: int) -> Config:
    halves = max(shape.size, shape.value_size) > HEAD_SIZES[-1]
    sizes, parts = (_HALF_SIZES, 2) if halves else (HEAD_SIZES, 1)
    size, value_size = (next(n for n in sizes if n * parts >= wanted) for wanted in (shape.size, shape.value_size))
    widest = max(size, value_size)
    packs_heads = shape.q_length <= ROWS
    consumers = 1 if packs_heads else 2
    keys = 128 if widest <= 128 else 96 if widest <= 192 else 64
    is_narrow = T.dtype(shape.dtype).bits == 8
    if halves:
        keys = 64
    elif is_narrow:
        keys = 128 if value_size <= 192 else 96
    elif shape.k_length <= 80 and widest <= 192:
        keys = 64 if shape.k_length <= 64 else 80
    config = Config(
        shape.dtype, shape.out_dtype, size, value_size, consumers, keys, 2, 1, 2 * halves,
        halves=halves, packs_heads=packs_heads, general=shape.general, boolean_mask=shape.boolean_mask,
    )  # fmt: skip
    return with_stages(_with_source(config, shape))


def _with_source(config: Config, shape: Shape) -> Config:
    if shape.source != "pages":
        return replace(config, source=shape.source)
    rows = next((rows for rows in (config.keys, 64, 16) if shape.page_size % rows == config.keys % rows == 0), 0)
    return replace(config, source="pages" if rows else "rows", page_rows=rows)


def shared_bytes(config: Config) -> int:
    def row(columns: int, dtype: str) -> int:
        return int(tile_width(columns, dtype) * T.dtype(dtype).bytes)

    key_row, value_row = row(config.depth, config.dtype), row(config.value_size, config.dtype)
    total = config.query_stages * config.rows * key_row + config.stages * config.keys * (key_row + value_row)
    total += config.is_narrow * 2 * config.keys * -(-config.value_size // 16) * 16
    total += (config.halves and config.packs_heads) * config.rows * config.keys * 4
    return total + (not config.packs_heads) * config.out_panels * config.rows * 128


def with_stages(config: Config) -> Config:
    """Spends the shared memory that is left, on what helps most first."""
    wishes = (
        [{"out_panels": max(config.out_panels, 1)}, {"query_stages": 2}, {"out_panels": 2}]
        if not config.packs_heads
        else []
    )
    for wish in *wishes, {"stages": 3}, {"stages": 4}:
        if shared_bytes(richer := replace(config, **wish)) <= _SHARED_BYTES:  # type: ignore[arg-type]
            config = richer
    return config


def divide(shape: Shape, config: Config, sms: int) -> Schedule:
    group = shape.heads // shape.kv_heads
    packed = group if config.packs_heads else 1
    if shape.packed_rows is None:
        blocks = shape.batch * -(-shape.q_length * packed // (config.rows * config.sharers))
    else:
        blocks = shape.packed_rows * packed // (config.rows * config.sharers) + shape.batch
    tiles, workers = blocks * shape.heads // packed, max(sms // config.cluster, 1)
    shares = _shares(shape, config, tiles, workers)
    whole_tiles = tiles - tiles % workers if shares else tiles

    lanes_at_once = group // packed
    if shape.is_uneven:
        head_bytes = shape.k_length * (shape.size + shape.value_size) * T.dtype(shape.dtype).bytes
        lanes_at_once *= min(max(_L2_BYTES // max(head_bytes, 1), 1), shape.batch * shape.kv_heads)
    tickets = whole_tiles + shares
    draws_tickets = shape.is_uneven and tickets > workers and config.cluster == 1
    look_ahead = 1 if shape.seen_keys > 6 * config.keys else 3
    return Schedule(min(workers, tickets), tiles, whole_tiles, shares, lanes_at_once, look_ahead * draws_tickets)


def _shares(shape: Shape, config: Config, tiles: int, workers: int) -> int:
    """Into how many shares to cut the keys of the last wave's tiles; 0 to leave them whole."""
    tail, steps = tiles % workers, -(-shape.seen_keys // config.keys)
    if not tail or (shape.is_uneven and tiles > workers):
        return 0

    def cost(shares: int) -> float:
        """In steps. Leaving a piece costs about one, and so does starting a second; joining, half for each piece."""
        is_aligned = shares % tail == 0
        pieces = -(-shares // tail) + (not is_aligned)
        return -(-steps * tail // shares) + 1 + 2 * (not is_aligned) + pieces * (0.1 if config.packs_heads else 0.5)

    best = min((workers, *range(2 * tail, workers + 1, tail)), key=cost)
    return best if cost(best) < 0.85 * steps else 0
