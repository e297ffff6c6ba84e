"""Chooses a GEMM's tiling from a model of its time. Nothing here runs a kernel."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.gemm.config import LINE_COLUMNS, TINY_M, Config, Multicast, Tiling
from tilewright._kernels.gemm.grouping import DENSE, Grouping
from tilewright._ops.gemm.cost import RASTER_M, Candidates
from tilewright._ops.route import H100_SMS, STREAM_BYTES

UNTILED = Tiling(1, 64, 8)  # stands in a `Config` whose tiling is still to be chosen, which is called a kind
_LONE_RASTER = 6  # tiles, in a few waves without multicast. On an H200, taller groups took up to 44% longer.
KEPT_BYTES = 18_000_000  # of a matrix that can stay in L2
# Beyond either, the tiles that share an operand drift apart. On an H100, streaming it then took up to 30% longer.
_WAVES_IN_STEP, _BYTES_IN_STEP = 5, 110_000_000
_LONG_K = 512  # below it, a tile's stores take longer than its loads
SHORTLIST = 8  # configurations for all the row counts of one (n, k)
_ROW_COUNTS = np.r_[1, 16, 32, 48, 64:256:32, 256:1024:64, 64 * np.geomspace(16, 256, 49).round()].astype(int)
# The shortlist serves one token, decoding's other batches and powers of two first: they are what models use.
_WEIGHTS = np.select([_ROW_COUNTS == 1, _ROW_COUNTS < 512], [7, 2.5], 1)
_WEIGHTS *= np.where(_ROW_COUNTS & _ROW_COUNTS - 1, 1, 4)
_DOUBLED_LOSS = 0.1  # a loss of this size counts twice, so that no row count is given up for the others


class Shape(NamedTuple):
    """m and k are whole axes, over all groups."""

    m: int
    n: int
    k: int
    groups: int = 1
    expected_rows: int | None = None
    alignment: int = 1


class Choice(NamedTuple):
    tiling: Tiling
    may_stream: bool = True  # a kernel with stream-K also serves row counts for which that would cost time


class CacheHints(NamedTuple):
    """The kernel's parameters of these names."""

    raster_m: int
    evict_a_first: bool
    evict_b_first: bool


def k_splits(grouping: Grouping, n: int, k_bytes: int) -> int:
    """In how many parts k is summed. A row's bits depend on this, so it must not follow from m.

    A narrow GEMM has too few tiles to fill the GPU when m is small. A shorter k gains too little from that, and
    its large products lose up to a fifth. No part is empty.
    """
    return 4 if grouping is DENSE and n <= 1024 and k_bytes >= 4096 else 1


def batch_parts(count: int, m: int, n: int) -> int:
    """Into how many parts a sum over `count` products is cut: enough for one wave of square tiles on an H100."""
    return max(min(count, H100_SMS // max(cdiv(m, 128) * cdiv(n, 128), 1)), 1)


def tilings(grouping: Grouping, splits_k: bool) -> Iterator[Tiling]:
    """The kinds that won on some shape, on an H100 or an H200."""
    # A cluster along m would double the overhang of a group's last tile.
    along_m: tuple[Multicast, ...] = ("",) if grouping.restarts_tiles else ("", "b")
    either: tuple[Multicast, ...] = (*along_m, "a")
    for block_n in (16, 24, 32, 48, 56, 64, 96, 128, 192, 256) if grouping.is_dense else (64, 96, 128, 192, 256):
        block_k = 128 if block_n <= 96 else 64
        yield Tiling(1, 64, block_n, block_k)
        if grouping.is_dense and block_n <= 64:
            yield Tiling(1, 64, block_n, block_k, tiny_m=True, cluster_split_k=splits_k)
        if splits_k and block_n <= 128:
            yield Tiling(1, 64, block_n, block_k, cluster_split_k=True)
            yield Tiling(2, 64, block_n, cluster_split_k=True)
    if not splits_k:
        yield from (Tiling(1, 64, block_n, 128) for block_n in ((40, 72, 80, 128) if grouping.is_dense else (128,)))
    for block_n in range(32, 257, 16) if grouping.is_dense else (128, 160, 192, 208, 224, 256):
        yield from (Tiling(2, 64, block_n, multicast=multicast) for multicast in along_m)
    widths = (128, 160, 192) if grouping.labels_rows or grouping.axis == "k" else (128, 160, 192, 208)
    for block_n, multicast in product(widths, either):
        if block_n <= 192 or grouping.is_dense:  # beyond that, the walk through the groups spills
            yield Tiling(2, 128, block_n, multicast=multicast)
        yield Tiling(3, 64, block_n, multicast=multicast)
    if splits_k:
        yield from (Tiling(2, 64, 192, multicast=multicast, stream_k=True) for multicast in either)
        return
    can_stream = grouping.axis != "k" and not grouping.sums_batches
    for block_n, multicast in product((*widths, 144, 176) if grouping.is_dense else widths, either):
        ping_pong = Tiling(2, 128, block_n, 64, multicast, True, out_panels={128: 4, 208: 1}.get(block_n, 2))
        yield ping_pong
        if can_stream and block_n in (128, 192):
            yield ping_pong._replace(stream_k=True)
    yield Tiling(2, 64, 256, multicast="a")
    if can_stream:
        yield from (Tiling(2, 64, 256, multicast=multicast, stream_k=True) for multicast in along_m)


def fp8_tilings(grouping: Grouping, splits_k: bool) -> Iterator[Tiling]:
    """The kinds that won on some shape on an H200."""
    along_m: tuple[Multicast, ...] = ("",) if grouping.restarts_tiles else ("", "b")
    either: tuple[Multicast, ...] = (*along_m, "a")
    # Where it also walks through groups, or compares two blocks' labels, the scales' loader would spill.
    can_stream = grouping.labels_rows or (grouping.is_dense and not grouping.sums_batches)
    # A lone consumer has nobody to hide its promotion behind, so its stages hold several runs of k.
    for block_n in (16, 24, 32, 48, 56, 64, 96, 128) if grouping.is_dense else (64, 96, 128):
        block_k = 512 if block_n <= 32 and not splits_k else 256
        yield Tiling(1, 64, block_n, block_k)
        if grouping.is_dense and block_n <= 32:
            yield Tiling(1, 64, block_n, block_k, tiny_m=True, cluster_split_k=splits_k)
        if splits_k and block_n % 16 == 0:
            yield Tiling(1, 64, block_n, block_k, cluster_split_k=True)
    if splits_k:
        yield from (Tiling(2, 64, 64, 256, multicast) for multicast in along_m)
    for block_n in (96, 128, 160, 176, 192, 256) if grouping.is_dense else (128, 160, 192, 256):
        for multicast in either if block_n >= 128 else along_m:
            # Staging for a whole tile lets its store run beside the next tile's products.
            out_panels = 2 if block_n == 256 else cdiv(block_n, 64)
            tiling = Tiling(2, 64, block_n, 128, multicast, out_panels=out_panels)
            yield tiling
            if can_stream and block_n in (128, 192, 256) and (grouping.is_dense or multicast != "b"):
                yield tiling._replace(stream_k=True)
    if not splits_k:
        yield from (Tiling(3, 64, block_n, 128, multicast) for block_n, multicast in product((96, 128), either))
        if can_stream:
            yield Tiling(3, 64, 128, 128, stream_k=True)


def _most_accumulator_registers(config: Config) -> int:
    """What a consumer's share leaves, beside its addresses and its epilogue's values. With more, ptxas spills."""
    if config.is_scaled:  # scales by column take a register for every four columns
        most = 128 if config.tiling.consumers == 3 else 192
        return most - (config.scale_blocks * config.tiling.block_n // 4 if config.b_scales == "column" else 0)
    if config.tiling.consumers == 3:
        return 96
    if config.tiling.cluster_split_k or config.loads_addend:
        return 128
    return 192 if config.tiling.consumers == 2 and config.k_splits > 1 else 208


def is_legal(config: Config, alignment: int) -> bool:
    tiling = config.tiling
    return (
        config.accumulator_registers <= _most_accumulator_registers(config)
        and config.stages >= (5 if tiling.ping_pong and config.add == "in place" else 3)  # its stores hold loads up
        and (config.b_k_major or tiling.block_n == 32 or (tiling.block_n >= LINE_COLUMNS and tiling.block_n % 16 == 0))
        and (config.a_k_major or not tiling.tiny_m)
        and (not config.grouping.labels_rows or alignment % tiling.block_m == 0)
    )


def _with_more_stages(config: Config) -> Config:
    """Trades staging for a stage, up to five of them, or six where a sum is added. That saves up to a tenth."""
    wanted = 6 if config.add == "in place" else 5
    leaner = config._replace(tiling=config.tiling._replace(out_panels=max(config.tiling.out_panels // 2, 1)))
    return leaner if config.stages < min(leaner.stages, wanted) else config


def candidates(kind: Config, k: int, alignment: int, sms: int) -> Candidates:
    return _candidates(kind, k >= _LONG_K, alignment, sms)


@cache
def _candidates(kind: Config, has_long_k: bool, alignment: int, sms: int) -> Candidates:
    listed = (fp8_tilings if kind.is_scaled else tilings)(kind.grouping, kind.k_splits > 1)
    configs = [kind._replace(tiling=tiling) for tiling in listed]
    if has_long_k and not kind.is_scaled:
        configs = [_with_more_stages(config) for config in configs]
    return Candidates([config for config in configs if is_legal(config, alignment) and config.cluster <= sms], sms)


@lru_cache(maxsize=1024)
def shortlist(kind: Config, n: int, k: int, sms: int) -> Candidates:
    """The few configurations that together lose least, over all row counts, against the best for each."""
    legal = candidates(kind, k, 1, sms)
    times = legal.times(_ROW_COUNTS[:, None], n, k)
    losses = np.log(times / times.min(axis=1, keepdims=True)).clip(max=10)
    losses *= 1 + losses / _DOUBLED_LOSS
    chosen: list[int] = []
    for attempt in range(3 * SHORTLIST):  # fill the list, then reconsider each entry twice
        others = chosen[1:] if attempt >= SHORTLIST else chosen
        without = losses[:, others].min(axis=1, initial=np.inf)[:, None]
        chosen = [*others, int((_WEIGHTS @ np.minimum(losses, without)).argmin())]
    return Candidates([legal.configs[index] for index in sorted(set(chosen))], sms)


def _typical_group(grouping: Grouping, shape: Shape) -> tuple[int, int]:
    """The m and the k of one group."""
    if grouping.axis == "k":
        return shape.m, cdiv(shape.k, shape.groups)
    even = shape.m if grouping.is_dense or grouping.is_masked else cdiv(shape.m, shape.groups)
    return max(min(shape.expected_rows or even, shape.m), shape.alignment), shape.k


def modelled_size(grouping: Grouping, shape: Shape) -> tuple[float, int, int, int]:
    """The cost model's m, n, k and groups. m is rounded up, so that a new row count is seldom a new question."""
    m, k = _typical_group(grouping, shape)
    if grouping.labels_rows and not shape.expected_rows and shape.m >= shape.groups * shape.alignment:
        return shape.m / shape.groups, shape.n, k, shape.groups  # the rows are whole blocks already
    return round_up(m, TINY_M if m <= 256 else 64), shape.n, k, shape.groups


def choose(kind: Config, shape: Shape, sms: int, is_capped: bool = False) -> Choice:
    """If `is_capped`, the GPU has more than `sms` multiprocessors, so a launch must not have more blocks."""
    size = modelled_size(kind.grouping, shape)
    choice = _fastest(kind, size, shape.alignment, sms)
    config = kind._replace(tiling=choice.tiling)
    if is_capped and config.tiling.cluster_split_k and clusters_needed(config, shape) * config.cluster > sms:
        legal = candidates(kind, shape.k, 1, sms)
        return Choice(legal.configs[int(np.where(legal.cluster_split_k, np.inf, legal.times(*size)).argmin())].tiling)
    return choice


@lru_cache(maxsize=4096)
def _fastest(kind: Config, size: tuple[float, int, int, int], alignment: int, sms: int) -> Choice:
    _, n, k, _ = size
    is_weight_gradient = not kind.a_k_major or (kind.b_scales == "column" and kind.add == "in place")
    varies_in_m = kind.grouping is DENSE and not is_weight_gradient  # whose tokens are k
    allowed = shortlist(kind, n, k, sms) if varies_in_m else candidates(kind, k, alignment, sms)
    times, streams = allowed.estimate(*size)
    best = int(times.argmin())
    return Choice(allowed.configs[best].tiling, kind.grouping.is_ragged or bool(streams[best]))  # the GPU counts those


def clusters_needed(config: Config, shape: Shape) -> int:
    """At most this many tiles can exist, where a cluster's count as one."""
    tiling, grouping = config.tiling, config.grouping
    tiles_m = cdiv(shape.m, tiling.block_m * tiling.cluster_m)
    tiles_n = cdiv(shape.n, tiling.block_n * tiling.cluster_n)
    if grouping.out_per_group:
        return shape.groups * tiles_m * tiles_n
    return (tiles_m + shape.groups if grouping.restarts_tiles else tiles_m) * tiles_n


def _can_stream(size: int, readers: int, waves: float) -> bool:
    """Whether all the tiles that read an operand of so many bytes get it before it has left L2."""
    stay_in_step = waves <= 1 or (waves <= _WAVES_IN_STEP and size <= _BYTES_IN_STEP)
    return size < STREAM_BYTES and (readers <= 1 or (readers <= 4 and stay_in_step))


def cache_hints(config: Config, shape: Shape, sms: int) -> CacheHints:
    """An operand that few tiles read, and that is not the one worth keeping, streams through L2."""
    m, k = _typical_group(config.grouping, shape)
    a_bytes, b_bytes = (config.operand_bytes * shape.groups * extent * k for extent in (m, shape.n))
    tiles_m, tiles_n = cdiv(m, config.tiling.block_m), cdiv(shape.n, config.tiling.block_n)
    waves = shape.groups * tiles_m * tiles_n * config.k_splits // config.serial_k_splits / sms
    # A float32 output pushes much through L2, and a low raster group lets a small b stay there.
    keeps_b = config.out_dtype == "float32" and b_bytes <= shape.groups * KEPT_BYTES
    tiling, is_lone = config.tiling, not config.tiling.multicast and tiles_m * tiles_n <= 4 * sms
    return CacheHints(
        raster_m=min(RASTER_M // 4 if keeps_b else RASTER_M, _LONE_RASTER * tiling.block_m if is_lone else RASTER_M),
        evict_a_first=_can_stream(a_bytes, tiles_n, waves) and (waves <= 1 or a_bytes > b_bytes),
        evict_b_first=_can_stream(b_bytes, tiles_m, waves) and (waves <= 1 or b_bytes >= a_bytes),
    )
