"""The parameters of the decoding kernels. Codes are passed in pairs, as elements of the 16-bit type."""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.window import OPEN
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.common.parameters import BOOL, FLOAT, INT, UINT, Parameter, table
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_decode.config import PANEL, Config, Format


def _sizes(name: str) -> tuple[T.Int, ...]:
    return tuple(T.dynamic(f"{name}_size{axis}") for axis in range(3))


def _strides(name: str, dtype: T.DType = T.int64) -> tuple[T.Int, ...]:
    """Of rows on 16-byte boundaries, which three axes number."""
    return *(T.dynamic(f"{name}_stride{axis}", dtype, multiple=8) for axis in range(3)), 1


def _parts(
    name: str, form: Format, config: Config, sizes: tuple[T.Int, ...], stride_dtype: T.DType
) -> tuple[Parameter, Parameter]:
    def part(kind: str, words: int) -> Parameter:
        columns = T.dynamic(f"{name}_{kind}_columns", multiple=8) if config.general else words
        strides = _strides(name if config.is_sparse else f"{name}_{kind}", stride_dtype)  # only dense parts lie apart
        return T.StridedTensor((*sizes, columns), strides, config.dtype)

    rotary = part("rotary", PANEL // 2 if form.is_e4m3 else PANEL) if form.has_rotary else None
    return part("latent", HEAD_DIM_V // 2 if form.codes else HEAD_DIM_V), rotary


class Queries(NamedTuple):
    q_latent: T.GlobalTensor  # [tokens, heads, batch, columns]
    q_rotary: T.GlobalTensor | None
    q_starts: T.GlobalTensor  # empty, unless the sequences are packed in a batch of one
    sequences: T.Expr  # in sparse attention each query is one
    kv_heads: T.Expr
    causal: T.Expr

    @staticmethod
    def parameters(config: Config) -> "Queries":
        parts = _parts("q", config.q, config, _sizes("q"), T.int64)
        return Queries(*parts, table("q_starts", 1, T.int32), INT, INT, BOOL)


class Cache(NamedTuple):
    latent: T.GlobalTensor  # [pages, tokens, heads, columns]
    rotary: T.GlobalTensor | None
    scales: T.GlobalTensor | None  # [pages, tokens, 4]: a float32 or two exponent bytes for each 128 columns
    entries: T.GlobalTensor  # [batch, queries, slots] of rows; [batch, 1, pages] of pages; or empty, for a page each
    lengths: T.GlobalTensor  # [batch], or empty
    capacity: T.Expr  # the longest length
    page_size: T.Expr
    page_multiplier: T.Expr
    page_shift: T.Expr

    @staticmethod
    def parameters(config: Config, name: str = "kv") -> "Cache":
        """The strides have 32 bits, which makes a row's address two instructions."""
        pages, tokens, heads = _sizes(name)
        parts = _parts(name, config.kv, config, (pages, tokens, 1 if config.is_sparse else heads), T.int32)
        scales = None
        if config.is_sparse:
            strides = *T.dynamic(f"{name}_scales_page, {name}_scales_token"), 1
            dtype = T.float32 if config.kv.scale_block == 128 else T.uint16
            scales = T.StridedTensor((pages, tokens, 4), strides, dtype, aligned=False)
        tables = table(f"{name}_entries", 3, T.int32), table(f"{name}_lengths", 1, T.int32)
        return Cache._make((*parts, scales, *tables, INT, INT, UINT, INT))

    @property
    def by_page(self) -> Divisor:
        return Divisor(self.page_size, self.page_multiplier, self.page_shift)

    @T.macro
    def length(self, batch: T.Int) -> T.Expr:
        return T.clamp(self.lengths[batch] if self.lengths.shape[0] > 0 else self.capacity, 0, self.capacity)


class ExtraCache(NamedTuple):
    """A second `Cache`. Parameters bear the names of their fields, so these must differ."""

    extra_latent: T.GlobalTensor
    extra_rotary: T.GlobalTensor | None
    extra_scales: T.GlobalTensor | None
    extra_entries: T.GlobalTensor
    extra_lengths: T.GlobalTensor
    extra_capacity: T.Expr
    extra_page_size: T.Expr
    extra_page_multiplier: T.Expr
    extra_page_shift: T.Expr

    @staticmethod
    def parameters(config: Config) -> Parameter:
        return ExtraCache(*Cache.parameters(config, "extra")) if config.extra_cache else None


class Options(NamedTuple):
    """What general attention has and serving does without. The tables are int32 vectors, or empty."""

    k_starts: T.GlobalTensor
    q_lengths: T.GlobalTensor
    k_padding: T.GlobalTensor
    cache_rows: T.GlobalTensor
    left: T.Expr  # with the next two, in place of `causal`. Each is `OPEN` where it hides nothing.
    right: T.Expr
    chunk: T.Expr
    chunk_multiplier: T.Expr  # a true division would take more registers than the mask has
    chunk_shift: T.Expr
    softcap: T.Expr  # in units of the unscaled scores; 0 for none

    @staticmethod
    def parameters(config: Config) -> Parameter:
        tables = [table(name, 1, T.int32) for name in Options._fields[:4]]
        return Options._make((*tables, INT, INT, INT, UINT, INT, FLOAT)) if config.general else None

    def _chunk_start(self, position: T.Expr) -> T.Expr:
        return Divisor(self.chunk, self.chunk_multiplier, self.chunk_shift).quotient(T.max(position, 0)) * self.chunk

    def first_key(self, position: T.Expr) -> T.Expr:
        """That a query at this position among the keys sees."""
        return T.max(position - self.left, self._chunk_start(position))

    def end_key(self, position: T.Expr, length: T.Int) -> T.Expr:
        chunk_end = T.if_then_else((position < 0) & (self.chunk < OPEN), 0, self._chunk_start(position) + self.chunk)
        return T.min(T.min(position + self.right + 1, length), chunk_end)


class Grid(NamedTuple):
    """Each share of the work goes to a team of neighbouring blocks, which take other rows and read the same keys."""

    shares: T.Expr
    team: T.Expr
    group: T.Expr  # query heads to a head of the cache
    group_multiplier: T.Expr
    group_shift: T.Expr

    @staticmethod
    def parameters() -> "Grid":
        return Grid(INT, INT, INT, UINT, INT)

    @property
    def by_group(self) -> Divisor:
        return Divisor(self.group, self.group_multiplier, self.group_shift)


class Results(NamedTuple):
    out: T.GlobalTensor  # [batch, tokens, heads, 512]
    lse: T.GlobalTensor  # [batch, tokens, heads], or empty
    max_logits: T.GlobalTensor
    sink: T.GlobalTensor
    q_scale: T.GlobalTensor | None  # one element, or none
    kv_scale: T.GlobalTensor | None
    scale_log2: T.Expr
    empty_lse: T.Expr  # of a query without keys

    @staticmethod
    def parameters(dtype: str, descales: bool) -> "Results":
        statistics = (table(name, 3, T.float32) for name in ("lse", "max_logits"))
        scales = (table(name, 1, T.float32, descales) for name in ("q_scale", "kv_scale"))
        out = T.StridedTensor((*_sizes("out"), T.dynamic("out_columns", multiple=8)), _strides("out"), dtype)
        return Results._make((out, *statistics, table("sink", 1, T.float32), *scales, FLOAT, FLOAT))
