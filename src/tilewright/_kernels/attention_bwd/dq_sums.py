"""dQ is a sum over tiles of keys, which different blocks hold. TMA adds their terms in global memory, in float32.

A step's term is transposed, and lies as the registers hold it: slab after slab, in strips of some queries,
with a thread's four values side by side.
"""

import tilewright.language as T
from tilewright._kernels.attention.block_lists import BlockLists
from tilewright._kernels.attention.work import WorkQueue
from tilewright._kernels.attention_bwd.config import LINE, SLAB, STRIP, Config
from tilewright._kernels.attention_bwd.scheduler import Schedule, prior_turn, steps
from tilewright._kernels.common.integers import natural
from tilewright._kernels.common.parameters import Parameter

WRITERS = 3  # warps that take the steps in turn, since an ordered addition lasts longer than a step


def sums_parameter() -> Parameter:
    """[heads, blocks of queries, lines, LINE]"""
    return T.Tensor((*T.dynamic("sums_heads, sums_blocks, sums_lines"), LINE), T.float32)


def place_in_sums(block_m: int, slab: T.Int, column: T.Expr, query: T.Expr) -> tuple[T.Expr, T.Expr]:
    """An element's line, and its place there. `column` is within the slab."""
    rows, strip = LINE // STRIP, slab * (block_m // STRIP) + query // STRIP
    thread = column % rows // 16 * 32 + column % 8 * 4 + query % STRIP // 2
    return strip * (SLAB // rows) + column // rows, 4 * thread + column // 8 % 2 * 2 + query % 2


@T.macro
def wait_for_turn(turns: T.GlobalTensor, place: tuple[T.Int, ...], turn: T.Int) -> None:
    """Run by a whole warp: behind one lane's loop, ptxas would keep nothing in uniform registers."""
    while T.warp_any(T.atomic_load(turns[place]) < turn):
        pass
    T.fence_proxy_async(global_memory=True)


@T.macro
def pass_turn(turns: T.GlobalTensor, place: tuple[T.Int, ...], turn: T.Int) -> None:
    """The additions must have landed."""
    T.fence_proxy_async(global_memory=True)
    T.atomic_max(turns[place], turn + 1, "release")


class DqSums:
    @T.macro
    def __init__(self, config: Config, sums: T.GlobalTensor, turns: T.GlobalTensor, first_column: T.Int) -> None:
        """`turns[head, block]` starts as zero, and counts the tiles of keys up to the last that has added."""
        self.config, self.sums, self.turns = config, sums, turns
        self.first_line = first_column * config.block_m // LINE
        self.staging = T.alloc_shared((config.dq_lines, LINE), T.float32, swizzle=0)
        self.full = T.alloc_named_barrier(128 * config.consumers // config.dq_pieces + 32, config.dq_pieces * WRITERS)
        self.empty = T.alloc_barrier([1] * config.dq_pieces)

    @T.macro
    def acquire(self, count: T.Int, piece: T.Int) -> None:
        T.mbarrier_wait_parity(self.empty[piece], natural(count) % 2 ^ 1)

    @T.macro
    def stage(self, acc_dq: T.RegisterTile, slab: T.Int, first_query: T.Int) -> None:
        for i, j in T.Parallel(*acc_dq.shape):
            line, place = place_in_sums(self.config.block_m, slab, i, first_query + j)
            self.staging[line, place] = acc_dq[i, j]

    @T.macro
    def publish(self, count: T.Int, piece: T.Int) -> None:
        """The writer fences, since a consumer would have to wait for its stores."""
        T.named_barrier_arrive(self.full[piece * WRITERS + natural(count) % WRITERS])

    @T.macro
    def write(self, own: int, queue: WorkQueue, schedule: Schedule, lists: BlockLists | None, waits: T.Bool) -> None:
        """Run by a writer's warp. In order, a block's first term is stored, so nobody need clear the sums."""
        writer = T.alloc_var(T.int32)
        for _, tile in queue.follow():
            for step in steps(tile, schedule, lists):
                if writer == own:
                    place, turn = (step.head(), tile.q_block + step.m()), tile.first_key // self.config.block_n
                    prior = prior_turn(tile, step, lists, self.config.block_n) if schedule.is_ordered else 1
                    if waits and prior > 0:
                        wait_for_turn(self.turns, place, prior)
                    for piece in T.static_range(self.config.dq_pieces):
                        T.sync_threads(self.full[piece * WRITERS + own])
                        self._add(place, piece, is_first=prior == 0)
                    if schedule.is_ordered and T.shuffle_elect(32):
                        T.tma_store_wait(read=False)
                        pass_turn(self.turns, place, turn)
                    T.sync_warp()
                writer = 0 if writer == WRITERS - 1 else writer + 1

    @T.macro
    def _add(self, place: tuple[T.Int, T.Int], piece: int, is_first: T.Bool) -> None:
        (head, block), lines = place, self.config.dq_lines // self.config.dq_pieces
        source, first = self.staging[piece * lines : (piece + 1) * lines, :], self.first_line + piece * lines
        T.fence_proxy_async()
        if T.shuffle_elect(32):
            if is_first:
                T.tma_store(source, self.sums[head, block, first : first + lines, :])
            else:
                T.tma_store(source, self.sums[head, block, first : first + lines, :], add=True)
            T.tma_store_wait()
            T.mbarrier_arrive(self.empty[piece])
        T.sync_warp()
