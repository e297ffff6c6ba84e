"""Divides an attention's work among the multiprocessors, as far as the host can."""

from functools import lru_cache

from tilewright._ir.integers import cdiv
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.decode_plan import MOST_SPLIT_SEQUENCES, SHORTEST_SPLIT
from tilewright._kernels.attention.tile_scheduler import Division
from tilewright._kernels.common.combine import combining_turns
from tilewright._ops import counters
from tilewright._ops.attention.heuristics import FEW_KEYS, Shape, decode_block_n
from tilewright._ops.route import L2_BYTES

_MOST_DECODE_BLOCKS = 8  # for each multiprocessor, since they take scratch
_PARTIALS_PER_WORKER = 3
_MOST_COMBINING_TURNS = 1  # two take longer than a second kernel


def decode_places(shape: Shape, sms: int) -> int:
    """How many blocks the decoding schedule has for each key head. Those beyond one for each sequence split keys."""
    steps = cdiv(shape.seen_keys, decode_block_n(shape))
    most_splits = cdiv(shape.seen_keys, SHORTEST_SPLIT) if shape.batch <= MOST_SPLIT_SEQUENCES else 1
    is_uneven = shape.is_uneven and shape.batch > 1
    tiles, size = shape.batch * shape.kv_heads, (shape.likely_max_seqlen_q * shape.group, shape.compiled_dims[1])
    return shape.batch * _decode_splits(tiles, size, steps, most_splits, is_uneven, sms)


@lru_cache(maxsize=1024)
def _decode_splits(tiles: int, size: tuple[int, int], steps: int, most: int, is_uneven: bool, sms: int) -> int:
    """Of an average tile, whose output has this size."""

    def delay(splits: int) -> float:
        """Beyond the time to read the keys, in microseconds on an H200, where a step takes one if all SMs read."""
        blocks = tiles * splits
        last_wave = (blocks - 1) % (2 * sms) + 1
        idle = max(0.75 - last_wave / sms, 0.06 if is_uneven else 0.03)  # three quarters of them use all the bandwidth
        turns = cdiv(blocks, sms)  # of a multiprocessor. A third block starts with memory idle.
        combining = 0 if splits == 1 else 2.5 if combining_turns(*size, splits) <= _MOST_COMBINING_TURNS else 4
        return float(cdiv(steps, splits) * idle + combining + (turns / 2 if turns <= 2 else turns + 3))

    return min(range(1, max(min(most, _MOST_DECODE_BLOCKS * sms // tiles), 1) + 1), key=delay)


def last_split_combines(shape: Shape, config: Config, places: int) -> bool:
    """In the decoding schedule. One long sequence may take all the spare places."""
    rows, splits = shape.likely_max_seqlen_q * shape.group, places - shape.batch + 1
    turns = combining_turns(rows, config.out_columns, splits if shape.is_uneven else places // shape.batch)
    return turns <= _MOST_COMBINING_TURNS and places * shape.kv_heads <= counters.COUNT


def most_partials(shape: Shape, config: Config, workers: int) -> int:
    """For the schedule that the GPU plans. It counts a batch's steps in 32 bits."""
    steps = shape.batch * max(cdiv(shape.max_seqlen_k, config.block_n), 1)
    return 0 if shape.batch_invariant or steps >= 1 << 30 else _PARTIALS_PER_WORKER * workers


def divide_tiles(shape: Shape, config: Config, sms: int) -> Division:
    tiles, workers = shape.m_blocks(config.block_m) * shape.heads, max(sms // config.cluster, 1)
    shares = _shares(shape, config, tiles, workers)
    whole_tiles = tiles - tiles % workers if shares else tiles
    if shape.is_uneven:
        # Long tiles share their keys well enough, and need some waves in the last group to end together.
        m_blocks = max(cdiv(shape.q_length * shape.group, config.block_m), 1)
        for_balance = min(cdiv(4 * workers, m_blocks), m_blocks // 2)
        fit_l2 = L2_BYTES // max(shape.k_length * shape.token_bytes, 1)
        kv_heads_at_once = min(max(fit_l2, for_balance, 1), shape.batch * shape.kv_heads)
    else:  # with few keys the queries are the traffic, and a token's heads lie side by side
        kv_heads_at_once = shape.kv_heads if shape.k_length <= FEW_KEYS else 1
    look_ahead = 0
    if shape.is_uneven and whole_tiles + shares > workers and config.cluster == 1:
        look_ahead = 1 if shape.seen_keys > 6 * config.block_n else 3
    workers = min(workers, whole_tiles + shares)
    return Division(workers, tiles, whole_tiles, shares, shape.group * kv_heads_at_once, look_ahead)


def _shares(shape: Shape, config: Config, tiles: int, workers: int) -> int:
    """Into how many shares to cut the keys of the last wave's tiles; 0 to leave them whole."""
    tail, steps = tiles % workers, cdiv(shape.seen_keys, config.block_n)
    if not tail or (shape.is_uneven and tiles > workers):
        return 0

    def cost(shares: int) -> int:
        """In keys. Leaving a partial result costs about 160, and so does starting a second; then each is combined."""
        is_aligned = shares % tail == 0
        splits = cdiv(shares, tail) + (0 if is_aligned else 1)
        overhead = 160 * (1 if is_aligned else 3) + 64 * splits
        return int(cdiv(steps * tail, shares) * config.block_n + overhead)

    def cost_in_turns(splits: int) -> float:
        """With more shares than workers, those that have short ones go on to others. All are busy, and so slower."""
        waves = tail / workers
        return max(shape.seen_keys / splits, 1.15 * waves * shape.mean_seen_keys) + splits * (512 * waves + 128)

    costs: dict[int, float] = {shares: cost(shares) for shares in (workers, *range(2 * tail, workers + 1, tail))}
    if shape.mean_seen_keys < shape.seen_keys and config.cluster == 1:
        splits = range(workers // tail + 1, _PARTIALS_PER_WORKER * workers // tail)
        costs |= {tail * each: cost_in_turns(each) for each in splits}
    best = min(costs, key=costs.__getitem__)
    # A kernel that can split is a little slower in every wave.
    return best if costs[best] < (0.9 - 0.012 * (tiles // workers)) * steps * config.block_n else 0
