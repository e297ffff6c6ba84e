"""Divides a batch among the blocks by its real lengths, as stream-K does. Every block works out its own part.

A team takes a sequence's tiles in *passes*, one tile to a block. The steps of all passes are laid end to end on a
*line*, each pass behind a gap for what it costs to begin, and the line is cut into equal shares. A block lists its
works in shared memory, a few at a time, so that its loops keep next to nothing of them in registers.
"""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import is_given
from tilewright._kernels.common.scan import warp_reduce, warp_scan, warpgroup_scan
from tilewright._kernels.common.tables import at_most, cut
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V
from tilewright._kernels.mla_decode.arguments import Cache, Grid, Options, Queries
from tilewright._kernels.mla_decode.config import BLOCK_M, PANEL, Config
from tilewright._kernels.mla_decode.work import Partials, Span, Tile, partial_of

GAP = 2  # steps
_SHORTEST_SHARE = 2
_LIST_WORDS = {HEAD_DIM_V: 352, HEAD_DIM_V + PANEL: 64}  # what shared memory has left, by the size of a row
_SEQUENCE, _BASE, _POSITION, _END, _SHARE, _LISTED = range(6)  # the cursor; its sequence starts at `_BASE` on the line


class Keys(NamedTuple):
    """As in a `Span`."""

    cache_row: T.Int
    length: T.Int
    limit: T.Int
    start: T.Int = 0


class Measure(NamedTuple):
    batch: T.Int
    first_token: T.Int
    rows: T.Int  # for each head of the cache
    keys: Keys
    steps: T.Int
    tiles: T.Int
    extent: T.Expr  # on the line


def _quotient(a: T.Int, b: T.Int) -> T.Expr:
    return T.assume_within(a, 0) // T.assume_within(b, 1)


def _ceiling(a: T.Int, b: T.Int) -> T.Expr:
    return T.ceildiv(T.assume_within(a, 0), T.assume_within(b, 1))


class Scheduler:
    def __init__(
        self,
        config: Config,
        queries: Queries,
        caches: list[Cache],
        options: Options | None,
        grid: Grid,
        partials: Partials,
    ) -> None:
        self.config, self.queries, self.caches, self.options, self.grid = config, queries, caches, options, grid
        self.records = partials.records
        self.words = len(Tile._fields) + len(Span._fields) - (0 if config.general else len(Span._field_defaults))
        self.room = _LIST_WORDS[config.q.head_dim] // self.words
        self.works = T.named(T.alloc_shared((self.room, self.words), T.int32, swizzle=0), "works")
        self.cursor = T.alloc_shared(_LISTED + 1, T.int64)

    def _fields(self, work: T.Int, first: int, end: int) -> list[T.Expr]:
        return [self.works[T.assume_within(work, 0, self.room - 1), n] for n in range(first, end)]

    def tile(self, work: T.Int) -> Tile:
        return Tile(*self._fields(work, 0, len(Tile._fields)))

    def span(self, work: T.Int) -> Span:
        return Span(*self._fields(work, len(Tile._fields), self.words))

    def steps(self, work: T.Int) -> T.Expr:
        span = self.span(work)
        return T.uniform(span.end_step - span.first_step)

    def count(self) -> T.Expr:
        return T.uniform(self.cursor[_LISTED])

    def is_done(self) -> T.Expr:
        """Whether this list is the last."""
        return T.uniform(self.cursor[_POSITION] >= self.cursor[_END]) != 0

    @T.macro
    def measure(self, sequence: T.Expr) -> Measure:
        queries, room = self.queries, self.queries.q_latent.shape[0]
        batch: T.Int
        first_token: T.Int
        tokens: T.Int
        if self.config.is_sparse:
            batch = _quotient(sequence, room)
            first_token, tokens = sequence - batch * room, 1
            keys = Keys(0, self.caches[0].length(batch), self.caches[1].length(batch) if self.config.extra_cache else 0)
            steps = _ceiling(keys.length, BLOCK_N) + _ceiling(keys.limit, BLOCK_N)
        else:
            batch = 0 if is_given(queries.q_starts) else sequence
            first_token, tokens = cut(queries.q_starts, sequence, room)
            keys = self._dense_keys(sequence, tokens)
            steps = _ceiling(keys.length, BLOCK_N)
        rows = tokens * self.grid.group if sequence < queries.sequences else 0
        tiles, padded_steps = _ceiling(rows, BLOCK_M) * queries.kv_heads, T.max(steps, 1)
        extent = T.int64(_ceiling(tiles, self.grid.team)) * (GAP + padded_steps)
        return Measure(batch, first_token, rows, keys, padded_steps, tiles, extent)

    @T.macro
    def _dense_keys(self, sequence: T.Expr, tokens: T.Int) -> Keys:
        options, cache = self.options, self.caches[0]
        if options is None:
            length = cache.length(sequence)
            return Keys(sequence, length, length - tokens + 1 if self.queries.causal else length)
        start, room = cut(options.k_starts, sequence, cache.capacity)
        row = options.cache_rows[sequence] if is_given(options.cache_rows) else sequence
        end = at_most(cache.lengths, sequence, room) if row >= 0 else 0
        padding = T.clamp(options.k_padding[sequence], 0, end)
        position = end - padding - at_most(options.q_lengths, sequence, tokens)
        return Keys(0 if is_given(options.k_starts) else row, end - padding, position, start + padding)

    @T.macro
    def find_share(self) -> None:
        """Run by a warpgroup, in which each thread measures a run of sequences."""
        cursor, thread, run = self.cursor, T.thread_in_role(), _ceiling(self.queries.sequences, 128)
        extent = T.alloc_var(T.int64)
        for sequence in T.serial(thread * run, thread * run + run, unroll=False):
            extent += self.measure(sequence).extent
        for own, field in T.Parallel(2, self.records.shape[1]):
            self.records[2 * T.get_block_binding() + own, field] = 0
        run_end, total = warpgroup_scan(extent)
        share = T.max(_ceiling(total, T.int64(self.grid.shares)), _SHORTEST_SHARE)
        start = share * _quotient(T.get_block_binding(), self.grid.team)
        if run_end - extent <= start < run_end or (thread == 0 and start >= total):
            cursor[_SEQUENCE], cursor[_BASE], cursor[_POSITION] = thread * run, run_end - extent, start
            cursor[_END], cursor[_SHARE] = T.min(start + share, total), share
        T.sync_threads()

    @T.macro
    def list_works(self) -> None:
        """Run by a warp, in which each lane lists the passes of one sequence. The list may come out empty."""
        cursor, team, lane = self.cursor, self.grid.team, T.thread_in_role() % 32
        sequence, member = T.int32(cursor[_SEQUENCE]) + lane, T.get_block_binding() % T.assume_within(team, 1)
        measure, position, end = self.measure(sequence), cursor[_POSITION], cursor[_END]
        own_end = cursor[_BASE] + warp_scan(measure.extent)
        base, pitch = own_end - measure.extent, T.int64(GAP + measure.steps)
        # A tile that may not be split belongs to the share of its first step.
        slack = 0 if is_given(self.records) else measure.steps - 1
        first_pass = _quotient(T.max(position - base, 0) + slack, pitch)
        own_passes = _ceiling(T.max(measure.tiles - member, 0), team)
        end_pass = T.min(_ceiling(T.max(end - base - GAP, 0), pitch), own_passes)
        wanted = T.int32(T.clamp(end_pass - first_pass, 0, self.room + 1))
        first_work = warp_scan(wanted) - wanted
        taken = T.clamp(self.room - first_work, 0, wanted)
        for n in T.serial(taken, unroll=False):
            index, first_key = T.int32(first_pass + n) * team + member, base + (first_pass + n) * pitch + GAP
            self._describe(first_work + n, measure, index, first_key)

        last_end = T.shfl_sync(own_end, 31)
        resume = warp_reduce(base + (first_pass + taken) * pitch if taken < wanted else last_end, T.min)
        T.sync_warp()
        if lane == 31:
            cursor[_LISTED], cursor[_POSITION] = T.min(first_work + wanted, self.room), T.max(resume, position)
            if resume == last_end:
                cursor[_SEQUENCE], cursor[_BASE] = sequence + 1, last_end
                if sequence + 1 >= self.queries.sequences:  # even if a table has changed since it was measured
                    cursor[_POSITION] = end

    @T.macro
    def _describe(self, work: T.Expr, measure: Measure, index: T.Expr, start: T.Expr) -> None:
        """The sequence's tile `index`, whose steps lie on the line from `start`."""
        m_blocks, share, block = _ceiling(measure.rows, BLOCK_M), self.cursor[_SHARE], T.get_block_binding()
        kv_head = _quotient(index, m_blocks)
        first_row = (index - kv_head * m_blocks) * BLOCK_M
        tile = Tile(measure.batch, measure.first_token, kv_head, first_row, T.min(measure.rows - first_row, BLOCK_M))
        first_step, end_step = T.alloc_var(T.int32), T.alloc_var(T.int32, measure.steps)
        partial, own_share = T.alloc_var(T.int32, -1), _quotient(block, self.grid.team)
        offset = own_share * share - start
        if is_given(self.records) and (offset > 0 or offset + share < measure.steps):
            first_step, end_step = T.max(offset, 0), T.min(offset + share, measure.steps)
            first_share, last_share = (T.int32(_quotient(at, share)) for at in (start, start + measure.steps - 1))
            partial = partial_of(block, own_share - first_share)
            for field, value in enumerate((last_share - first_share + 1, own_share - first_share, *tile)):
                self.records[partial, field] = value
        keys, first_seen = measure.keys, T.alloc_var(T.int32)
        if not self.config.is_sparse:  # under a mask, the tiles of a long chunk see only some of the steps
            first, last = (keys.limit + self.grid.by_group.quotient(first_row + row) for row in (0, tile.rows - 1))
            end_seen = last
            if self.options is not None:
                first_seen = self.options.first_key(first)
                end_seen = self.options.end_key(T.min(last, keys.length - 1), keys.length)
                first_step = T.clamp(_quotient(first_seen, BLOCK_N), first_step, end_step - 1)
            end_step = T.clamp(_ceiling(T.max(end_seen, 0), BLOCK_N), first_step + 1, end_step)
        span = Span(keys.cache_row, first_step, end_step, keys.length, keys.limit, partial, keys.start, first_seen)
        for field, value in enumerate((*tile, *span)[: self.words]):
            self.works[work, field] = value
