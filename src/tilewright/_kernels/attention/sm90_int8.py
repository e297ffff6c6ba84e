"""The int8 attention kernel. It shares the float kernel's scheduler and masks.

Weights are rounded to int8 after they are normalized, so a tile walks its keys twice: first for each row's maximum
and sum, then for the weights and their product with the values. The second walk goes backwards, and starts from the
exponentials that the first has left in registers. Both are bound by the exponentials. So a block has up to four
consumers, and some compute those while others wait for a GEMM.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.int8_softmax import ExactSoftmax, weigh
from tilewright._kernels.attention.mask import WindowMask
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows, Sequences, TileShape
from tilewright._kernels.attention.tile_scheduler import Division, TileScheduler
from tilewright._kernels.attention.window import LocalWindow
from tilewright._kernels.attention.work import Work, WorkQueue
from tilewright._kernels.common.divisor import ONE
from tilewright._kernels.common.epilogue import Epilogue
from tilewright._kernels.common.parameters import Parameter, table
from tilewright._kernels.common.pipeline import PipelineState, Registers
from tilewright._kernels.common.tma import CONVERTER_WARPS, StagedTiles, convert_stage

GROUP = 32  # the columns that lie together in an interleaved tensor

_V_STAGES = 2
_CONSUMER_REGISTERS = {2: 232, 3: 152, 4: 104}  # by the count of consumers


@dataclass(frozen=True, kw_only=True)
class Config:
    head_dim: int
    head_dim_v: int
    consumers: int
    k_stages: int
    q_stages: int
    block_n: int = 128
    interleaved: bool = False
    softcap: bool = False
    alibi: bool = False
    keeps_order: bool = False  # of two products in a row, the larger never has the smaller score
    folds_scale: bool = False  # a product times the scale needs no rounding, so the scale can wait for the exponent

    @property
    def block_m(self) -> int:
        return WARPGROUP_M * self.consumers

    def groups(self, columns: int) -> list[slice]:
        width = GROUP if self.interleaved else columns
        return [slice(first, first + width) for first in range(0, columns, width)]


def int8_attention_kernel(config: Config) -> T.Program:
    consumers, registers = config.consumers, Registers.split(config.consumers, _CONSUMER_REGISTERS[config.consumers])

    @T.prim_func
    def int8_attention(
        q: _operand("q"),
        k: _operand("k"),
        v: _operand("v"),
        out: _operand("out"),
        counters: table("counters", 1, T.int32),
        sequences: Sequences.parameters("all"),
        division: Division.parameters(),
        alibi_slopes: table("alibi_slopes", 1, T.float32, config.alibi),
        softcap: T.float32 if config.softcap else None,
        scale: T.float32,
        weight_scale: T.float32,
        out_scale: T.float32,
    ) -> None:
        with T.Kernel(division.workers, threads=128 * (1 + consumers)):
            operands, queue = Operands(config, q, k, v), WorkQueue(4 * consumers + 1 + CONVERTER_WARPS)
            epilogue = Epilogue(consumers, 1, T.int8)

            with T.ws(0, auto_sync=False):
                T.dec_max_nreg(registers.producer)
                if T.thread_in_role() < 32:
                    operands.load(queue)
                elif T.thread_in_role() >= 128 - 32 * CONVERTER_WARPS:
                    operands.transpose(queue)
                elif T.thread_in_role() == 32:
                    tile = TileShape(config.block_m, config.block_n)
                    TileScheduler(tile, sequences, queue, counters).run(division, split_kv=False)

            with T.replicated(*range(1, 1 + consumers), auto_sync=False) as index:
                T.inc_max_nreg(registers.consumer)
                consumer = Consumer(config, index, operands, sequences.window)
                for _, work in queue.follow():
                    rows, slope = (
                        Rows(work, ONE, index * WARPGROUP_M),
                        alibi_slopes[work.head] if config.alibi else None,
                    )
                    scoring = Scoring(rows, None if config.folds_scale else scale, softcap, slope)
                    live_rows = work.q_length - rows.token(0)
                    softmax = ExactSoftmax(scale if config.folds_scale else None, weight_scale, live_rows)
                    consumer.store(work, consumer.attend(work, scoring, softmax), out_scale, epilogue, out)
                epilogue.finish()

    return int8_attention


def _operand(name: str) -> Parameter:
    """[batch, tokens, heads, groups, columns]. Its rows are contiguous, and in whole 16-byte chunks."""
    outer = [T.dynamic(f"{name}_{axis}") for axis in ("batch", "tokens", "heads", "groups")]
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64, multiple=16) for axis in range(4)]
    return T.StridedTensor((*outer, T.dynamic(f"{name}_width", multiple=16)), (*strides, 1), T.int8)


class Operands:
    """A tile may reach into the next sequence. That does no harm, as an integer times a weight of zero is zero."""

    @T.macro
    def __init__(self, config: Config, q: T.GlobalTensor, k: T.GlobalTensor, v: T.GlobalTensor) -> None:
        self.config, self.q, self.k, self.v = config, q, k, v
        consumers, converters, swizzle = config.consumers, 32 * CONVERTER_WARPS, GROUP if config.interleaved else None
        self.queries = StagedTiles(
            "queries", (config.q_stages, config.block_m, config.head_dim), "int8", consumers, swizzle=swizzle
        )
        self.keys = StagedTiles(
            "keys", (config.k_stages, config.block_n, config.head_dim), "int8", consumers, swizzle=swizzle
        )
        self.values = StagedTiles(
            "values", (_V_STAGES, config.block_n, config.head_dim_v), "int8", converters, swizzle=swizzle
        )
        self.transposed = StagedTiles(
            "transposed", (_V_STAGES, config.head_dim_v, config.block_n), "int8", consumers, converters
        )

    def walk(self, work: Work) -> Iterable[T.Expr]:
        return T.serial(T.uniform(work.lowest_key), T.uniform(work.highest_key) + 1, self.config.block_n, unroll=False)

    def walk_back(self, work: Work) -> Iterable[T.Expr]:
        """All but the highest block."""
        step = self.config.block_n
        return T.serial(T.uniform(work.highest_key) - step, T.uniform(work.lowest_key) - 1, -step, unroll=False)

    @T.macro
    def load(self, queue: WorkQueue) -> None:
        q_state, k_state, v_state = self.queries.state(), self.keys.state(), self.values.state()
        for _, work in queue.follow():
            self._load_tile(self.q, self.queries, q_state, work.q_batch, work.q_start + work.first_row, work.head)
            for key in self.walk(work):
                self._load_tile(self.k, self.keys, k_state, work.k_batch, work.k_start + key, work.kv_head)
            last = work.k_start + work.highest_key
            self._load_tile(self.v, self.values, v_state, work.k_batch, last, work.kv_head)
            for key in self.walk_back(work):
                self._load_tile(self.k, self.keys, k_state, work.k_batch, work.k_start + key, work.kv_head)
                self._load_tile(self.v, self.values, v_state, work.k_batch, work.k_start + key, work.kv_head)

    @T.macro
    def _load_tile(
        self, tensor: T.GlobalTensor, staged: StagedTiles, state: PipelineState, batch: T.Int, token: T.Int, head: T.Int
    ) -> None:
        if T.elect():
            slot, rows = state.producer_acquire(T.size_in_bytes(staged.tiles[0])), staged.tiles.shape[1]
            for group, columns in enumerate(self.config.groups(staged.tiles.shape[2])):
                box = tensor[batch, token : token + rows, head, group, 0 : columns.stop - columns.start]
                T.tma_load(box, staged.tiles[slot.stage, :, columns], slot.full)

    @T.macro
    def transpose(self, queue: WorkQueue) -> None:
        done = T.alloc_var(T.int32)
        for _, work in queue.follow():
            for _key in self.walk(work):
                convert_stage(self.values, self.transposed, done, T.transpose_bytes)
                done += 1


class Scoring(NamedTuple):
    """Turns products into scores, with the roundings that define them: no product is fused with a sum."""

    rows: Rows
    scale: T.Expr | None  # this and the next two are None where they do not apply
    softcap: T.Expr | None
    slope: T.Expr | None

    @T.macro
    def score(self, product: T.Expr, distance: T.Int) -> T.Expr:
        score = T.float32(product)
        if self.scale is not None:
            score = T.rounded_mul(score, self.scale)
        if self.softcap is not None:
            score = T.rounded_mul(self.softcap, T.tanh(score / self.softcap))
        if self.slope is not None:
            score = score - T.rounded_mul(self.slope, T.float32(T.abs(distance)))
        return score

    @T.macro
    def apply(self, acc_s: T.RegisterTile, first_key: T.Expr, scores: T.RegisterTile) -> None:
        first_position = self.rows.position(0) - first_key
        for i, j in T.Parallel(*acc_s.shape):
            scores[i, j] = self.score(acc_s[i, j], first_position + i - j)


class Consumer:
    """One warpgroup, with 64 of each tile's queries."""

    @T.macro
    def __init__(self, config: Config, index: T.Expr, operands: Operands, window: LocalWindow) -> None:
        self.config, self.index, self.operands, self.window = config, index, operands, window
        self.q_state, self.k_state = operands.queries.state(), operands.keys.state()
        self.v_state = operands.transposed.state()

    @T.macro
    def attend(self, work: Work, scoring: Scoring, softmax: ExactSoftmax) -> T.RegisterTile:
        """The sums of weighted values."""
        stage, top = self.q_state.consumer_wait(), self.index * WARPGROUP_M
        q = self.operands.queries.tiles[stage, top : top + WARPGROUP_M, :]
        powers = self._observe(work, q, scoring, softmax)
        acc_o = self._weigh(work, q, scoring, softmax, powers)
        self.operands.queries.release(stage)
        return acc_o

    @T.macro
    def _observe(self, work: Work, q: T.Region, scoring: Scoring, softmax: ExactSoftmax) -> T.RegisterTile:
        """Returns the last block's powers."""
        keys, acc_s = self.operands.keys, T.alloc_fragment((WARPGROUP_M, self.config.block_n), T.int32)
        scores, block_max = T.alloc_fragment(acc_s.shape, T.float32), T.alloc_fragment(WARPGROUP_M, T.float32)
        largest = T.alloc_fragment(WARPGROUP_M, T.int32)
        mask = WindowMask(self.window, scoring.rows, self.config.block_n)
        T.clear(acc_s)
        key, last = T.alloc_var(T.int32, T.uniform(work.lowest_key)), T.uniform(work.highest_key)
        while True:  # a loop that might not run would hold the powers in registers of their own
            stage = self.k_state.consumer_wait()
            T.wgmma_gemm(q, keys.tiles[stage], acc_s, transpose_B=True, clear_accum=True)
            T.wait_wgmma(0)
            keys.release(stage)
            if self.config.keeps_order and not mask.is_needed(key):
                T.reduce_max(acc_s, largest, partial=True)  # an integer maximum takes three operands at once
                for i in T.Parallel(WARPGROUP_M):
                    block_max[i] = scoring.score(largest[i], 0)
                scoring.apply(acc_s, key, scores)
                softmax.observe(scores, block_max)
            else:
                scoring.apply(acc_s, key, scores)
                mask.apply(scores, key)
                T.reduce_max(scores, block_max, partial=True)
                softmax.observe(scores, block_max)
            if key == last:
                break
            key += self.config.block_n
        return scores

    @T.macro
    def _weigh(
        self, work: Work, q: T.Region, scoring: Scoring, softmax: ExactSoftmax, powers: T.RegisterTile
    ) -> T.RegisterTile:
        """Beside the output there are registers for only half of a block's scores."""
        half, keys, values = self.config.block_n // 2, self.operands.keys, self.operands.transposed
        acc_s, p = T.alloc_fragment((WARPGROUP_M, half), T.int32), T.alloc_fragment((WARPGROUP_M, half), T.int8)
        scores, last_p = T.alloc_fragment(acc_s.shape, T.float32), T.alloc_fragment(powers.shape, T.int8)
        acc_o = T.alloc_fragment((WARPGROUP_M, self.config.head_dim_v), T.int32)
        weigh(powers, softmax.finalize(), last_p)
        T.clear(acc_o)
        v_stage = T.alloc_var(T.int32, self.v_state.consumer_wait())
        T.wgmma_gemm(last_p, values.tiles[v_stage], acc_o, transpose_B=True, clear_accum=True)
        mask = WindowMask(self.window, scoring.rows, half)
        T.wait_wgmma(0)
        values.release(v_stage)
        T.clear(acc_s)
        for key in self.operands.walk_back(work):
            k_stage = self.k_state.consumer_wait()
            for first in 0, half:
                part = slice(first, first + half)
                T.wgmma_gemm(q, keys.tiles[k_stage, part, :], acc_s, transpose_B=True, clear_accum=True)
                T.wait_wgmma(0)
                if first:
                    keys.release(k_stage)
                scoring.apply(acc_s, key + first, scores)
                if mask.is_needed(key + first):
                    mask.apply(scores, key + first)
                softmax.exponentiate(scores)
                weigh(scores, softmax.factor, p)
                if not first:
                    v_stage = self.v_state.consumer_wait()
                T.wgmma_gemm(p, values.tiles[v_stage, :, part], acc_o, transpose_B=True)
            T.wait_wgmma(0)
            values.release(v_stage)
        return acc_o

    @T.macro
    def store(self, work: Work, acc_o: T.RegisterTile, scale: T.Expr, epilogue: Epilogue, out: T.GlobalTensor) -> None:
        rounded = T.alloc_fragment(acc_o.shape, T.int32)  # int8 would be packed, only to be unpacked
        for i, j in T.Parallel(*acc_o.shape):
            rounded[i, j] = T.saturate_int8(T.float32(acc_o[i, j]) * scale)
        own = T.bounded(out, 1, work.q_start + work.q_span)
        token = work.q_start + work.first_row + self.index * WARPGROUP_M
        for group, columns in enumerate(self.config.groups(self.config.head_dim_v)):
            box = own[work.q_batch, token : token + WARPGROUP_M, work.head, group, 0 : columns.stop - columns.start]
            epilogue.store(self.index, rounded[:, columns], box)
