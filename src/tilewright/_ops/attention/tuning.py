"""Chooses an attention kernel's configuration, and divides its tiles among the multiprocessors."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import FEW_ROWS, ROWS, Config, Source, tile_width
from tilewright._ops import counters
from tilewright._ops.route import STREAM_BYTES

HEAD_SIZES = (16, 32, 40, 64, 80, 96, 128, 160, 192, 256)  # those that are compiled; others take the next
_HALF_SIZES = (64, 128, 192, 256)
_SHARED_BYTES = 226 * 1024  # of 227, leaving one for barriers and posts
_L2_BYTES = 32 << 20  # of 50, for the keys and values in use
_FEW_KEYS = 256
_MOST_PIECES = 16  # for each multiprocessor. They take scratch, and a cache may be far emptier than its capacity.
_GRID_EXTENT = 65535  # along y and z
_TILE_TIMES = {1: 0.72, 2: 1.0, 3: 1.25}  # by consumers

# The 8-bit tensor cores keep only 14 bits of a sum. Sequences longer than this are summed in stretches.
LONGEST_SUM, _STRETCH = 16384, 2048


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
    extras: frozenset[str]  # the call's optional tensors, and "scoring" for other changes to its scores
    source: Source
    page_size: int
    has_stretches: bool  # a sequence may have more 8-bit keys than one accumulator should sum

    @property
    def shared_rows(self) -> int:
        """The queries that share a key head."""
        return self.q_length * self.heads // self.kv_heads

    @property
    def most_shared_rows(self) -> int:
        """One packed sequence may have all the queries."""
        return (self.packed_rows or self.q_length) * self.heads // self.kv_heads

    @property
    def halves(self) -> bool:
        """A head is too wide for one block."""
        return max(self.size, self.value_size) > HEAD_SIZES[-1]

    @property
    def general(self) -> bool:
        return bool(self.extras)

    @property
    def boolean_mask(self) -> bool:
        return "mask" in self.extras


class Schedule(NamedTuple):
    """The kernel's last arguments."""

    workers: int  # blocks or clusters; in decoding, those of one tile
    tiles: int
    whole_tiles: int
    shares: int
    lanes_at_once: int = 0
    look_ahead: int = 0
    stretch: int = 0
    streams: bool = False


def choose(shape: Shape, sms: int, spare_sms: int) -> tuple[Config, Schedule]:
    if _decodes(shape) and not spare_sms:  # only a persistent grid can leave multiprocessors free
        return _decoding(shape, sms)
    sms -= spare_sms
    config = _tile_shape(shape, sms)
    schedule = divide(shape, config, sms)
    return replace(config, splits=shape.general or shape.has_stretches or schedule.shares > 0), schedule


def _compiled_sizes(shape: Shape) -> list[int]:
    """The columns of keys and of values that one block takes."""
    sizes, parts = (_HALF_SIZES, 2) if shape.halves else (HEAD_SIZES, 1)
    return [next(n for n in sizes if n * parts >= wanted) for wanted in (shape.size, shape.value_size)]


def _packs_heads(shape: Shape) -> bool:
    """Alone, a head's queries come faster by TMA, unless they are so few that joining their pieces takes longer."""
    return shape.q_length <= (ROWS if shape.heads > shape.kv_heads else FEW_ROWS)


def _decodes(shape: Shape) -> bool:
    is_plain = T.dtype(shape.dtype).bits == 16 and not shape.halves
    fits_grid = max(shape.batch, shape.kv_heads) <= _GRID_EXTENT
    return (
        is_plain and shape.source != "elements" and fits_grid and _packs_heads(shape) and shape.most_shared_rows <= ROWS
    )


def _decoding(shape: Shape, sms: int) -> tuple[Config, Schedule]:
    size, value_size = _compiled_sizes(shape)
    widest, tiles = max(size, value_size), shape.batch * shape.kv_heads
    keys, stages = 128 if widest <= 64 else 64 if widest <= 128 else 32, 2  # an H200 reads best with 64 KiB in flight
    pieces = _pieces(tiles, -(-shape.seen_keys // keys), shape.shared_rows, shape.is_uneven and shape.batch > 1, sms)
    if tiles * pieces > sms and keys == 64:  # two blocks to a multiprocessor, so each should have less in flight
        keys, stages = 128, 1
    source, page_rows = _source(keys, shape)
    config = Config(
        shape.dtype, shape.out_dtype, size, value_size, 1, keys, stages, query_stages=1, out_panels=0,
        packs_heads=True, splits=True, general=not shape.extras <= {"k_lengths", "page_table"},
        boolean_mask=shape.boolean_mask, source=source, page_rows=page_rows,
        decoded_rows=FEW_ROWS if shape.most_shared_rows <= FEW_ROWS else ROWS,
    )  # fmt: skip
    streams = tiles * shape.seen_keys * (shape.size + shape.value_size) * 2 < STREAM_BYTES
    return config, Schedule(pieces, tiles, tiles, tiles * pieces if pieces > 1 else 0, streams=streams)


@lru_cache(maxsize=1024)
def _pieces(tiles: int, steps: int, rows: int, is_uneven: bool, sms: int) -> int:
    """Into how many pieces a decoding step cuts each tile's keys."""

    def delay(pieces: int) -> float:
        """Beyond the time to read the keys, in microseconds on an H200, where a step takes one if all SMs read."""
        blocks = tiles * pieces
        last_wave = (blocks - 1) % (2 * sms) + 1
        idle = max(0.75 - last_wave / sms, 0.06 if is_uneven else 0.03)  # three quarters of them use all the bandwidth
        join = 0.5 + 1.25 * -(-pieces // 16) * -(-rows // 8) if pieces > 1 else 0
        turns = -(-blocks // sms)  # of a multiprocessor. A third block starts with memory idle.
        return -(-steps // pieces) * idle + join + (turns / 2 if turns <= 2 else turns + 3)

    most = min(steps, sms, _MOST_PIECES * sms // tiles) if tiles < counters.COUNT else 1
    return min(range(1, max(most, 1) + 1), key=delay)


def _tile_shape(shape: Shape, sms: int) -> Config:
    """Each choice was timed against its neighbours on an H100."""
    halves, (size, value_size) = shape.halves, _compiled_sizes(shape)
    widest, is_narrow = max(size, value_size), T.dtype(shape.dtype).bits == 8
    packs_heads = _packs_heads(shape)
    keys = 64 if halves else _keys(shape, widest, is_narrow)
    # Exponentials take as long as small heads' products, so a third consumer keeps the tensor cores busy.
    is_lean = not (halves or shape.boolean_mask or _source(keys, shape)[0] in ("rows", "elements"))
    fits_three = is_lean and widest <= (80 if keys <= 80 else 128 if is_narrow else 64)
    is_alone = packs_heads or (shape.source == "elements" and widest > 192)  # its producer needs the registers
    consumers = 1 if is_alone else _consumers(shape, 3 if fits_three else 2, sms // 2 if halves else sms)
    if consumers == 3 and widest > 64:
        keys = min(keys, 96)
    holds_queries = is_lean and not packs_heads and widest <= (40 if consumers == 3 else 128)
    source, page_rows = _source(keys, shape)
    config = Config(
        shape.dtype, shape.out_dtype, size, value_size, consumers, keys, 2, 1, 2 * halves, holds_queries,
        halves, packs_heads, general=shape.general, boolean_mask=shape.boolean_mask, source=source, page_rows=page_rows,
    )  # fmt: skip
    return with_stages(config)


def _keys(shape: Shape, widest: int, is_narrow: bool) -> int:
    """As many as the registers hold, or fewer if a short sequence then has less padding."""
    if is_narrow:
        is_tight = widest > 192 and (shape.general or shape.out_dtype == shape.dtype or shape.q_length <= ROWS)
        return 128 if widest <= 128 else 64 if is_tight else 96
    most = 128 if widest <= 128 else 96 if widest <= 192 else 64
    if shape.general or shape.k_length > _FEW_KEYS:
        return most
    return min({most, min(most, 80), 64}, key=lambda keys: -(-shape.k_length // keys) * (keys + 12))


def _consumers(shape: Shape, most: int, workers: int) -> int:
    """More consumers work faster, but their taller tiles may be half empty or leave multiprocessors idle."""

    def time(consumers: int) -> float:
        spare = 0 if shape.packed_rows is None else shape.batch / 2  # on average half of these are empty
        tiles = (_row_blocks(shape, ROWS * consumers, 1) - spare) * shape.heads
        waves = tiles / workers if shape.seen_keys > 4 * _FEW_KEYS else -(-tiles // workers)  # long tiles are shared
        return waves * _TILE_TIMES[consumers]

    return min(range(1 + (shape.k_length > _FEW_KEYS), most + 1), key=time)


def _row_blocks(shape: Shape, rows: int, packed: int) -> int:
    if shape.packed_rows is None:
        return shape.batch * -(-shape.q_length * packed // rows)
    return shape.packed_rows * packed // rows + shape.batch


def _source(keys: int, shape: Shape) -> tuple[Source, int]:
    """Pages come by TMA if boxes of some height tile both them and a step's keys."""
    if shape.source != "pages":
        return shape.source, 0
    rows = next((rows for rows in (keys, 64, 32, 16) if shape.page_size % rows == keys % rows == 0), 0)
    return "pages" if rows else "rows", rows


def shared_bytes(config: Config) -> int:
    def row(columns: int, dtype: str) -> int:
        return int(tile_width(columns, dtype) * T.dtype(dtype).bytes)

    key_row, value_row = row(config.depth, config.dtype), row(config.value_size, config.dtype)
    total = config.query_stages * config.rows * key_row + config.stages * config.keys * (key_row + value_row)
    total += config.is_narrow * 2 * config.keys * -(-config.value_size // 32) * 32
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
    tiles, workers = (
        _row_blocks(shape, config.rows, packed) * shape.heads // packed,
        max(sms // config.cluster, 1),
    )
    shares = _shares(shape, config, tiles, workers)
    whole_tiles = tiles - tiles % workers if shares else tiles

    head_bytes = shape.k_length * (shape.size + shape.value_size) * T.dtype(shape.dtype).bytes
    kv_lanes = shape.batch * shape.kv_heads
    if shape.is_uneven:
        # Long tiles share their keys well enough, and need some waves in the last group to end together.
        blocks = max(-(-shape.q_length * group // config.rows), 1)
        for_balance = min(-(-4 * workers // blocks), blocks // 2)
        heads_at_once = min(max(_L2_BYTES // max(head_bytes, 1), for_balance, 1), kv_lanes)
    else:  # with few keys the queries are the traffic, and a token's heads lie side by side
        heads_at_once = shape.kv_heads if shape.k_length <= _FEW_KEYS else 1
    tickets = whole_tiles + shares
    draws_tickets = shape.is_uneven and tickets > workers and config.cluster == 1
    look_ahead = (1 if shape.seen_keys > 6 * config.keys else 3) * draws_tickets
    stretch = -(-(_STRETCH if shape.has_stretches else LONGEST_SUM) // config.keys)
    streams = tiles == kv_lanes and kv_lanes * head_bytes < STREAM_BYTES
    lanes_at_once = group // packed * heads_at_once
    return Schedule(min(workers, tickets), tiles, whole_tiles, shares, lanes_at_once, look_ahead, stretch, streams)


def _shares(shape: Shape, config: Config, tiles: int, workers: int) -> int:
    """Into how many shares to cut the keys of the last wave's tiles; 0 to leave them whole."""
    tail, steps = tiles % workers, -(-shape.seen_keys // config.keys)
    if not tail or (shape.is_uneven and tiles > workers):
        return 0
    has_few_rows = config.packs_heads and shape.shared_rows <= FEW_ROWS

    def cost(shares: int) -> float:
        """In keys. Leaving a piece costs about 160, and so does starting a second; then each piece is joined."""
        is_aligned = shares % tail == 0
        pieces = -(-shares // tail) + (not is_aligned)
        overhead = 160 * (1 if is_aligned else 3) + pieces * (8 if has_few_rows else 64)
        return -(-steps * tail // shares) * config.keys + overhead

    best = min((workers, *range(2 * tail, workers + 1, tail)), key=cost)
    # A kernel that can split is a little slower in every wave.
    return best if cost(best) < (0.9 - 0.012 * (tiles // workers)) * steps * config.keys else 0
