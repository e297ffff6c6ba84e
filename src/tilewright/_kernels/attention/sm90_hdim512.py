"""Heads wider than 256, whose output would not fit in a warpgroup's registers.

Two blocks of a cluster each take half of the columns of q, k and v. So each finds half of the sum in every score, and
they swap these halves through distributed shared memory. Nothing is loaded or multiplied twice.
"""

import tilewright.language as T
from tilewright._kernels.attention.arguments import Arguments
from tilewright._kernels.attention.block import Block
from tilewright._kernels.attention.config import STRIP, Config
from tilewright._kernels.attention.consumer import Consumer, Tile
from tilewright._kernels.attention.producer import schedule_parameters
from tilewright._kernels.attention.seqlen import WARPGROUP_M


def wide_head_kernel(config: Config) -> T.Program:
    @T.prim_func
    def attention(arguments: Arguments.parameters(config), schedule: schedule_parameters(config)) -> None:
        with T.ClusterKernel(2 * schedule.workers, cluster_dims=2, threads=128 * (1 + config.consumers)):
            block = Block(config, arguments, schedule)
            assert block.output.epilogue is not None
            exchange = Exchange(config, block.output.epilogue.staging)
            with T.ws(0, auto_sync=False):
                block.producer.run()
            with T.replicated(*range(1, 1 + config.consumers), auto_sync=False) as index:
                if config.consumers > 1:
                    T.inc_max_nreg(config.registers.consumer)
                HalfHeadConsumer(block, index, exchange).run()

    return attention


class Exchange:
    """Each consumer has a buffer, which its twin in the other block fills when invited to."""

    @T.macro
    def __init__(self, config: Config, staging: T.SharedTile) -> None:
        """The buffers lie over the output's `staging`, which is its owner's until the owner invites."""
        self.config, self.strips = config, config.block_n // STRIP
        self.buffers = T.overlay(staging, (config.consumers * self.strips, WARPGROUP_M, STRIP), T.float32, swizzle=0)
        self.invited = T.alloc_barrier([4] * config.consumers)
        self.filled = T.alloc_barrier([1] * config.consumers)
        self.phase = T.alloc_var(T.int32)

    @T.macro
    def invite(self, consumer: T.Int) -> None:
        T.fence_proxy_async()  # the twin's stores must not overtake this warp's loads from the buffer
        T.sync_warp()
        if T.elect():
            T.mbarrier_arrive_expect_tx(self.filled[consumer], WARPGROUP_M * self.config.block_n * 4)
        if T.shuffle_elect(32):
            T.mbarrier_arrive(self.invited[consumer], 1 - T.block_rank_in_cluster())
        T.sync_warp()

    @T.macro
    def send(self, consumer: T.Int, acc_s: T.RegisterTile) -> None:
        twins = T.remote(self.buffers, 1 - T.block_rank_in_cluster(), barrier=self.filled[consumer])
        T.mbarrier_wait_parity(self.invited[consumer], self.phase)
        for strip in T.static_range(self.strips):
            T.copy(acc_s[:, strip * STRIP : (strip + 1) * STRIP], twins[consumer * self.strips + strip])

    @T.macro
    def receive(self, consumer: T.Int, acc_s: T.RegisterTile) -> None:
        """Adds the twin's half to the scores. Both then hold the same bits."""
        T.mbarrier_wait_parity(self.filled[consumer], self.phase)
        self.phase ^= 1
        for strip in T.static_range(self.strips):
            for i, j in T.Parallel(WARPGROUP_M, STRIP):
                acc_s[i, strip * STRIP + j] += self.buffers[consumer * self.strips + strip, i, j]


class HalfHeadConsumer(Consumer):
    def __init__(self, block: Block, index: T.Expr, exchange: Exchange) -> None:
        super().__init__(block, index)
        self.exchange = exchange

    @T.macro
    def attend(self, tile: Tile) -> T.Bool:
        key, exchange, index = T.alloc_var(T.int32, tile.highest), self.exchange, self.index
        self.block.output.finish()
        exchange.invite(index)
        exchange.send(index, self.acc_s)
        while True:
            exchange.receive(index, self.acc_s)
            tile.softmax.glance(self.acc_s)
            self.softmax(tile, key)  # P = exp(S - row_max)
            if key == tile.lowest:
                break

            key -= self.config.block_n
            tile.go_to(key)
            v_stage = self.v_state.consumer_wait()
            self.k_stage = self.k_state.consumer_wait()
            exchange.invite(index)
            with self.ping_pong.turn(index, tile.takes_turns):
                self.start_qk()  # first, so that the next block's scores travel during O += P V
                self.start_pv(tile, v_stage)
            T.wait_wgmma(1)
            self.keys.release(self.k_stage)
            exchange.send(index, self.acc_s)
            self.release_queries(tile, key)
            T.wait_wgmma(0)
            self.values.release(v_stage)

        has_next = self.last_turn(tile)
        if self.config.consumers == 1 and not self.config.pack_gqa:
            T.sync_threads()  # the output leaves through the buffer, and no turn has said that all warps have read that
        self.store(tile)
        return has_next
