"""The producer warpgroup of the persistent schedules, whose warps choose, load and convert tiles."""

from itertools import pairwise

import tilewright.language as T
from tilewright._kernels.attention.arguments import Arguments
from tilewright._kernels.attention.batch_plan import BatchPlan, Budget
from tilewright._kernels.attention.batch_scheduler import BatchScheduler
from tilewright._kernels.attention.block_lists import KeyWalk
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.kv_tiles import KVTiles
from tilewright._kernels.attention.load_q import GatheredQueries, TmaQueries
from tilewright._kernels.attention.paged_kv import Loader, RowLoader, Source, TmaLoader, TmaPageLoader
from tilewright._kernels.attention.tile_scheduler import Division, TileScheduler
from tilewright._kernels.attention.work import WorkQueue
from tilewright._kernels.common.tables import prefetch_table
from tilewright._kernels.common.tma import CONVERTER_WARPS

_LEAD_STEPS = 3  # so many blocks of keys before a tile's last is loaded, the scheduler draws the next tile
_GATHER_WARPS = 3


def schedule_parameters(config: Config) -> Budget | Division:
    return Budget.parameters() if config.pack_gqa else Division.parameters()


class Producer:
    """Warp 0 loads, and warp 1 schedules. Warps 2 and 3 convert 8-bit tiles, or else take a share of the loading.

    A tile's blocks are loaded from its last keys down.
    """

    @T.macro
    def __init__(self, config: Config, arguments: Arguments, schedule: Budget | Division) -> None:
        self.config, self.arguments, self.schedule, operands = config, arguments, schedule, arguments.operands
        followers = 1 + CONVERTER_WARPS if config.converts_kv else _GATHER_WARPS if config.gathers_kv else 2
        self.queue = WorkQueue(4 * config.consumers + followers)
        gatherers = 32 * (1 if config.converts_kv else _GATHER_WARPS)
        self.kv = KVTiles(config, operands.k, operands.v, gatherers if config.gathers_kv else 1)
        self.queries: GatheredQueries | TmaQueries
        if config.pack_gqa:
            self.queries = GatheredQueries(config, operands.q, arguments.sequences.by_group)
        else:
            self.queries = TmaQueries(config, operands.q)
        self.nearly_loaded = T.alloc_barrier([1] * WorkQueue.STAGES)

    @T.macro
    def run(self) -> None:
        config, thread, shares = self.config, T.thread_in_role(), self._shares()
        if isinstance(self.schedule, Budget):
            if (pages := self.arguments.operands.pages) is not None and thread >= 96:
                prefetch_table(pages.page_table, T.get_block_binding())
            self.plan = BatchPlan(config.tile, self.arguments.sequences, self.schedule)
            self.plan.make()
        if config.consumers > 1:
            T.dec_max_nreg(config.registers.producer)
        if config.pack_gqa:
            T.anew()
        if thread < 32:
            self._load(*shares[0], leads=True)
        elif thread < 64:
            if config.pack_gqa or thread == 32:
                self._schedule()
        elif config.converts_kv:
            self._convert()
        elif thread < 96:
            self._load(*shares[1], leads=False)
        elif len(shares) > 2:
            self._load(*shares[2], leads=False)

    def _shares(self) -> list[tuple[list[Source], range]]:
        """What each loading warp loads, and which rows of it. A gather takes long, so three warps divide its rows."""
        sources, block_n = self.kv.sources, self.config.block_n
        if self.config.converts_kv:
            return [(sources, range(block_n))]
        if not self.config.gathers_kv:
            return [([source], range(block_n)) for source in sources]
        cuts = [block_n // 16 * warp // _GATHER_WARPS * 16 for warp in range(_GATHER_WARPS + 1)]
        return [(sources, range(start, stop)) for start, stop in pairwise(cuts)]

    def _schedule(self) -> None:
        parts = self.config.tile, self.arguments.sequences, self.queue, self.arguments.scratch.counters
        if isinstance(self.queries, GatheredQueries):
            partials = self.arguments.scratch.partials
            assert partials is not None
            BatchScheduler(*parts).run(self.plan, self.queries, self.nearly_loaded, partials)
        else:
            assert isinstance(self.schedule, Division)
            lists = self.arguments.scoring.lists
            TileScheduler(*parts).run(self.schedule, self.config.split_kv, lists, self.nearly_loaded)

    def _loader(self, sources: list[Source], rows: range) -> Loader:
        config, operands = self.config, self.arguments.operands
        if config.gathers_kv:
            return RowLoader(config, sources, operands.pages, rows, 16 if config.loader == "cp_async" else 1)
        kind = TmaPageLoader if config.loader == "tma_pages" else TmaLoader
        return kind(config, sources, operands.pages, operands.evict_first if config.pack_gqa else False)

    @T.macro
    def _load(self, sources: list[Source], rows: range, leads: bool) -> None:
        """The warp that `leads` also loads a head's queries, and tells the scheduler when to draw."""
        block_n, loader, q_state = self.config.block_n, self._loader(sources, rows), self.queries.staged.state()
        if leads and not self.config.pack_gqa:
            self.arguments.sequences.prefetch()
        for stage, work in self.queue.follow():
            if leads and isinstance(self.queries, TmaQueries):
                self.queries.load(work, q_state)
            lowest, highest = T.uniform(work.lowest_key), T.uniform(work.highest_key)
            lists = self.arguments.scoring.lists
            walk = None if lists is None else KeyWalk(lists, work, self.config.tile)
            loader.look_up(work, T.assume_within(highest, 0) if walk is None else walk.first_key())
            for key in T.serial(highest, lowest - 1, -block_n, unroll=False):
                if leads and key == T.min(lowest + _LEAD_STEPS * block_n, highest):
                    if T.elect_lane():
                        T.mbarrier_arrive(self.nearly_loaded[stage])
                    T.sync_warp()
                if walk is None:
                    loader.load(work, T.assume_within(key, 0), T.assume_within(T.max(key - block_n, lowest), 0))
                else:
                    first_key = T.uniform(walk.first_key())
                    walk.go_to(T.max(key - block_n, lowest))
                    loader.load(work, T.assume_within(first_key, 0), walk.first_key())

    @T.macro
    def _convert(self) -> None:
        done = T.alloc_var(T.int32)  # for want of registers, the places in all pipelines follow from this
        for _, work in self.queue.follow():
            end = done + T.uniform(work.highest_key - work.lowest_key) // self.config.block_n + 1
            while done < end:
                T.anew()
                self.kv.convert(done)
                done += 1
