"""What a warpgroup that multiplies does around its main loop: taking tiles, starting GEMMs, and ending tiles."""

import tilewright.language as T
from tilewright._kernels.attention.block import Block
from tilewright._kernels.attention.block_lists import KeyWalk
from tilewright._kernels.attention.score_mod import TileScores
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows
from tilewright._kernels.common.divisor import ONE
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.common.softmax import OnlineSoftmax


class Tile:
    """A consumer's view of one work tile. Its keys are walked downwards, from `highest` to `lowest`.

    The largest scores tend to be near the diagonal, and the softmax likes them first.
    """

    @T.macro
    def __init__(self, block: Block, stage: T.Expr, consumer: T.Int) -> None:
        config, arguments, work = block.config, block.arguments, block.producer.queue.at(stage)
        self.stage, self.rows = stage, own_rows(block, stage, consumer)
        self.walk = None if arguments.scoring.lists is None else KeyWalk(arguments.scoring.lists, work, config.tile)
        self.scores = TileScores(arguments.scoring, arguments.sequences.window, self.rows, config.block_n, self.walk)
        self.softmax = OnlineSoftmax(self.scores.softmax_scale, WARPGROUP_M, config.dtype)
        self.softmax.begin(config.early_columns)
        self.highest, self.lowest = T.uniform(work.highest_key), T.uniform(work.lowest_key)
        self.next_stop = T.alloc_var(T.int32, self.highest)  # blocks above this key need no mask and no promotion
        self.acc_o_is_empty = T.alloc_var(T.bool, True)
        # Consumers take turns only in tiles that have rows for all of them.
        self.takes_turns = config.consumers == 1 or has_rows(block, stage, config.consumers - 1)

    def go_to(self, key: T.Expr) -> None:
        """Called as early as can be, since it may read a list."""
        if self.walk is not None:
            self.walk.go_to(key)


def own_rows(block: Block, stage: T.Expr, consumer: T.Int) -> Rows:
    packed_heads = block.arguments.sequences.by_group if block.config.pack_gqa else ONE
    return Rows(block.producer.queue.at(stage), packed_heads, consumer * WARPGROUP_M)


def has_rows(block: Block, stage: T.Expr, consumer: T.Int) -> T.Bool:
    if not block.config.pack_gqa or block.config.consumers == 1:
        return True
    return T.uniform(own_rows(block, stage, consumer).count()) > 0


class Consumer:
    """One warpgroup, with 64 rows of each tile. A schedule supplies `attend`."""

    @T.macro
    def __init__(self, block: Block, index: T.Expr) -> None:
        config, producer = block.config, block.producer
        self.block, self.config, self.index, self.ping_pong = block, config, index, block.ping_pong
        self.queue, self.queries = producer.queue, producer.queries.staged
        self.keys, self.values = producer.kv.keys, producer.kv.values
        self.work_state, self.q_state = PipelineState(self.queue.pipeline), self.queries.state()
        self.k_state, self.v_state = self.keys.state(), self.values.state()
        self.work_stage, self.q_stage, self.k_stage = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
        self.acc_s = T.alloc_fragment((WARPGROUP_M, config.block_n), T.float32)
        self.p = T.alloc_fragment((WARPGROUP_M, config.block_n), config.dtype)
        self.acc_o = T.alloc_fragment((WARPGROUP_M, config.head_dim_v), T.float32)
        self.q = T.alloc_fragment((WARPGROUP_M, config.block_k), config.dtype) if config.q_in_regs else None
        T.clear(self.acc_s)
        T.clear(self.acc_o)

    def attend(self, tile: Tile) -> T.Bool:
        """Works through a tile whose first scores are ready, and returns what `last_turn` does."""
        raise NotImplementedError

    @T.macro
    def run(self) -> None:
        self.ping_pong.open(self.index)
        if not self.config.pack_gqa:
            if self._take_tile():
                self._attend_while_there_are_rows()
        else:
            has_tile = T.alloc_var(T.bool, self._take_tile())
            while True:
                if has_tile:
                    self._attend_while_there_are_rows()
                if T.uniform(self.queue.at(self.work_stage).splits) == 0:
                    break
                self._sit_out()
                has_tile = self._take_tile()
        self.ping_pong.close(self.index)
        self.block.output.finish()

    @T.macro
    def _attend_while_there_are_rows(self) -> None:
        with self.ping_pong.turn(self.index, takes_turns=not self.config.pack_gqa):
            self.start_qk()
        T.wait_wgmma(0)
        while True:
            T.anew()
            tile = Tile(self.block, self.work_stage, self.index)
            self.keys.release(self.k_stage)
            self.release_queries(tile, tile.highest)
            if not self.attend(tile):
                break

    @T.macro
    def _take_tile(self) -> T.Bool:
        """Returns whether the next work has rows for this consumer. If so, it waits for the first operands."""
        self.work_stage = self.work_state.consumer_wait()
        is_ours = T.uniform(self.queue.at(self.work_stage).splits) != 0 and has_rows(
            self.block, self.work_stage, self.index
        )
        if is_ours:
            self.q_stage = self.q_state.consumer_wait()
            if self.q is not None:
                T.copy(self._own_queries(), self.q)
                T.fence_proxy_async()  # before TMA refills the tile
                self.queries.pipeline.release_by_warp(self.q_stage)
            self.k_stage = self.k_state.consumer_wait()
        return is_ours

    @T.macro
    def _sit_out(self) -> None:
        """Keeps the pipelines going through a tile that has no rows for this consumer."""
        work = self.queue.at(self.work_stage)
        self.queries.pipeline.release_by_warp(self.q_state.consumer_wait())
        for _ in T.serial(
            T.uniform(work.lowest_key), T.uniform(work.highest_key) + 1, self.config.block_n, unroll=False
        ):
            for staged, state in (self.keys, self.k_state), (self.values, self.v_state):
                stage = state.consumer_wait()
                T.sync_threads()  # or a warp could miss a phase
                staged.release(stage)
        self.queue.release(self.work_stage)

    def _own_queries(self) -> T.Region:
        top = self.index * WARPGROUP_M
        return self.queries.tiles[self.q_stage, top : top + WARPGROUP_M, : self.config.block_k]

    def start_qk(self) -> None:
        q, k = self._own_queries() if self.q is None else self.q, self.keys.tiles[self.k_stage]
        T.wgmma_gemm(q, k[:, : self.config.block_k], self.acc_s, transpose_B=True, clear_accum=True)

    @T.macro
    def start_pv(self, tile: Tile, stage: T.Expr) -> None:
        config, values = self.config, self.values.tiles[stage]
        v = values[: config.head_dim_v, :] if config.is_fp8 else values[:, : config.head_dim_v]
        T.wgmma_gemm(self.p, v, self.acc_o, transpose_B=config.is_fp8, clear_accum=tile.acc_o_is_empty)
        tile.acc_o_is_empty = False

    @T.macro
    def softmax(self, tile: Tile, key: T.Expr) -> None:
        """Turns a block's scores into P. Most blocks need no mask and no rescaling, and pay one branch for both."""
        softmax, promotes = tile.softmax, self.block.promotion is not None
        is_stop = (key <= tile.next_stop) | tile.scores.is_listed_as_masked()
        keeps = tile.scores.dropout(key)
        if promotes and is_stop:  # the whole warpgroup stores, while below each warp goes its own way
            self._stop(tile, key)
        if softmax.must_rescale(is_forced=is_stop):
            if softmax.needs_true_max | is_stop:
                if not promotes:
                    self._stop(tile, key)
                tile.scores.apply(self.acc_s, key)
                softmax.find_max(self.acc_s)
            softmax.rescale(self.acc_s, self.acc_o)
            softmax.exponentiate(self.acc_s, self.p, keeps)  # on both sides, so that the rescaling fills its gaps
        elif self.config.early_columns:
            softmax.exponentiate_rest(self.acc_s, self.p)
        else:
            softmax.exponentiate(self.acc_s, self.p, keeps)

    @T.macro
    def release_queries(self, tile: Tile, key: T.Expr) -> None:
        """Called when the scores of the block at `key` are ready."""
        if self.q is None and key == tile.lowest:
            self.queries.pipeline.release_by_warp(self.q_stage)

    @T.macro
    def _stop(self, tile: Tile, key: T.Expr) -> None:
        """Does what is due at this block, and works out the next one at which anything is."""
        block_n, promotion = self.config.block_n, self.block.promotion
        tile.next_stop = tile.scores.next_change(key - block_n)
        if promotion is not None:
            tile.next_stop = T.max(tile.next_stop, promotion.interval_start(key) - block_n)
            if key != tile.highest and promotion.interval_start(key + block_n) > key:
                promotion.promote(self.index, tile.softmax, self.acc_o, key + block_n, tile.highest)
                tile.acc_o_is_empty = True

    @T.macro
    def last_turn(self, tile: Tile) -> T.Bool:
        """Adds the last values, and starts the next tile's first scores. Returns whether there is such a tile."""
        v_stage, has_next = self.v_state.consumer_wait(), self._take_tile()
        if has_next:
            with self.ping_pong.turn(self.index, tile.takes_turns):
                self.start_pv(tile, v_stage)
                self.start_qk()
            tile.softmax.finalize()
            T.wait_wgmma(1)
        else:
            with self.ping_pong.turn(self.index, tile.takes_turns):
                self.start_pv(tile, v_stage)
            tile.softmax.finalize()
            T.wait_wgmma(0)
        self.values.release(v_stage)
        return has_next

    @T.macro
    def store(self, tile: Tile) -> None:
        """Writes the tile's rows, and then waits for the next tile's first scores."""
        if self.block.promotion is not None:
            self.block.promotion.add_total(self.index, tile.softmax, self.acc_o, tile.lowest, tile.highest)
        self.block.output.write(self.index, tile.rows, tile.softmax, self.acc_o, tile.scores.out_scale)
        self.queue.release(tile.stage)
        T.wait_wgmma(0)
