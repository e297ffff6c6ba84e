"""A consumer's share of what a step adds to dQ: dQ' = K' dS, over the keys of all consumers."""

import tilewright.language as T
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.attention_bwd.block import Block
from tilewright._kernels.attention_bwd.config import SLAB, whole_slabs
from tilewright._kernels.common.pipeline import PipelineState


class DqTerms:
    """Each step's dS is shared, multiplied and staged, in this order."""

    @T.macro
    def __init__(self, block: Block, consumer: T.Expr) -> None:
        self.block, self.config, self.consumer = block, block.config, consumer
        self.writing, self.reading = PipelineState(block.ds_pipeline), PipelineState(block.ds_pipeline)
        self.waits_at_once = self.config.dq_place == "before_dk"  # then a named barrier is quicker

    @T.macro
    def begin_tile(self) -> None:
        """Allots this consumer's parts, each with its slab and its first query."""
        config, slabs = self.config, whole_slabs(self.config.dk_columns) // SLAB
        by_slabs = self.block.ds.shape[0] == 1
        count = slabs // config.consumers if by_slabs else slabs
        width = config.block_m if by_slabs else config.block_m // config.consumers
        corners: list[tuple[T.Int, T.Int]] = [
            (self.consumer * count + part, 0) if by_slabs else (part, self.consumer * width)
            for part in T.static_range(count)
        ]
        self.parts = [(T.alloc_fragment((SLAB, width), T.float32), slab, first) for slab, first in corners]

    @T.macro
    def share(self, ds: T.RegisterTile) -> None:
        shared, slot = self.block.ds, self.writing.producer_acquire()
        width, first_key = self.config.block_m // shared.shape[0], self.consumer * WARPGROUP_M
        for part in T.static_range(shared.shape[0]):
            T.copy(ds[:, part * width : (part + 1) * width], shared[part, first_key : first_key + WARPGROUP_M, :width])
        T.fence_proxy_async()
        if not self.waits_at_once:
            T.sync_warp()
            if T.shuffle_elect(32):
                T.mbarrier_arrive(slot.full)
            T.sync_warp()

    @T.macro
    def start(self, keys: T.Region) -> None:
        if self.waits_at_once:
            T.sync_threads(self.block.ds_barrier[0])
        else:
            self.reading.consumer_wait()
        ds = self.block.ds[0 if self.block.ds.shape[0] == 1 else self.consumer]
        for acc_dq, slab, _ in self.parts:
            column = self.block.first_column + slab * SLAB
            T.wgmma_gemm(
                keys[:, column : column + SLAB], ds[:, : acc_dq.shape[1]], acc_dq, transpose_A=True, clear_accum=True
            )

    @T.macro
    def stage(self) -> None:
        """The GEMMs must be done."""
        self.block.ds_pipeline.release_by_warp(0)
        self.block.dq.acquire()
        for part in self.parts:
            self.block.dq.stage(*part)
        self.block.dq.publish()
