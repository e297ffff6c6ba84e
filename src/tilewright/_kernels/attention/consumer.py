"""The warpgroups that multiply.

Each owns 64 queries, and they take turns on the tensor cores. In its turn one starts P V for a block of keys and Q K
for the next, which may belong to the next tile. It works out the softmax, and stores a tile, during the others' turns.
"""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config
from tilewright._kernels.attention.halves import Exchange
from tilewright._kernels.attention.loading import Operands
from tilewright._kernels.attention.masks import Scoring, apply_all
from tilewright._kernels.attention.output import Output
from tilewright._kernels.attention.work import Rows, WorkQueue
from tilewright._kernels.common.pipeline import PingPong, PipelineState
from tilewright._kernels.common.softmax import OnlineSoftmax


class Shared(NamedTuple):
    """What a block's consumers have in common."""

    queue: WorkQueue
    operands: Operands
    turns: PingPong
    scoring: Scoring
    output: Output
    exchange: Exchange | None
    group: Any  # query heads to a key head


class Consumer:
    @T.macro
    def __init__(self, config: Config, index: Any, shared: Shared) -> None:
        self.config, self.index, self.shared = config, index, shared
        self.queries, self.keys, self.values = shared.operands.queries, shared.operands.keys, shared.operands.values
        self.works, self.query_cursor = PipelineState(shared.queue.pipeline), PipelineState(self.queries.pipeline)
        self.key_cursor, self.value_cursor = PipelineState(self.keys.pipeline), PipelineState(self.values.pipeline)
        self.post, self.q_stage, self.k_stage = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
        self.scores = T.alloc_fragment((ROWS, config.keys), T.float32)
        self.weights = T.alloc_fragment((ROWS, config.keys), config.dtype)
        self.out = T.alloc_fragment((ROWS, config.value_size), T.float32)
        self.held = T.alloc_fragment((ROWS, config.depth), config.dtype) if config.holds_queries else None
        T.clear(self.scores)
        T.clear(self.out)

    @T.macro
    def run(self) -> None:
        turns = self.shared.turns
        turns.open(self.index)
        if self._take_tile():
            with turns.turn(self.index):
                self._start_scores()
            T.wait_wgmma(0)
            while True:
                if not self._attend():
                    break
        turns.close(self.index)
        self.shared.output.finish()

    @T.macro
    def _attend(self) -> Any:
        """Finishes a tile whose first scores are ready. Returns whether another follows, whose scores then are."""
        T.anew()
        shared, index, post = self.shared, self.index, self.post + 0
        rows = self._rows(post)
        changes, scale, out_scale = shared.scoring.of_tile(self.config, rows)
        softmax = OnlineSoftmax(scale, ROWS, self.config.is_narrow)
        # Keys are walked downwards: the largest scores tend to be near the diagonal, and the softmax likes them first.
        highest, lowest = T.uniform(rows.work.last_key), T.uniform(rows.work.first_key)
        key = T.alloc_var(T.int32, highest)
        self.keys.release(self.k_stage)
        if self.held is not None:
            self.queries.release(self.q_stage)
        if shared.exchange is not None:
            shared.output.finish()
            shared.exchange.invite(index)
            shared.exchange.send(index, self.scores)

        while True:
            if self.held is None and not self.config.packs_heads and key == lowest:
                self.queries.release(self.q_stage)
            if shared.exchange is not None:
                shared.exchange.receive(index, self.scores)
            apply_all(changes, self.scores, key)
            softmax.step(self.scores, self.weights, self.out, key == highest)
            if key == lowest:
                break
            self._next_block(key == highest)
            key -= self.config.keys

        v_stage, has_next = self.value_cursor.consumer_wait(), self._take_tile()
        if has_next:
            with shared.turns.turn(index):
                self._start_values(v_stage, highest == lowest)
                self._start_scores()
            softmax.settle()
            T.wait_wgmma(1)
        else:
            with shared.turns.turn(index):
                self._start_values(v_stage, highest == lowest)
            softmax.settle()
            T.wait_wgmma(0)
        self.values.release(v_stage)
        if shared.exchange is not None and self.config.consumers == 1:
            T.sync_threads()  # the output leaves through the inbox, and no turn has said that all warps have read that
        shared.output.write(index, rows, softmax, self.out, out_scale)
        shared.queue.release(post)
        T.wait_wgmma(0)
        return has_next

    @T.macro
    def _next_block(self, is_first: Any) -> None:
        """One turn: adds the weighted values of this block of keys, and finds the scores of the next."""
        shared, v_stage = self.shared, self.value_cursor.consumer_wait()
        self.k_stage = self.key_cursor.consumer_wait()
        if shared.exchange is None:
            with shared.turns.turn(self.index):
                self._start_values(v_stage, is_first)
                self._start_scores()
            T.wait_wgmma(1)
            self.values.release(v_stage)
            T.wait_wgmma(0)
            self.keys.release(self.k_stage)
        else:  # scores first, so that they travel while the values are multiplied
            shared.exchange.invite(self.index)
            with shared.turns.turn(self.index):
                self._start_scores()
                self._start_values(v_stage, is_first)
            T.wait_wgmma(1)
            self.keys.release(self.k_stage)
            shared.exchange.send(self.index, self.scores)
            T.wait_wgmma(0)
            self.values.release(v_stage)

    @T.macro
    def _take_tile(self) -> Any:
        """Waits for the next tile's queries and first keys. Returns whether there is one."""
        self.post = self.works.consumer_wait()
        exists = T.uniform(self.shared.queue.at(self.post).pieces) != 0
        if exists:
            if self.config.packs_heads:
                T.anew()
                self.shared.operands.fetch_packed_queries(self._rows(self.post), self.index)
            self.q_stage = 0 if self.config.packs_heads else self.query_cursor.consumer_wait()
            if self.held is not None:
                T.copy(self._own_queries(), self.held)
                T.fence_proxy_async()  # before TMA refills the tile
            self.k_stage = self.key_cursor.consumer_wait()
        return exists

    def _rows(self, post: Any) -> Rows:
        return Rows(self.config, self.shared.queue.at(post), self.shared.group, self.index * ROWS)

    def _own_queries(self) -> Any:
        return self.queries.tiles[self.q_stage, self.index * ROWS : (self.index + 1) * ROWS, : self.config.depth]

    def _start_scores(self) -> None:
        q, k = self._own_queries() if self.held is None else self.held, self.keys.tiles[self.k_stage]
        T.wgmma_gemm(q, k[:, : self.config.depth], self.scores, transpose_B=True, clear_accum=True)

    def _start_values(self, stage: Any, is_first: Any) -> None:
        config, tile = self.config, self.values.tiles[stage]
        v = tile[: config.value_size, :] if config.is_narrow else tile[:, : config.value_size]
        T.wgmma_gemm(self.weights, v, self.out, transpose_B=config.is_narrow, clear_accum=is_first)
