"""Chooses an attention kernel's schedule and configuration, from what the host knows of a call."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import tilewright.language as T
from tilewright._ir.integers import cdiv
from tilewright._ir.target import HOPPER
from tilewright._kernels.attention.block import shared_bytes
from tilewright._kernels.attention.config import Config, Loader
from tilewright._kernels.attention.promotion import INTERVAL
from tilewright._kernels.attention.score_mod import Functions, Softcap
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Tables, count_blocks
from tilewright._runtime.tensors import VECTOR_BYTES

HEAD_DIMS = (16, 32, 40, 64, 80, 96, 128, 160, 192, 256)  # those that are compiled; others take the next
FEW_KEYS = 256
LONGEST_SUM = 16384  # of FP8 keys, unless the caller asks for promotion

_HALF_DIMS = (64, 128, 192, 256)
_FEW_QUERIES = 16
_GRID_EXTENT = 65535  # along y
_STEP_TIMES = {1: 0.72, 2: 1.0, 3: 1.25}  # by consumers
_EARLY_GAIN = 0.93  # of two consumers' time on small heads, with early columns
_TILE_KEYS, _SHARING_KEYS = 192, 670  # a tile's start and end, and sharing a last wave, take as long as so many keys

Schedule = Literal["decode", "batch", "tiles"]


class Shape(NamedTuple):
    """What the choice depends on. `q_length` and `k_length` are those of an average sequence."""

    dtype: str
    kv_dtype: str
    out_dtype: str
    head_dim: int
    head_dim_v: int
    batch: int
    heads: int
    kv_heads: int
    q_length: int
    k_length: int
    max_seqlen_q: int  # certain: one packed sequence may have all the queries
    max_seqlen_k: int
    likely_max_seqlen_q: int  # the caller's hint, if there is one
    q_is_packed: bool
    k_is_packed: bool
    k_is_cache: bool
    seen_keys: int  # how many of its keys a query sees at most
    mean_seen_keys: int  # and how many on average, if its mask is like a causal one
    is_uneven: bool  # tiles differ in their keys, under a mask or by their sequences
    loader: Loader
    page_size: int
    tables: Tables
    descale: bool
    functions: Functions  # without the `listed_mask`, which depends on the tiles
    is_listed: bool
    has_block_mask: bool
    batch_invariant: bool
    precise_sums: bool

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def cluster(self) -> int:
        """Two blocks share a head that is too wide for one."""
        return 2 if max(self.head_dim, self.head_dim_v) > HEAD_DIMS[-1] else 1

    @property
    def compiled_dims(self) -> tuple[int, int]:
        """The columns of keys and of values that one block takes."""
        vector = VECTOR_BYTES // T.dtype(self.out_dtype).bytes  # TMA stores whole ones, so a kernel must fill them
        dims = _HALF_DIMS if self.cluster > 1 else [n for n in HEAD_DIMS if n % vector == 0]
        head_dim, head_dim_v = (
            next(n for n in dims if n * self.cluster >= x) for x in (self.head_dim, self.head_dim_v)
        )
        return head_dim, head_dim_v

    @property
    def widest(self) -> int:
        return max(self.compiled_dims)

    @property
    def is_fp8(self) -> bool:
        return T.dtype(self.dtype).bits == 8

    @property
    def is_lean(self) -> bool:
        """Whether the softmax leaves registers over, for the queries or for a third consumer."""
        score_mods, mask_mods, _, dropout = self.functions
        return self.cluster == 1 and not mask_mods and not dropout and set(score_mods) <= {Softcap}

    @property
    def token_bytes(self) -> int:
        """Of one key and its value."""
        return int((self.head_dim + self.head_dim_v) * T.dtype(self.kv_dtype).bytes)

    def m_blocks(self, block_m: int) -> int:
        """For one head."""
        return count_blocks(self.q_is_packed, self.batch, self.max_seqlen_q, block_m)


def choose_schedule(shape: Shape, sms: int, is_persistent: bool) -> Schedule:
    """Only a persistent grid can leave multiprocessors free."""
    # Alone, a head's queries come faster by TMA, unless they are so few that combining their splits takes longer.
    has_few_queries = shape.q_length <= (WARPGROUP_M if shape.group > 1 else _FEW_QUERIES)
    if shape.functions.dropout or shape.is_listed:
        return "tiles"
    if shape.batch_invariant or shape.kv_dtype != shape.dtype:
        return "batch"
    if has_few_queries and not is_persistent and _fits_decode(shape, sms):
        return "decode"
    is_serving = shape.loader != "tma" or (shape.q_is_packed and shape.k_is_cache)
    return "batch" if has_few_queries or is_serving else "tiles"


def _fits_decode(shape: Shape, sms: int) -> bool:
    """It starts sooner, but many uneven sequences are worth the time that it takes to cut them into equal shares."""
    is_plain = not shape.is_fp8 and shape.cluster == 1 and shape.loader != "elements"
    is_small = shape.batch * shape.kv_heads <= sms // 2 if shape.q_is_packed else shape.batch <= _GRID_EXTENT
    return is_plain and is_small and shape.likely_max_seqlen_q * shape.group <= WARPGROUP_M


def _config(shape: Shape, consumers: int, block_n: int, tables: Tables) -> Config:
    loader, page_rows = _loader(shape, block_n)
    return Config(
        dtype=shape.dtype,
        kv_dtype=shape.kv_dtype,
        out_dtype=shape.out_dtype,
        head_dim=shape.compiled_dims[0],
        head_dim_v=shape.compiled_dims[1],
        consumers=consumers,
        block_n=block_n,
        cluster=shape.cluster,
        out_stages=2 if shape.cluster > 1 else 0,  # they also carry the exchange of scores
        loader=loader,
        page_rows=page_rows,
        tables=tables,
        descale=shape.descale,
        functions=shape.functions,
    )


def _loader(shape: Shape, block_n: int) -> tuple[Loader, int]:
    """Pages come by TMA if boxes of some height tile both them and a block of keys."""
    if shape.loader != "tma_pages":
        return shape.loader, 0
    rows = next((rows for rows in (block_n, 64, 32, 16) if shape.page_size % rows == block_n % rows == 0), 0)
    return "tma_pages" if rows else "cp_async", rows


def decode_block_n(shape: Shape) -> int:
    """An H200 reads best with 64 KiB in flight."""
    return 128 if shape.widest <= 64 else 64 if shape.widest <= 128 else 32


def decode_config(shape: Shape, shares_sms: bool) -> Config:
    """Where two blocks share a multiprocessor, each should have less in flight."""
    block_n, kv_stages = (128, 1) if shares_sms and decode_block_n(shape) == 64 else (decode_block_n(shape), 2)
    config = _config(shape, 1, block_n, "all" if shape.tables == "all" else "k_lengths")
    return replace(config, kv_stages=kv_stages, pack_gqa=True, decodes=True)


def batch_config(shape: Shape) -> Config:
    """Of all this a row's bits depend on `block_n` alone, which with `batch_invariant` follows from the head."""
    is_widened = shape.kv_dtype != shape.dtype
    block_n, kv_stages = _most_keys(shape, is_tight=True), 2
    if is_widened:  # each tile stands twice in shared memory
        block_n = 32 if shape.widest > (128 if shape.cluster == 1 else 192) else 64
    is_gathered = _loader(shape, block_n)[0] in ("cp_async", "elements")
    is_cramped = shape.cluster > 1 and (is_widened or is_gathered)
    consumers = 1 if is_cramped or shape.likely_max_seqlen_q * shape.group <= WARPGROUP_M else 2
    if consumers == 2 and shape.cluster == 1 and not (is_widened or shape.batch_invariant):
        is_plain = not (is_gathered or shape.functions.score_mods or shape.functions.mask_mods)
        if is_plain and shape.widest <= (128 if shape.is_fp8 else 64):  # exponentials take as long as the GEMMs
            consumers, block_n = 3, 96
        elif is_gathered and not shape.is_fp8 and 64 < shape.widest <= 128:  # a third stage hides the gather
            block_n, kv_stages = 96, 3
    q_in_regs = consumers == 2 and shape.widest <= 128 and shape.is_lean
    config = _config(shape, consumers, block_n, "all")
    config = replace(config, kv_stages=kv_stages, pack_gqa=True, q_in_regs=q_in_regs)
    return _completed(config, shape)


def tiles_config(shape: Shape, sms: int) -> Config:
    """Each choice was timed against its neighbours on an H100."""
    tables: Tables = "none" if shape.tables == "none" else "all"
    block_n = _most_keys(shape, is_tight=tables == "all" or shape.out_dtype == shape.dtype)
    if not shape.is_fp8 and shape.cluster == 1 and tables == "none" and shape.k_length <= FEW_KEYS:  # less padding
        block_n = min({block_n, min(block_n, 80), 64}, key=lambda n: cdiv(shape.k_length, n) * (n + 12))
    if shape.has_block_mask and block_n < 128:  # a tile that straddles its blocks would look each score up
        block_n = 64
    # Exponentials take as long as small heads' GEMMs, so a third consumer keeps the tensor cores busy.
    fits_three = (
        shape.is_lean
        and not shape.has_block_mask
        and shape.widest <= (80 if block_n <= 80 else 128 if shape.is_fp8 else 64)
    )
    consumers = _consumers(shape, 3 if fits_three else 2, sms // shape.cluster)
    if consumers == 3 and shape.widest > 64:
        block_n = min(block_n, 96)
    q_in_regs = shape.is_lean and shape.widest <= (40 if consumers == 3 else 128)
    config = replace(_config(shape, consumers, block_n, tables), q_in_regs=q_in_regs)
    return _completed(config, shape)


def _most_keys(shape: Shape, is_tight: bool) -> int:
    """As many as the registers hold."""
    if shape.cluster > 1:
        return 64
    if shape.widest <= (128 if set(shape.functions.score_mods) <= {Softcap} else 96):
        return 128
    return 96 if shape.widest <= 192 or (shape.is_fp8 and not is_tight) else 64


def _consumers(shape: Shape, most: int, workers: int) -> int:
    """More consumers work faster, but their taller tiles may be half empty or leave multiprocessors idle."""

    def time(consumers: int) -> float:
        block_m = WARPGROUP_M * consumers
        spare = shape.batch / 2 if shape.q_is_packed else 0  # on average half of these are empty
        waves = (shape.m_blocks(block_m) - spare) * shape.heads / max(workers, 1)
        longest = shape.seen_keys + _TILE_KEYS
        if shape.mean_seen_keys < shape.seen_keys:  # the short tiles fill the gaps, but the longest may outlast all
            keys = max(waves * (shape.mean_seen_keys + block_m / 2 + _TILE_KEYS), longest)
        else:
            keys = min(math.ceil(waves) * longest, waves * longest + _SHARING_KEYS)
        is_early = consumers == 2 and shape.k_length > FEW_KEYS and _takes_early_columns(shape)
        return keys * _STEP_TIMES[consumers] * (_EARLY_GAIN if is_early else 1)

    return min(range(2 if shape.k_length > FEW_KEYS else 1, most + 1), key=time)


def _completed(config: Config, shape: Shape) -> Config:
    """What both persistent schedules derive from their tiles. Stages come last, since they take what memory is left."""
    return _with_stages(_with_promotion(_with_early_columns(config, shape), shape))


def _takes_early_columns(shape: Shape) -> bool:
    """They pay where two consumers would else leave the tensor cores idle, and most blocks' scores stay as they are."""
    is_16_bit = T.dtype(shape.kv_dtype).bits == 16
    return (
        is_16_bit
        and 32 <= shape.compiled_dims[1] <= shape.widest <= 128
        and shape.is_lean
        and not shape.functions.score_mods
    )


def _with_early_columns(config: Config, shape: Shape) -> Config:
    """As many as take the time of P V."""
    if config.consumers != 2 or not _takes_early_columns(shape):
        return config
    return replace(config, early_columns=min(config.head_dim_v, config.block_n) // 32 * 16)


def _with_promotion(config: Config, shape: Shape) -> Config:
    """It costs about 5% in shared memory, which only heads up to 128 leave free."""
    is_wanted = shape.precise_sums or shape.batch_invariant or shape.max_seqlen_k > LONGEST_SUM
    if not shape.is_fp8 or not is_wanted or (config.tables == "none" and shape.max_seqlen_k <= INTERVAL):
        return config
    return replace(config, promotion="shared" if shape.widest <= 128 and shape.cluster == 1 else "global")


def _with_stages(config: Config) -> Config:
    """Spends the shared memory that is left, on what helps most first."""
    for field, count in ("out_stages", 1), ("q_stages", 2), ("out_stages", 2), ("kv_stages", 3), ("kv_stages", 4):
        richer = replace(config, **{field: max(count, getattr(config, field))})
        if shared_bytes(richer) <= HOPPER.shared_bytes:
            config = richer
    return config
