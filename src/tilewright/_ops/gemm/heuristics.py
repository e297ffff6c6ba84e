"""Chooses a GEMM's configuration from a model of its time. Nothing here runs a kernel."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tilewright._kernels.gemm.config import SHORT_ROWS, SPLIT_UNIT, Config, Form, Tiling
from tilewright._ops.gemm.cost import Candidates
from tilewright._ops.route import STREAM_BYTES

BAND_ROWS = 2048
KEPT_BYTES = 18_000_000
MENU = 8  # configurations for all the row counts of one (n, k)
_ROW_COUNTS = np.r_[1, 16, 32, 64:1024:64, 64 * np.geomspace(16, 256, 49).round()].astype(int)
# The menu serves one token and round counts first: they are what models use.
_WEIGHTS = np.select([_ROW_COUNTS == 1, _ROW_COUNTS & _ROW_COUNTS - 1 == 0], [20, 4], 1)


class Shape(NamedTuple):
    """m and k are whole axes, over all groups."""

    m: int
    n: int
    k: int
    groups: int = 1
    expected_rows: int | None = None
    alignment: int = 1


def splits(n: int, k: int) -> int:
    """In how many parts k is summed. A row's bits depend on this, so it must follow from n and k alone.

    A narrow product has too few tiles to fill the GPU when m is small. No part is empty.
    """
    return 4 if n <= 1024 and k >= 16 * SPLIT_UNIT else 1


def _tilings(form: Form, split: bool) -> Iterator[Tiling]:
    """The kinds that won on some shape on an H100."""
    uneven = form in ("ends", "aligned_ends", "counts")  # a pair along the rows would double a group's overhang
    row_pairs: Any = ("",) if uneven else ("", "rows")
    for columns in (16, 24, 32, 48, 56, 64, 96, 128, 192, 256) if form == "dense" else (64, 96, 128, 192, 256):
        depth = 128 if columns <= 96 else 64
        yield Tiling(1, 64, columns, depth)
        if form == "dense" and columns <= 64:
            yield Tiling(1, 64, columns, depth, short=True, spread=split)
        if split and columns <= 128:
            yield Tiling(1, 64, columns, depth, spread=True)
            yield Tiling(2, 64, columns, spread=True)
    if not split:
        yield Tiling(1, 64, 128, 128)
    for columns in range(32, 257, 16) if form == "dense" else (128, 160, 192, 208, 224, 256):
        yield from (Tiling(2, 64, columns, pair=pair) for pair in row_pairs)
    for columns, pair in product((128, 160, 192) + (208,) * (form != "labels"), (*row_pairs, "columns")):
        yield Tiling(2, 128, columns, pair=pair)
        yield Tiling(3, 64, columns, pair=pair)
        if not split and pair != "columns":
            panels = {128: 4, 208: 1}.get(columns, 2)
            yield Tiling(2, 128, columns, pair=pair, alternate=True, panels=panels)


def _is_legal(config: Config, alignment: int) -> bool:
    tiling = config.tiling
    most_registers = 128 if tiling.spread else {1: 208, 2: 208 if config.splits == 1 else 192, 3: 96}[tiling.consumers]
    if config.add not in ("", "in place"):
        most_registers = min(most_registers, 128)
    return (
        config.accumulator_registers <= most_registers
        and config.stages >= 3
        and (config.b_k_major or tiling.columns % 32 == 0 or tiling.columns in (144, 176))
        and (config.a_k_major or not tiling.short)
        and (config.form != "labels" or alignment % tiling.rows == 0)
    )


@cache
def _candidates(kind: Config, alignment: int, sms: int) -> Candidates:
    configs = (kind._replace(tiling=tiling) for tiling in _tilings(kind.form, kind.splits > 1))
    return Candidates([config for config in configs if _is_legal(config, alignment) and config.cluster <= sms], sms)


@lru_cache(maxsize=1024)
def _menu(kind: Config, n: int, k: int, sms: int) -> Candidates:
    """The few configurations that together lose least, over all row counts, against the best for each."""
    candidates = _candidates(kind, 1, sms)
    times = candidates.times(_ROW_COUNTS[:, None], n, k)
    losses = np.log(times / times.min(axis=1, keepdims=True)).clip(max=10)
    chosen: list[int] = []
    for turn in range(3 * MENU):  # fill the menu, then reconsider each entry twice
        others = chosen[1:] if turn >= MENU else chosen
        without = losses[:, others].min(axis=1, initial=10)[:, None]
        chosen = [*others, int((_WEIGHTS @ np.minimum(losses, without)).argmin())]
    return Candidates([candidates.configs[index] for index in sorted(set(chosen))], sms)


def _typical_group(form: Form, shape: Shape) -> tuple[int, int]:
    """The rows and the depth of one group."""
    if form.startswith("depth"):
        return shape.m, -(-shape.k // shape.groups)
    even = shape.m if form in ("dense", "counts") else -(-shape.m // shape.groups)
    return max(min(shape.expected_rows or even, shape.m), shape.alignment), shape.k


def choose(
    form: Form,
    dtype: str,
    out_dtype: str,
    a_k_major: bool,
    b_k_major: bool,
    add: str,
    add_in_pairs: bool,
    shape: Shape,
    sms: int,
    is_capped: bool = False,
) -> Config:
    """If `is_capped`, the GPU has more than `sms` multiprocessors, so a launch must not have more blocks."""
    parts = splits(shape.n, shape.k) if form == "dense" else 1
    kind = Config(form, dtype, out_dtype, a_k_major, b_k_major, add, add_in_pairs, parts, Tiling(1, 64, SHORT_ROWS))
    rows, depth = _typical_group(form, shape)
    rows += -rows % (SHORT_ROWS if rows <= 256 else 64)  # so that a new row count is seldom a new question
    config = _fastest(kind, rows, shape.n, depth, shape.groups, shape.alignment, sms)
    if is_capped and config.tiling.spread and clusters_needed(config, shape) * config.cluster > sms:
        return _fastest_persistent(kind, rows, shape.n, depth, sms)
    return config


@lru_cache(maxsize=4096)
def _fastest_persistent(kind: Config, rows: int, n: int, k: int, sms: int) -> Config:
    candidates = _candidates(kind, 1, sms)
    return candidates.configs[int(np.where(candidates.spread, np.inf, candidates.times(rows, n, k)).argmin())]


@lru_cache(maxsize=4096)
def _fastest(kind: Config, rows: int, n: int, k: int, groups: int, alignment: int, sms: int) -> Config:
    candidates = _menu(kind, n, k, sms) if kind.form == "dense" else _candidates(kind, alignment, sms)
    uneven = kind.form in ("ends", "counts")
    return candidates.configs[int(candidates.times(rows, n, k, groups, uneven).argmin())]


def clusters_needed(config: Config, shape: Shape) -> int:
    """At most this many tiles, or pairs of tiles, can exist."""
    tiling = config.tiling
    down = -(-shape.m // (tiling.rows * (2 if tiling.pair == "rows" else 1)))
    across = -(-shape.n // (tiling.columns * (2 if tiling.pair == "columns" else 1)))
    if config.form in ("ends", "aligned_ends"):
        return (down + shape.groups) * across
    return down * across * (1 if config.form in ("dense", "labels") else shape.groups)


def cache_hints(config: Config, shape: Shape, sms: int) -> tuple[int, bool, bool]:
    """How many rows a band of tiles has, and whether a and b stream through L2."""
    rows, depth = _typical_group(config.form, shape)
    a_bytes, b_bytes = (2 * shape.groups * extent * depth for extent in (rows, shape.n))
    down, across = -(-rows // config.tiling.rows), -(-shape.n // config.tiling.columns)
    one_wave = shape.groups * down * across * (config.splits if config.tiling.spread else 1) <= sms
    streams_a = across <= 4 and a_bytes < STREAM_BYTES and (one_wave or a_bytes > b_bytes)
    streams_b = down <= 4 and b_bytes < STREAM_BYTES and (one_wave or b_bytes >= a_bytes)
    # A float32 output pushes much through L2, and a low band lets a small b stay there.
    keeps_b = config.out_dtype == "float32" and b_bytes <= shape.groups * KEPT_BYTES
    return BAND_ROWS // (4 if keeps_b else 1), streams_a, streams_b
