"""What the warpgroups of a block share, and the producer that fills it."""

import tilewright.language as T
from tilewright._kernels.attention.work import WorkQueue
from tilewright._kernels.attention_bwd.arguments import Arguments
from tilewright._kernels.attention_bwd.config import SLAB, Config, whole_slabs
from tilewright._kernels.attention_bwd.dq_sums import WRITERS, DqSums
from tilewright._kernels.attention_bwd.scheduler import KeyTile, Scheduler, Step, keeps_order, steps
from tilewright._kernels.common.epilogue import Epilogue
from tilewright._kernels.common.pipeline import PingPong, Pipeline, PipelineState, SchedulingBarrier
from tilewright._kernels.common.tma import StagedTiles

_DRAW_AHEAD = 6  # steps before a tile's end. A tile that is drawn sooner may wait while other blocks are idle.


class Block:
    """A launch that finds only dV has no values, no dS and no dQ."""

    @T.macro
    def __init__(self, config: Config, arguments: Arguments) -> None:
        self.config, self.arguments, warps = config, arguments, 4 * config.consumers
        self.queue = WorkQueue(warps + 1 + (WRITERS if config.dk_columns else 0), KeyTile)
        self.first_column = T.assume_within(arguments.first_slab, 0, 7) * SLAB if config.is_partial else 0
        self.keys = self._staged("k_tiles", config.kv_stages, config.block_n, config.head_dim)
        self.queries = self._staged("q_tiles", config.q_stages, config.block_m, config.head_dim)
        self.douts = self._staged("dout_tiles", config.do_stages, config.block_m, config.head_dim_v)
        self.stats = T.alloc_shared((config.q_stages, 2 * config.block_m), T.float32, swizzle=0)
        if config.dk_columns:
            self.values = self._staged("v_tiles", config.kv_stages, config.block_n, config.head_dim_v)
            self.ds = T.alloc_shared((config.ds_stages * config.ds_shape[0], *config.ds_shape[1:]), config.dtype)
            self.ds_pipeline = Pipeline(config.ds_stages, consumers=warps, producers=warps)
            self.ds_barrier = T.alloc_named_barrier(128 * config.consumers)
            self.dq = DqSums(config, arguments.dq_sums, arguments.dq_turns, self.first_column)
        borrowed = None if config.out_stages else self.values.tiles
        self.epilogue = Epilogue(config.consumers, config.out_stages or 2, config.dkv_dtype, True, over=borrowed)
        self.scheduling_barrier = SchedulingBarrier()
        self.ping_pong = PingPong(1 if config.turn == "none" else config.consumers)

    def _staged(self, name: str, stages: int, rows: int, columns: int) -> StagedTiles:
        return StagedTiles(name, (stages, rows, whole_slabs(columns)), self.config.dtype, 4 * self.config.consumers)


class Producer:
    """Warp 0 draws tiles and loads. The others add to dQ."""

    @T.macro
    def __init__(self, block: Block) -> None:
        self.block, self.config, self.arguments = block, block.config, block.arguments
        self.kv_state, self.q_state, self.do_state = block.keys.state(), block.queries.state(), block.douts.state()

    @T.macro
    def run(self) -> None:
        block, arguments, warp = self.block, self.arguments, T.shfl_sync(T.thread_in_role() // 32, 0)
        if self.config.consumers > 1:
            T.dec_max_nreg(self.config.registers.producer)
        if warp == 0:
            self._load()
        elif self.config.dk_columns:
            waits = keeps_order(arguments.schedule, arguments.sequences)
            for writer in T.static_range(WRITERS):
                if warp == 1 + writer:
                    block.dq.write(writer, block.queue, arguments.schedule, arguments.scoring.lists, waits)

    @T.macro
    def _load(self) -> None:
        arguments, queue = self.arguments, self.block.queue
        scheduler = Scheduler(
            self.config,
            arguments.sequences,
            arguments.schedule,
            arguments.scoring.lists,
            queue,
            arguments.counter,
            arguments.order,
        )
        self._draw(scheduler)
        for _, tile in queue.follow():
            is_first, has_drawn = T.alloc_var(T.bool, True), T.alloc_var(T.bool)
            for step in steps(tile, arguments.schedule, arguments.scoring.lists):
                T.anew()
                self._load_step(tile, step)
                if is_first:  # their stage is the last to come free
                    self._load_keys(tile)
                elif not has_drawn and step.left < _DRAW_AHEAD:
                    self._draw(scheduler)
                    has_drawn = True
                is_first = False
            if not self.config.out_stages and is_first:  # see `Consumer.run`
                self._load_keys(tile)
            if not has_drawn:
                self._draw(scheduler)

    @T.macro
    def _draw(self, scheduler: Scheduler) -> None:
        if T.elect():
            scheduler.post_next()
        T.sync_warp()

    @T.macro
    def _load_step(self, tile: KeyTile, step: Step) -> None:
        block, arguments, head, m = self.block, self.arguments, step.head(), step.m()
        corner, end = (tile.q_batch, tile.q_start + m * self.config.block_m, head), tile.q_start + tile.q_length
        slot = self.q_state.producer_acquire()
        if T.elect_lane():
            T.mbarrier_arrive_expect_tx(slot.full, T.size_in_bytes(block.queries.tiles[0], block.stats[0, :]))
            self._copy(arguments.q, corner, end, block.queries.tiles[slot.stage], slot.full)
            T.tma_load(arguments.stats[head, tile.q_block + m, :], block.stats[slot.stage, :], slot.full)
        self._load_tile(block.douts, self.do_state, arguments.dout, corner, end)

    @T.macro
    def _load_keys(self, tile: KeyTile) -> None:
        corner, end = (tile.k_batch, tile.k_start + tile.first_key, tile.kv_head), tile.k_start + tile.k_length
        if self.config.dk_columns:
            state = self.block.values.state()
            state.stage, state.phase = self.kv_state.stage, self.kv_state.phase
            self._load_tile(self.block.values, state, self.arguments.v, corner, end)
        self._load_tile(self.block.keys, self.kv_state, self.arguments.k, corner, end)

    @T.macro
    def _load_tile(
        self, staged: StagedTiles, state: PipelineState, tensor: T.GlobalTensor, corner: tuple[T.Int, ...], end: T.Int
    ) -> None:
        slot = state.producer_acquire()
        if T.elect_lane():
            T.mbarrier_arrive_expect_tx(slot.full, T.size_in_bytes(staged.tiles[0]))
            self._copy(tensor, corner, end, staged.tiles[slot.stage], slot.full)

    def _copy(
        self, tensor: T.GlobalTensor, corner: tuple[T.Int, ...], end: T.Int, target: T.Region, full: T.Mbarrier
    ) -> None:
        """Tokens from `end` on arrive as zeros."""
        (batch, token, head), (rows, columns) = corner, target.shape[-2:]
        own = tensor if self.config.tables == "none" else T.bounded(tensor, 1, end)
        T.tma_load(own[batch, token : token + rows, head, :columns], target, full)
