"""The two ways in which a tile's queries reach shared memory."""

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.gather import RowGather
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.common.tma import StagedTiles, tile_width


def _staged(config: Config, producers: int) -> StagedTiles:
    """Each warp of a consumer releases them, since it may read them into its registers."""
    shape = config.q_stages, config.block_m, tile_width(config.block_k, config.dtype)
    return StagedTiles("q_tiles", shape, config.dtype, 4 * config.consumers, producers)


class TmaQueries:
    """Neighbouring tokens of one head."""

    def __init__(self, config: Config, q: T.GlobalTensor) -> None:
        self.config, self.q, self.staged = config, q, _staged(config, producers=1)

    @T.macro
    def load(self, work: Work, state: PipelineState) -> None:
        config, tiles = self.config, self.staged.tiles
        q = T.bounded(self.q, 1, work.q_start + work.q_length) if config.tables == "all" else self.q
        token, column = work.q_start + work.first_row, config.first_column(config.block_k)
        box = q[work.q_batch, token : token + config.block_m, work.head, column : column + tiles.shape[-1]]
        slot = self.staged.acquire_for_tma(state)
        if T.elect_lane():
            T.tma_load(box, tiles[slot.stage], slot.full)


class GatheredQueries:
    """The heads that share a key head, token after token. No TMA box holds those for every size of a group."""

    def __init__(self, config: Config, q: T.GlobalTensor, group: Divisor) -> None:
        self.config, self.group, self.staged = config, group, _staged(config, producers=32)
        self.gather = RowGather(q, WARPGROUP_M)

    @T.macro
    def load(self, work: Work, state: PipelineState) -> None:
        """Run by one warp. It leaves out the consumers that have no rows."""
        config, slot = self.config, state.producer_acquire()
        count = T.min(T.uniform(Rows(work, self.group, 0).count()), config.block_m)
        for top in T.serial(0, count, WARPGROUP_M, unroll=False):
            T.anew()
            top = T.assume_within(top, 0, config.block_m - WARPGROUP_M)
            rows, batch, start, length = Rows(work, self.group, top), work.q_batch, work.q_start, work.q_length
            T.sync_warp()
            for i in T.Parallel(WARPGROUP_M):
                self.gather.list_row(i, rows.token(i) < length, batch, start + rows.token(i), rows.head(i))
            T.sync_warp()
            tile = self.staged.tiles[slot.stage, top : top + WARPGROUP_M, :]
            self.gather.copy(config.first_column(config.block_k), config.block_k, tile, at_once=16)
        T.mbarrier_arrive_after_copies(slot.full)
