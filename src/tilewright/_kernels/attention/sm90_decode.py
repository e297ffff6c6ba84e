"""The schedule for a few queries to each of a few sequences, where the time to start and to end counts.

As a rule, the queries that share a key head fit one tile. So a block needs no queue of work: it takes one split of one
tile's keys. Two blocks fit a multiprocessor, and one's loads hide the other's start and end.
"""

from collections.abc import Iterable

import tilewright.language as T
from tilewright._kernels.attention.arguments import Arguments, Operands
from tilewright._kernels.attention.combine import combine_tile
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.decode_plan import DecodePlan
from tilewright._kernels.attention.epilogue import Output
from tilewright._kernels.attention.kv_tiles import KVTiles
from tilewright._kernels.attention.paged_kv import Loader, RowLoader, TmaLoader, TmaPageLoader
from tilewright._kernels.attention.partials import tile_scales
from tilewright._kernels.attention.score_mod import TileScores
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows
from tilewright._kernels.attention.split_kv import is_last_split
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.combine import WHOLE
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import is_given
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.common.softmax import OnlineSoftmax
from tilewright._kernels.common.tables import prefetch_table
from tilewright._kernels.common.tma import tile_width

_EVEN_REGISTERS, _LENT_REGISTERS = 128, 72
_WIDEST_GEMM = 128  # ptxas wants any one wgmma to fit the even budget


def decode_kernel(config: Config) -> T.Program:
    @T.prim_func
    def attention(arguments: Arguments.parameters(config), places: T.int32) -> None:
        operands, sequences = arguments.operands, arguments.sequences
        with T.Kernel(sequences.kv_heads, places, threads=256):
            T.annotate_min_blocks_per_sm(2)
            q_tile = T.alloc_shared((WARPGROUP_M, tile_width(config.block_k, config.dtype)), config.dtype)
            kv = KVTiles(config, operands.k, operands.v, 128 if config.gathers_kv else 1)
            output = Output(config, arguments.results, arguments.scratch)
            plan, planned = DecodePlan(config, sequences), T.alloc_named_barrier(256)
            arrivals = T.alloc_shared(1, T.int32)

            with T.ws(0, auto_sync=False):
                T.dec_max_nreg(_EVEN_REGISTERS - _LENT_REGISTERS)
                if operands.pages is not None and T.thread_in_role() < 32:
                    prefetch_table(operands.pages.page_table, T.get_block_binding(1))
                T.sync_threads(planned)
                _produce(config, plan, operands, kv)

            with T.ws(1, auto_sync=False):
                plan.make()
                T.sync_threads(planned)
                T.inc_max_nreg(_EVEN_REGISTERS + _LENT_REGISTERS)
                if T.thread_in_role() < 32:
                    arguments.scratch.partials.record(plan.work.partial, plan.words)
                states = kv.keys.state(), kv.values.state()
                for work in plan.tiles():
                    rows = Rows(work, sequences.by_group, 0)
                    _load_queries(config, operands.q, rows, q_tile)
                    scores = TileScores(arguments.scoring, sequences.window, rows, config.block_n)
                    softmax = OnlineSoftmax(scores.softmax_scale, WARPGROUP_M, config.dtype)
                    acc_o = _attend(config, work, q_tile, kv, states, scores, softmax)
                    rows = Rows(plan.from_row(work.first_row), sequences.by_group, 0)
                    output.write(0, rows, softmax, acc_o, scores.out_scale)
                    if is_given(arguments.scratch.counters) and T.uniform(plan.work.splits) > 1:
                        _combine_if_last(arguments, rows, tile_scales(softmax, scores.out_scale), arrivals)

    return attention


@T.macro
def _attend(
    config: Config,
    work: Work,
    q: T.SharedTile,
    kv: KVTiles,
    states: tuple[PipelineState, PipelineState],
    scores: TileScores,
    softmax: OnlineSoftmax,
) -> T.RegisterTile:
    """Returns the sums of weighted values. Memory is slower than this loop, so it overlaps nothing."""
    k_state, v_state = states
    acc_s = T.alloc_fragment((WARPGROUP_M, config.block_n), T.float32)
    p = T.alloc_fragment((WARPGROUP_M, config.block_n), config.dtype)
    acc_o = T.alloc_fragment((WARPGROUP_M, config.head_dim_v), T.float32)
    T.clear(acc_s)
    T.clear(acc_o)
    softmax.begin()
    for key in _blocks(config, work):
        stage = k_state.consumer_wait()
        k = kv.keys.tiles[stage, :, : config.block_k]
        T.wgmma_gemm(q[:, : config.block_k], k, acc_s, transpose_B=True, clear_accum=True)
        T.wait_wgmma(0)
        kv.keys.release(stage)

        scores.apply(acc_s, key)
        softmax.find_max(acc_s)
        softmax.rescale(acc_s, acc_o)
        softmax.exponentiate(acc_s, p)

        stage = v_state.consumer_wait()
        for first in T.static_range(0, config.head_dim_v, _WIDEST_GEMM):
            columns = slice(first, min(first + _WIDEST_GEMM, config.head_dim_v))
            T.wgmma_gemm(p, kv.values.tiles[stage, :, columns], acc_o[:, columns])
        T.wait_wgmma(0)
        kv.values.release(stage)
    softmax.finalize()
    return acc_o


@T.macro
def _combine_if_last(arguments: Arguments, rows: Rows, scales: dict[int, T.Expr], arrivals: T.SharedTile) -> None:
    """Where the partial results are small, this is sooner done than a second kernel has started."""
    counters, _, partials, _ = arguments.scratch
    assert partials is not None
    if is_last_split(counters, rows.work.first_partial, rows.work.splits, arrivals, 0):
        combine_tile(arguments.results, partials, rows, WHOLE, scales.__getitem__)


@T.macro
def _load_queries(config: Config, q: T.GlobalTensor, rows: Rows, tile: T.SharedTile) -> None:
    """Rows that do not count arrive as zeros."""
    work = rows.work
    tokens, heads = T.alloc_fragment(WARPGROUP_M, T.int32), T.alloc_fragment(WARPGROUP_M, T.int32)
    for i in T.Parallel(WARPGROUP_M):
        tokens[i], heads[i] = work.q_start + rows.token(i), rows.head(i)
    own = T.bounded(q, 1, work.q_start + work.q_length)
    T.sync_threads()
    T.async_copy(T.gather(own[work.q_batch, :, :, : config.block_k], tokens, heads), tile[:, : config.block_k])
    T.ptx_wait_group(0)
    T.fence_proxy_async()
    T.sync_threads()


def _blocks(config: Config, work: Work) -> Iterable[T.Expr]:
    stride = T.uniform(work.splits) * config.block_n
    return T.serial(T.uniform(work.highest_key), T.uniform(work.lowest_key) - 1, -positive(stride), unroll=False)


@T.macro
def _produce(config: Config, plan: DecodePlan, operands: Operands, kv: KVTiles) -> None:
    """Pages take many instructions. So keys and values each have a warp, or for small pages all four."""
    if config.gathers_kv:
        rows = range(config.block_n)
        _load(RowLoader(config, kv.sources, operands.pages, rows, rows_at_once=min(len(rows), 64)), plan)
    else:
        kind = TmaPageLoader if config.loader == "tma_pages" else TmaLoader
        for warp, source in enumerate(kv.sources):
            if T.thread_in_role() // 32 == warp:
                _load(kind(config, [source], operands.pages, operands.evict_first), plan)


@T.macro
def _load(loader: Loader, plan: DecodePlan) -> None:
    for work in plan.tiles():
        loader.look_up(work, natural(work.highest_key))
        for key in _blocks(loader.config, work):
            loader.load(work, natural(key), natural(T.max(key - work.splits * loader.config.block_n, 0)))
