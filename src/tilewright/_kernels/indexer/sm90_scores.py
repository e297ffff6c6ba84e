"""`score[query, key] = k_scale[key] * sum over heads of weights[query, head] * relu(q[query, head] . k[key])`.

Keys are the rows of a `wgmma` and (query, head) pairs its columns, so the weights stay in registers. TMA interleaves
the queries' heads so that all the columns of a thread belong to one query: with four queries, the sum over the heads
never leaves the thread. In prefill the consumers have different queries and share each key, which spares the L2
cache. In decoding they have the same queries and take turns on the keys.
"""

import math
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import table
from tilewright._kernels.common.pipeline import PingPong, Pipeline, PipelineState, Registers, Slot
from tilewright._kernels.common.tables import prefetch_table
from tilewright._kernels.indexer.config import BLOCK_N, ScoresConfig
from tilewright._kernels.indexer.scheduler import NO_MORE_WORK, Ranges, Scheduler, WorkTile

FP8 = T.float8_e4m3fn
Q_STAGES = 2
FILL_COLUMNS = 2048
CONSUMER_REGISTERS = {2: 232, 4: 112}


class Operands(NamedTuple):
    """Keys that lie in one piece are one long page, and have no table."""

    q: T.GlobalTensor  # [run of heads, row, head in the run, head_dim]
    weights: T.GlobalTensor
    k: T.GlobalTensor
    k_scale: T.GlobalTensor
    page_table: T.GlobalTensor


class Stages:
    """Two pipelines. A stage of queries also tells the consumers their next tile."""

    @T.macro
    def __init__(self, config: ScoresConfig) -> None:
        self.columns = config.queries * config.heads
        self.q = T.alloc_shared((Q_STAGES, config.query_groups, self.columns, config.head_dim), FP8)
        self.weights = T.alloc_shared((Q_STAGES, T.ceildiv(config.block_q, 4) * 4, config.heads), T.float32, swizzle=0)
        self.tiles = T.alloc_shared((Q_STAGES, len(WorkTile._fields)), T.int32)
        self.k = T.alloc_shared((config.k_stages, BLOCK_N, config.head_dim), FP8)
        self.k_scale = T.alloc_shared((config.k_stages, BLOCK_N), T.float32, swizzle=0)
        self.q_pipeline = Pipeline(Q_STAGES, consumers=4 * config.consumers)
        self.k_pipeline = Pipeline(config.k_stages, consumers=4 * config.query_groups)

    @T.macro
    def announce(self, stage: T.Expr, tile: WorkTile) -> None:
        for word, value in enumerate(tile):
            self.tiles[stage, word] = value


def scores_kernel(config: ScoresConfig) -> T.Program:
    """With `clean`, the columns that a query does not see get -inf.

    If a call has at most `stream_blocks` blocks of paged keys, L2 is told not to keep them.
    """
    rows, width, pages = T.dynamic("rows width pages")
    out_row = T.dynamic("out_row", T.int64)
    q_row, q_head, k_page, k_row = T.dynamic("q_row q_head k_page k_row", T.int64, multiple=16)
    weights_row, scale_page = T.dynamic("weights_row scale_page", T.int64, multiple=4)
    heads, head_dim, run, page_size = config.heads, config.head_dim, config.head_run, config.page_size
    page_keys, threads = page_size or T.dynamic("page_keys"), 128 * (config.consumers + 1)

    def mqa_logits(
        out: T.StridedTensor((rows, width), (out_row, 1), config.out_dtype, aligned=False),
        q: T.StridedTensor((heads // run, rows, run, head_dim), (run * q_head, q_row, q_head, 1), FP8),
        weights: T.StridedTensor((rows, heads), (weights_row, 1), T.float32),
        k: T.StridedTensor((pages, page_keys, head_dim), (k_page, k_row, 1), FP8),
        k_scale: T.StridedTensor((pages, page_keys), (scale_page, 1), T.float32),
        page_table: table("table", 2, T.int32),
        starts: table("starts", 2, T.int32),
        ends: table("ends", 2, T.int32),
        keys: T.int32,
        relative: T.int32,
        clean: T.int32,
        stream_blocks: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=threads):
            ranges = Ranges(starts, ends, T.assume_within(keys, 0), width, relative)
            stages, scheduler = Stages(config), Scheduler(ranges, config.block_q)
            turns = PingPong(config.consumers if config.ping_pong else 1)
            registers = Registers.split(config.consumers, CONSUMER_REGISTERS[config.consumers])
            T.wait_for_prior_grid()
            with T.ws(*T.static_range(config.consumers + 1), auto_sync=False):
                if page_size and T.thread_in_role() >= threads - 32:
                    prefetch_table(page_table, T.get_block_binding())
                streams = scheduler.find_share(threads) <= stream_blocks
                with T.replicated(*T.static_range(config.consumers), auto_sync=False) as consumer:
                    T.inc_max_nreg(registers.consumer)
                    Consumer(config, stages, turns, consumer).run(ranges, out)
                with T.ws(config.consumers, auto_sync=False):
                    T.dec_max_nreg(registers.producer)
                    if T.thread_in_role() < 32:
                        produce(config, stages, scheduler, Operands(q, weights, k, k_scale, page_table), streams)
                    elif clean != 0:
                        fill_unseen(ranges, out)

    mqa_logits.__name__ = "paged_mqa_logits" if page_size else "mqa_logits"  # profilers' users look for DeepGEMM's
    return T.prim_func(mqa_logits)


@T.macro
def produce(config: ScoresConfig, stages: Stages, scheduler: Scheduler, operands: Operands, streams: T.Expr) -> None:
    """One warp. Its lanes look up 32 pages at once, and one of them starts the copies."""
    q_state, k_state = PipelineState(stages.q_pipeline), PipelineState(stages.k_pipeline)
    lane, page_size = T.thread_in_role(), config.page_size
    box = min(page_size or BLOCK_N, BLOCK_N)
    boxes, pages = BLOCK_N // box, T.alloc_var(T.int32)
    for tile in scheduler.work():
        slot = q_state.producer_acquire()
        T.sync_warp()
        if T.elect_lane():
            load_queries(config, stages, operands, tile, scheduler.ranges.row(tile.sequence, tile.query), slot)
        for step in T.serial(tile.blocks, unroll=False):
            key = T.assume_within(tile.first_block + step, 0) * BLOCK_N
            if page_size and step * boxes % 32 == 0:  # TMA gives zeros for the pages on either side of the cache
                pages = T.clamp(
                    operands.page_table[tile.sequence, (key + lane * box) // page_size], -1, operands.k.shape[0]
                )
            slot, copies = k_state.producer_acquire(), []
            for part in T.static_range(boxes):
                page = T.shfl_sync(pages, (step * boxes + part) % 32) if page_size else 0
                first = (key + part * box) % page_size if page_size else key
                source, target = slice(first, first + box), slice(part * box, (part + 1) * box)
                copies.append((operands.k[page, source, :], stages.k[slot.stage, target, :]))
                copies.append((operands.k_scale[page, source], stages.k_scale[slot.stage, target]))
            T.sync_warp()
            if T.elect_lane():
                T.fence_proxy_async()  # the consumers read the scales with ordinary loads
                T.mbarrier_arrive_expect_tx(slot.full, T.size_in_bytes(stages.k[0], stages.k_scale[0]))
                for source_box, tile_part in copies:
                    T.tma_load(source_box, tile_part, slot.full, evict_first=streams if page_size else False)
    slot = q_state.producer_acquire()
    T.sync_warp()
    if T.elect_lane():
        stages.announce(slot.stage, NO_MORE_WORK)
        T.mbarrier_arrive(slot.full)


@T.macro
def load_queries(
    config: ScoresConfig, stages: Stages, operands: Operands, tile: WorkTile, row: T.Expr, slot: Slot
) -> None:
    weights = stages.weights[slot.stage]
    stages.announce(slot.stage, tile)
    T.fence_proxy_async()  # the consumers read the weights with ordinary loads
    T.mbarrier_arrive_expect_tx(slot.full, T.size_in_bytes(stages.q[0], weights))
    T.tma_load(operands.weights[row : row + weights.shape[0], :], weights, slot.full)
    for group in T.static_range(config.query_groups):
        first = row + group * config.queries
        T.tma_load(operands.q[:, first : first + config.queries, :, :], stages.q[slot.stage, group], slot.full)


@T.macro
def fill_unseen(ranges: Ranges, out: T.GlobalTensor) -> None:
    """The producer's three spare warps take pieces of rows in turn."""
    warp, lane = T.thread_in_role() // 32 - 1, T.thread_in_role() % 32
    rows, queries = T.assume_within(out.shape[0], 1), T.assume_within(ranges.ends.shape[1], 1)
    pieces, warps = rows * T.ceildiv(ranges.width, FILL_COLUMNS), 3 * T.assume_within(T.get_grid_extent(), 1)
    for piece in T.serial(3 * T.get_block_binding() + warp, pieces, warps, unroll=False):
        row, first = T.assume_within(piece, 0) % rows, T.assume_within(piece, 0) // rows * FILL_COLUMNS
        start, end, origin = ranges.of(row // queries, row % queries)
        for low, high in (0, start - origin), (T.max(end, start) - origin, ranges.width):
            for column in T.serial(T.max(low, first) + lane, T.min(high, first + FILL_COLUMNS), 32, unroll=False):
                out[row, column] = -math.inf


class Consumer:
    @T.macro
    def __init__(self, config: ScoresConfig, stages: Stages, turns: PingPong, index: T.Expr) -> None:
        self.config, self.stages, self.turns, self.index = config, stages, turns, T.uniform(index)
        self.query_group = T.assume_within(self.index, 0, config.consumers - 1) % config.query_groups
        self.acc = T.alloc_fragment((BLOCK_N, stages.columns), T.float32)
        self.weights = T.alloc_fragment(stages.columns, T.float32)

    @T.macro
    def run(self, ranges: Ranges, out: T.GlobalTensor) -> None:
        config, stages, thread = self.config, self.stages, T.thread_in_role()
        # Consumers that take turns on the keys keep their order from tile to tile, so each has its own stages.
        ahead = T.alloc_var(T.int32, T.assume_within(self.index, 0) // config.query_groups)
        q_state, k_state = PipelineState(stages.q_pipeline), PipelineState(stages.k_pipeline, ahead)
        lanes = 4 // config.queries  # that share a query
        upper = thread // 32 * 16 + thread % 32 // 4  # a thread has this row of the accumulator, and the 8th below
        own_keys = [upper, upper + 8] if lanes == 1 else [upper + thread % 2 * 8]
        self.turns.open(self.index)
        while True:
            q_stage = q_state.consumer_wait()
            tile = WorkTile(*[T.uniform(stages.tiles[q_stage, word]) for word in T.static_range(len(WorkTile._fields))])
            if tile.blocks == 0:
                break
            query = tile.query + self.query_group * config.queries + thread % 4 // lanes
            start, end, origin = ranges.of(tile.sequence, query)
            row = ranges.row(tile.sequence, query)
            self.load_weights(q_stage)
            # Of four lanes that share a query, two store. Opaque, or these would be worked out anew in each step.
            seen = T.uint32(T.opaque(T.max(end, start) - start if thread % lanes < 2 else 0))
            skipped, first = T.opaque(start - origin), T.opaque(tile.first_block * BLOCK_N + own_keys[0] - start)
            for step in T.serial(ahead, tile.blocks, config.key_groups, unroll=False):
                for half, score in enumerate(self.score(q_stage, k_state, own_keys)):
                    position = first + step * BLOCK_N + 8 * half
                    if T.uint32(position) < seen:
                        out[row, T.assume_within(skipped + position, 0)] = score
            ahead = (ahead - tile.blocks) % config.key_groups
            stages.q_pipeline.release_by_warp(q_stage)
        self.turns.close(self.index)

    @T.macro
    def load_weights(self, stage: T.Expr) -> None:
        run, first = self.config.head_run, self.query_group * self.config.queries
        for column in T.Parallel(self.stages.columns):
            query, head = first + column % 8 // run, column // 8 * run + column % run
            self.weights[column] = self.stages.weights[stage, query, head]

    @T.macro
    def score(self, q_stage: T.Expr, state: PipelineState, own_keys: list[T.Expr]) -> list[T.Expr]:
        """The next block's scores for this thread's query and keys."""
        stages, acc = self.stages, self.acc
        stage = state.stage
        T.mbarrier_wait_parity(stages.k_pipeline.full[stage], state.phase)
        with self.turns.turn(self.index):
            T.wgmma_gemm(stages.k[stage], stages.q[q_stage, self.query_group], acc, transpose_B=True, clear_accum=True)
        scales = [stages.k_scale[stage, key] * 0.5 for key in own_keys]
        state.skip(self.config.key_groups)
        T.wait_wgmma(0)
        stages.k_pipeline.release_by_warp(stage)

        # x + |x| is twice relu(x), which the scales make up for. A maximum runs at half the rate, and drops NaN.
        sums = T.alloc_local((2, 2), T.float32)  # for each of the thread's two keys, in two chains
        T.clear(sums)
        for key, column in T.Parallel(BLOCK_N, stages.columns):
            sums[key // 8 % 2, column % 2] += (acc[key, column] + T.abs(acc[key, column])) * self.weights[column]
        upper, lower = sums[0, 0] + sums[0, 1], sums[1, 0] + sums[1, 1]
        if self.config.queries == 4:
            return [upper * scales[0], lower * scales[1]]
        is_odd = T.thread_in_role() % 2 == 1  # neighbours exchange one key each, and keep the other
        total = (lower if is_odd else upper) + T.shfl_xor(upper if is_odd else lower, 1)
        return [(total + T.shfl_xor(total, 2) if self.config.queries == 1 else total) * scales[0]]
