"""A consumer's share of what a step adds to dQ: dQ' = K' dS, over the keys of all consumers."""

import tilewright.language as T
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.attention_bwd.block import Block
from tilewright._kernels.attention_bwd.config import SLAB, whole_slabs
from tilewright._kernels.common.integers import natural
from tilewright._kernels.common.pipeline import PipelineState


class DqTerms:
    """Each step's dS is shared, multiplied and staged, in this order. A `count` is of the block's steps before it."""

    @T.macro
    def __init__(self, block: Block, consumer: T.Expr) -> None:
        self.block, self.config, self.consumer = block, block.config, consumer
        self.waits_at_once = self.config.dq_place == "before_dk"  # then a named barrier is quicker
        self.shares = self.config.ds_shape[0]

    @T.macro
    def begin_tile(self) -> None:
        """Allots this consumer's parts, each with its slab and its first query."""
        config, slabs = self.config, whole_slabs(self.config.dk_columns) // SLAB
        by_slabs = self.shares == 1
        count = slabs // config.consumers if by_slabs else slabs
        width = config.block_m if by_slabs else config.block_m // config.consumers
        corners: list[tuple[T.Int, T.Int]] = [
            (self.consumer * count + part, 0) if by_slabs else (part, self.consumer * width)
            for part in T.static_range(count)
        ]
        self.parts = [(T.alloc_fragment((SLAB, width), T.float32), slab, first) for slab, first in corners]

    def _tile(self, count: T.Int, share: T.Int) -> T.Int:
        return natural(count) % self.config.ds_stages * self.shares + share

    @T.macro
    def share(self, ds: T.RegisterTile, count: T.Int) -> None:
        shared, slot = self.block.ds, PipelineState(self.block.ds_pipeline, count).producer_acquire()
        width, first_key = self.config.block_m // self.shares, self.consumer * WARPGROUP_M
        for part in T.static_range(self.shares):
            target = shared[self._tile(count, part), first_key : first_key + WARPGROUP_M, :width]
            T.copy(ds[:, part * width : (part + 1) * width], target)
        if not self.waits_at_once:
            T.sync_warp()
            if T.shuffle_elect(32):
                T.mbarrier_arrive(slot.full)
            T.sync_warp()

    @T.macro
    def start(self, keys: T.Region, count: T.Int) -> None:
        if self.waits_at_once:
            T.sync_threads(self.block.ds_barrier[0])
        else:
            PipelineState(self.block.ds_pipeline, count).consumer_wait()
        T.fence_proxy_async()  # for all consumers' dS: behind the stores themselves, it would wait for them
        ds = self.block.ds[self._tile(count, 0 if self.shares == 1 else self.consumer)]
        for acc_dq, slab, _ in self.parts:
            column = self.block.first_column + slab * SLAB
            T.wgmma_gemm(
                keys[:, column : column + SLAB], ds[:, : acc_dq.shape[1]], acc_dq, transpose_A=True, clear_accum=True
            )

    @T.macro
    def stage(self, count: T.Int) -> None:
        """The GEMMs must be done."""
        self.block.ds_pipeline.release_by_warp(natural(count) % self.config.ds_stages)
        piece = self.consumer if self.config.dq_pieces > 1 else 0
        self.block.dq.acquire(count, piece)
        for part in self.parts:
            self.block.dq.stage(*part)
        self.block.dq.publish(count, piece)
