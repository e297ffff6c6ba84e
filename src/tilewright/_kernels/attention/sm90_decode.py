"""The schedule for a few queries to each of a few sequences, where the time to start and to end counts.

All the queries that share a key head fit one tile. So a block needs no scheduler: its place in the grid names a tile,
and a split of that tile's keys. Two blocks fit a multiprocessor, and one's loads hide the other's start and end.
"""

from collections.abc import Iterable

import tilewright.language as T
from tilewright._kernels.attention.arguments import Arguments, Operands
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.epilogue import Output
from tilewright._kernels.attention.kv_tiles import KVTiles
from tilewright._kernels.attention.paged_kv import Loader, RowLoader, TmaLoader, TmaPageLoader
from tilewright._kernels.attention.score_mod import TileScores
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows, Sequences, block_range
from tilewright._kernels.attention.work import Work
from tilewright._kernels.common.softmax import OnlineSoftmax
from tilewright._kernels.common.tma import tile_width

_EVEN_REGISTERS, _LENT_REGISTERS = 128, 72
_WIDEST_GEMM = 128  # ptxas wants any one wgmma to fit the even budget


def decode_kernel(config: Config) -> T.Program:
    @T.prim_func
    def attention(arguments: Arguments.parameters(config), splits: T.int32) -> None:
        operands, sequences = arguments.operands, arguments.sequences
        with T.Kernel(splits, sequences.kv_heads, sequences.batch, threads=256):
            T.annotate_min_blocks_per_sm(2)
            q_tile = T.alloc_shared((WARPGROUP_M, tile_width(config.block_k, config.dtype)), config.dtype)
            kv = KVTiles(config, operands.k, operands.v, 128 if config.gathers_kv else 1)
            output, registers_returned = (
                Output(config, arguments.results, arguments.scratch),
                T.alloc_named_barrier(256),
            )
            assert output.split_kv is not None
            work = _own_work(config, sequences)
            has_keys, stride = T.get_block_binding(0) < work.splits, T.assume_within(splits, 1) * config.block_n
            rows = Rows(work, sequences.by_group, 0)
            scores = TileScores(arguments.scoring, sequences.window, rows, config.block_n)

            with T.ws(0, auto_sync=False):
                T.dec_max_nreg(_EVEN_REGISTERS - _LENT_REGISTERS)
                if T.uniform(T.int32(has_keys)) != 0:
                    _produce(config, work, stride, operands, kv)
                T.sync_threads(registers_returned)
                T.inc_max_nreg(_EVEN_REGISTERS)

            with T.ws(1, auto_sync=False):
                T.inc_max_nreg(_EVEN_REGISTERS + _LENT_REGISTERS)
                _start_queries(config, operands.q, rows, q_tile)
                T.ptx_wait_group(0)
                T.fence_proxy_async()
                T.sync_threads()
                if T.uniform(T.int32(has_keys)) != 0:
                    softmax = OnlineSoftmax(scores.softmax_scale, WARPGROUP_M, config.dtype)
                    acc_o = _attend(config, work, stride, q_tile, kv, scores, softmax)
                    if T.uniform(work.splits) == 1:
                        output.store(0, rows, softmax, acc_o, scores.out_scale)
                    else:
                        output.split_kv.store(0, rows, softmax, acc_o)
                T.dec_max_nreg(_EVEN_REGISTERS)
                T.named_barrier_arrive(registers_returned)

            if has_keys and work.splits > 1 and output.split_kv.is_last(0, work):
                with T.replicated(0, 1, auto_sync=False) as group:
                    output.combine_by_rows(output.split_kv, rows, scores.softmax_scale, scores.out_scale, group, 2)

    return attention


@T.macro
def _attend(
    config: Config, work: Work, stride: T.Expr, q: T.SharedTile, kv: KVTiles, scores: TileScores, softmax: OnlineSoftmax
) -> T.RegisterTile:
    """Returns the sums of weighted values. Memory is slower than this loop, so it overlaps nothing."""
    k_state, v_state = kv.keys.state(), kv.values.state()
    acc_s = T.alloc_fragment((WARPGROUP_M, config.block_n), T.float32)
    p = T.alloc_fragment((WARPGROUP_M, config.block_n), config.dtype)
    acc_o = T.alloc_fragment((WARPGROUP_M, config.head_dim_v), T.float32)
    T.clear(acc_s)
    T.clear(acc_o)
    softmax.begin()
    for key in _blocks(work, stride):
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
def _own_work(config: Config, sequences: Sequences) -> Work:
    """A tile's splits take its blocks of keys in turns, so that together they read memory in order.

    A tile has no more splits than blocks of keys. If it sees no key, it meets one block of an empty sequence.
    """
    split, kv_head, sequence = [T.get_block_binding(axis) for axis in T.static_range(3)]
    splits, tile = T.get_grid_extent(0), sequence * T.get_grid_extent(1) + kv_head
    queries, keys = sequences.queries(sequence), sequences.keys(sequence)
    first_seen, end_seen = sequences.seen_keys(queries, keys, 0, queries.span - 1)
    low, high = block_range(first_seen, end_seen, config.block_n)
    return Work(
        sequence, kv_head * sequences.group, kv_head, *queries, keys.batch, keys.start,
        k_length=keys.length if high > low else 0, first_row=0, first_seen=first_seen,
        lowest_key=low * config.block_n, highest_key=T.max(high - 1 - split, low) * config.block_n,
        splits=T.clamp(high - low, 1, splits), first_partial=tile * splits, partial=tile * splits + split,
    )  # fmt: skip


@T.macro
def _start_queries(config: Config, q: T.GlobalTensor, rows: Rows, tile: T.SharedTile) -> None:
    """Rows that do not count arrive as zeros."""
    work = rows.work
    tokens, heads = T.alloc_fragment(WARPGROUP_M, T.int32), T.alloc_fragment(WARPGROUP_M, T.int32)
    for i in T.Parallel(WARPGROUP_M):
        tokens[i], heads[i] = work.q_start + rows.token(i), rows.head(i)
    own = T.bounded(q, 1, work.q_start + work.q_length)
    T.async_copy(T.gather(own[work.q_batch, :, :, : config.block_k], tokens, heads), tile[:, : config.block_k])


def _blocks(work: Work, stride: T.Expr) -> Iterable[T.Expr]:
    return T.serial(T.uniform(work.highest_key), T.uniform(work.lowest_key) - 1, -stride, unroll=False)


@T.macro
def _produce(config: Config, work: Work, stride: T.Expr, operands: Operands, kv: KVTiles) -> None:
    """Pages take many instructions. So keys and values each have a warp, or for small pages all four."""
    if config.gathers_kv:
        rows = range(config.block_n)
        _load(RowLoader(config, kv.sources, operands.pages, rows, rows_at_once=min(len(rows), 64)), work, stride)
    else:
        kind = TmaPageLoader if config.loader == "tma_pages" else TmaLoader
        for warp, source in enumerate(kv.sources):
            if T.thread_in_role() // 32 == warp:
                _load(kind(config, [source], operands.pages, operands.evict_first), work, stride)


@T.macro
def _load(loader: Loader, work: Work, stride: T.Expr) -> None:
    loader.look_up(work, T.assume_within(work.highest_key, 0))
    for key in _blocks(work, stride):
        loader.load(work, T.assume_within(key, 0), T.assume_within(T.max(key - stride, 0), 0))
