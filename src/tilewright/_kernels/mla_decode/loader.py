"""Fills one half of each stage, a whole pipeline ahead of PV: a work's q, then its steps, then the next work's q."""

from collections.abc import Callable, Iterator

import tilewright.language as T
from tilewright._kernels.common.parameters import is_given
from tilewright._kernels.common.pipeline import Slot
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V
from tilewright._kernels.mla.halves import HALF, stage_of
from tilewright._kernels.mla_decode.arguments import Cache
from tilewright._kernels.mla_decode.config import PANEL, Format
from tilewright._kernels.mla_decode.dequantize import dequantize
from tilewright._kernels.mla_decode.lanes import listed, own_block, own_row, row_bits
from tilewright._kernels.mla_decode.scheduler import Scheduler
from tilewright._kernels.mla_decode.stages import Stages

_Q, _NONE = -1, -1  # the step that stands for q, and the half that stands for none
_INDICES_AHEAD = 2 * BLOCK_N  # how early sparse indices are called into L2


class Loader:
    """Each thread looks up one row of a step, one step before it is loaded."""

    @T.macro
    def __init__(self, scheduler: Scheduler, stages: Stages, side: T.Int, evict_first: T.Bool) -> None:
        self.config, self.scheduler, self.stages, self.side = scheduler.config, scheduler, stages, side
        self.evict_first = evict_first
        self.work, self.step, self.entry = T.alloc_var(T.int32), T.alloc_var(T.int32, _Q), T.alloc_var(T.int32)
        self.coded = T.alloc_var(T.int32, _NONE)  # the half whose codes are on their way
        self.scales = T.alloc_var(T.uint32)

    @T.macro
    def refill(self, half: Slot) -> None:
        """`convert` must come between two of these."""
        scheduler = self.scheduler
        T.sync_threads()
        T.anew()
        if self.work >= scheduler.count():
            T.mbarrier_arrive(half.full)  # the last output still needs its turnover
        else:
            if self.step == _Q:
                self._load_q(half)
                self.step = T.uniform(scheduler.span(self.work).first_step)
            else:
                for cache, first_key, length in self._part():
                    self._load_keys(half, cache, first_key, length)
                self.step += 1
            self.entry = 0  # so that the loads above need not keep it
            if self.step < T.uniform(scheduler.span(self.work).end_step):
                for cache, first_key, _ in self._part():
                    self._look_up(cache, first_key)
            else:
                self.work, self.step = self.work + 1, _Q
        if T.elect():  # releases this warpgroup's loads and stores, which an arrival after copies does not
            T.mbarrier_arrive(half.full)

    @T.macro
    def convert(self) -> None:
        """Ends a refill that brought codes. Only one is ever in flight, so the next rows are called into L2 now."""
        if not self.config.kv.codes:
            return
        T.anew()
        if self.step != _Q:
            for cache, first_key, length in self._part():
                self._prefetch(cache, *self._locate(cache, first_key, length))
        if self.coded != _NONE:
            T.ptx_wait_group(0)
            T.sync_warp()
            dequantize(self.stages.tiles, stage_of(self.coded), self.side, self.config.kv, self.scales)
            T.fence_proxy_async()
            T.mbarrier_arrive(self.stages.halves.full[self.coded])
        self.coded, self.scales = _NONE, 0  # which frees their registers until the refill

    @T.macro
    def _part(self) -> Iterator[tuple[Cache, T.Expr, T.Int]]:
        """The cache that the step reads, its first key there, and the length there."""
        span, caches = self.scheduler.span(self.work), self.scheduler.caches
        first_key = T.assume_within(self.step, 0) * BLOCK_N
        if len(caches) == 1 or first_key < T.uniform(span.length):
            yield caches[0], first_key, span.length
        else:
            yield caches[1], first_key - T.ceildiv(T.assume_within(span.length, 0), BLOCK_N) * BLOCK_N, span.limit

    @T.macro
    def _look_up(self, cache: Cache, first_key: T.Expr) -> None:
        key = T.assume_within(first_key + own_row(), 0)
        if self.config.is_sparse:
            tile = self.scheduler.tile(self.work)
            self.entry = cache.entries[tile.batch, tile.first_token, key]
            T.prefetch(cache.entries[tile.batch, tile.first_token, key + _INDICES_AHEAD])
        else:
            span = self.scheduler.span(self.work)
            self.entry = span.cache_row
            if is_given(cache.entries):
                self.entry = cache.entries[self.entry, 0, cache.by_page.quotient(span.start + key)]

    @T.macro
    def _locate(self, cache: Cache, first_key: T.Expr, length: T.Int) -> tuple[T.Int, T.Expr]:
        """The page and the token of this thread's key. One that does not count has the page -1."""
        key = T.assume_within(first_key + own_row(), 0)
        if not self.config.is_sparse:
            span = self.scheduler.span(self.work)
            is_live = (span.first_seen <= key) & (key < length)
            return self.entry if is_live else -1, cache.by_page.remainder(span.start + key)
        row = T.max(self.entry, 0)
        page = cache.by_page.quotient(row)
        is_live = (key < length) & (self.entry >= 0) & (page < cache.latent.shape[0])
        return page if is_live else -1, cache.by_page.remainder(row)

    @T.macro
    def _prefetch(self, cache: Cache, page: T.Int, token: T.Expr) -> None:
        """A line for each thread. Rows straddle lines, so what follows the codes and the row's end cover the rest."""
        head, block = self._kv_head(), own_block(self.side)
        T.prefetch(cache.latent[page, token, head, block * PANEL])
        if block == 0:
            if cache.scales is not None:
                T.prefetch(cache.scales[page, token, 0])
            elif cache.rotary is not None:
                T.prefetch(cache.rotary[page, token, head, 0])
        if cache.rotary is not None and block == 2:
            T.prefetch(cache.rotary[page, token, head, cache.rotary.shape[3] - 1])

    def _kv_head(self) -> T.Int:
        return 0 if self.config.is_sparse else self.scheduler.tile(self.work).kv_head

    @T.macro
    def _load_q(self, half: Slot) -> None:
        queries, tile, row = self.scheduler.queries, self.scheduler.tile(self.work), own_row()
        token, head = tile.query(row, self.scheduler.grid.by_group)
        parts = queries.q_latent, queries.q_rotary
        self._gather(half, self.config.q, *parts, token if row < tile.rows else -1, head, tile.batch)

    @T.macro
    def _load_keys(self, half: Slot, cache: Cache, first_key: T.Expr, length: T.Int) -> None:
        head = self._kv_head()
        if self.config.tma and first_key + BLOCK_N <= T.uniform(length):  # what lies behind the end may be NaN
            place = T.clamp(self.entry, -1, cache.latent.shape[0]), cache.by_page.remainder(first_key), head
            self._load_page(half, cache, *map(T.uniform, place))
        else:
            page, token = self._locate(cache, first_key, length)
            if cache.scales is not None:
                scales = cache.scales[page, token, own_block(self.side)]
                self.scales = T.reinterpret(scales, T.uint32) if cache.scales.dtype.bits == 32 else scales
                dead = row_bits(page < 0)
                if self.side == 0 and T.shuffle_elect(32):
                    self.stages.dead[stage_of(half.stage), T.thread_in_role() // 32] = dead
            self._gather(half, self.config.kv, cache.latent, cache.rotary, page, token, head)

    @T.macro
    def _load_page(self, half: Slot, cache: Cache, page: T.Expr, token: T.Expr, head: T.Expr) -> None:
        @T.macro
        def load(source: T.GlobalTensor, first: T.Int, target: T.Tile) -> None:
            if T.thread_in_role() < 32 and T.elect_lane():
                T.mbarrier_expect_tx(half.full, T.size_in_bytes(target))
                box = source[page, token : token + BLOCK_N, head, first : first + target.shape[1]]
                T.tma_load(box, target, half.full, evict_first=self.evict_first)

        self._fill(half, self.config.kv, cache.latent, cache.rotary, load)
        T.mbarrier_arrive(half.full)

    @T.macro
    def _gather(
        self,
        half: Slot,
        form: Format,
        latent: T.GlobalTensor,
        rotary: T.GlobalTensor | None,
        major: T.Int,
        minor: T.Expr,
        fixed: T.Int,
    ) -> None:
        """Each thread names its own row by the tensors' first three axes. Rows that do not exist arrive as zeros."""
        lists = listed(major), listed(minor)

        def load(source: T.GlobalTensor, first: T.Int, target: T.Tile) -> None:
            rows = T.gather(source[:, :, fixed, first : first + target.shape[1]], *lists)
            T.async_copy(rows, target, commit=form.codes > 0)

        self._fill(half, form, latent, rotary, load)
        if form.codes:
            self.coded = half.stage
        else:
            T.mbarrier_arrive_after_copies(half.full)

    @T.macro
    def _fill(
        self,
        half: Slot,
        form: Format,
        latent: T.GlobalTensor,
        rotary: T.GlobalTensor | None,
        load: Callable[[T.GlobalTensor, T.Int, T.Tile], None],
    ) -> None:
        """`load` takes a source, its first column, and the target.

        The second side also loads the rotary columns, once the first has read the P that may lie there.
        """
        stage, column = stage_of(half.stage), form.head_dim - PANEL
        width = HALF // 2 if form.codes else HALF
        own = self.side * HALF + (HALF - width) // 2
        if column == HEAD_DIM_V and self.side == 0:
            T.named_barrier_arrive(self.stages.p_read[stage])
        load(latent, self.side * width, self.stages.tiles[stage, :, own : own + width])
        if rotary is not None and self.side == 1:
            if column == HEAD_DIM_V:
                T.sync_threads(self.stages.p_read[stage])
            load(rotary, 0, self.stages.tiles[stage, :, column : column + PANEL])
