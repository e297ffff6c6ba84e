"""What a GEMM kernel is compiled for. Sizes are never part of it."""

import math
from typing import Literal, NamedTuple

import tilewright.language as T
from tilewright._kernels.common.activation import Activation
from tilewright._kernels.common.epilogue import PANEL_BYTES, panels
from tilewright._kernels.gemm.grouping import Grouping

SHARED_BYTES = 232448
BARRIER_BYTES = 512
MAX_STAGES = 16
TINY_M = 8
SPLIT_K_BYTES = 256  # the splits of k are multiples of this, so that every `block_k` cuts them alike
SCALE_BLOCK = 128  # the run of k that one scale of FP8 covers, and the columns of b that may share it
LINE_COLUMNS = 64  # of 16-bit values in a line of the cache
WIDTH_STEP = 16  # with swapped operands, a tile's width is a multiple of this

# Where b's scales differ along n: from block to block of 128 columns, or from column to column. Those of "epilogue"
# differ by column but not along k, so they are applied once, to the sums.
BScales = Literal["", "block", "column", "epilogue"]
Multicast = Literal["", "a", "b"]


def body_width(extent: int, k_major: bool) -> int:
    """The columns of an operand's tile that lie together in memory. Any others are its tail.

    A part of a line costs L2 a request, as a whole one does. So where k is not contiguous, neighbouring tiles take
    whole lines for their bodies, and share the lines behind those for their tails.
    """
    return extent if k_major or extent < LINE_COLUMNS else extent // LINE_COLUMNS * LINE_COLUMNS


def stage_width(extent: int, k_major: bool) -> int:
    """In shared memory, where a tail takes a whole panel."""
    body = body_width(extent, k_major)
    return extent if body == extent else body + LINE_COLUMNS


class Tiling(NamedTuple):
    """How the work is cut. No field changes a result's bits."""

    consumers: int  # warpgroups that multiply
    warpgroup_m: int  # the rows of each one's accumulator
    block_n: int
    block_k: int = 64
    multicast: Multicast = ""  # the operand that a cluster of two blocks loads once for both
    ping_pong: bool = False  # each consumer has whole tiles, and stores one while the other multiplies
    tiny_m: bool = False  # m is at most TINY_M: a stage holds only those rows of a, and so there are more stages
    cluster_split_k: bool = False  # the splits of k go to the blocks of a cluster, and not one after the other
    out_panels: int = 2  # of the epilogue's staging, for each consumer
    panel_rows: int = 64  # with swapped operands, the tokens in such a panel
    stream_k: bool = False  # a last wave that would leave the GPU part empty is shared out by steps of k

    @property
    def block_m(self) -> int:
        return self.warpgroup_m if self.ping_pong else self.warpgroup_m * self.consumers

    @property
    def loaded_m(self) -> int:
        return TINY_M if self.tiny_m else self.block_m

    @property
    def cluster_m(self) -> int:
        return 2 if self.multicast == "b" else 1

    @property
    def cluster_n(self) -> int:
        return 2 if self.multicast == "a" else 1


class Config(NamedTuple):
    grouping: Grouping
    dtype: str
    out_dtype: str
    a_k_major: bool
    b_k_major: bool
    add: str  # "" for none, "in place" to add to the output through TMA, "out" to read it, or another tensor's dtype
    add_in_pairs: bool  # neighbouring elements of that tensor can be read as one
    k_splits: int  # k is summed in this many parts, which are then added in order
    tiling: Tiling
    b_scales: BScales = ""  # "" for 16-bit operands
    gathers: Literal["", "a", "b"] = ""  # the operand whose rows in memory a table lists
    swap_ab: bool = False  # a holds the weights and b the tokens, and the result is stored transposed
    activation: Activation | None = None  # the weights are two matrices, whose products this joins
    keeps_preactivation: bool = False  # those two products are stored too

    @property
    def a_matrices(self) -> int:
        return 2 if self.activation and self.swap_ab else 1

    @property
    def is_scaled(self) -> bool:
        return bool(self.b_scales)

    @property
    def has_many_loaders(self) -> bool:
        """Whether the whole producer warpgroup fills the stages, and not one thread of it."""
        return bool(self.gathers) or (self.swap_ab and self.is_scaled)

    @property
    def operand_bytes(self) -> int:
        return T.dtype(self.dtype).bytes

    @property
    def loads_addend(self) -> bool:
        return self.add not in ("", "in place")

    def split_size(self, k: T.Int) -> T.Int:
        """Of all splits of k but the last."""
        unit = SPLIT_K_BYTES // self.operand_bytes
        return T.ceildiv(k, unit * self.k_splits) * unit

    @property
    def cluster(self) -> int:
        tiling = self.tiling
        return self.k_splits if tiling.cluster_split_k else tiling.cluster_m * tiling.cluster_n

    @property
    def serial_k_splits(self) -> int:
        """Those that one block sums, one after the other."""
        return 1 if self.tiling.cluster_split_k else self.k_splits

    @property
    def body_n(self) -> int:
        return body_width(self.tiling.block_n, self.b_k_major)

    @property
    def partials_shape(self) -> tuple[int, int, int]:
        """Under cluster split-K, the DSMEM buffer in which a block collects all splits of its share of the columns."""
        block_n = self.tiling.block_n
        owners = max(count for count in range(1, self.k_splits + 1) if block_n // 8 % count == 0)
        return self.k_splits, self.tiling.loaded_m, block_n // owners

    @property
    def scale_blocks(self) -> int:
        """The runs of k in a stage that have scales of their own. Each has its own partial accumulator."""
        return self.tiling.block_k // SCALE_BLOCK if self.is_scaled else 0

    @property
    def columns_per_scale(self) -> int:
        """The widest strips of a tile that never straddle two of b's scales, wherever the tile lies."""
        return 1 if self.b_scales == "column" else math.gcd(self.partial_n, SCALE_BLOCK)

    @property
    def b_scales_per_tile(self) -> int:
        return self.tiling.block_n // self.columns_per_scale if self.b_scales in ("block", "column") else 0

    @property
    def holds_all_scales(self) -> bool:
        """With scales by column, the registers have room for each element's, so promotion is one instruction."""
        return self.b_scales == "column" and self.tiling[:4] == (2, 64, 128, SCALE_BLOCK) and self.k_splits == 1

    @property
    def reads_scales_ahead(self) -> bool:
        """Two consumers must each promote within the other's `wgmma`s, so they have no time to wait for a load."""
        return (
            self.b_scales != "column"
            and self.tiling.consumers == 2
            and self.tiling.block_n >= 128
            and self.scale_blocks == 1
        )

    @property
    def partial_n(self) -> int:
        """The width of a partial accumulator. A wide tile takes two turns, since its sums leave too few registers."""
        block_n = self.tiling.block_n
        return block_n if block_n <= 192 else block_n // 2

    @property
    def stages(self) -> int:
        """As many as fit beside the epilogue's memory and the barriers."""
        tiling = self.tiling
        if tiling.cluster_split_k:
            epilogue_bytes = 4 * math.prod(self.partials_shape)
        else:
            epilogue_bytes = tiling.consumers * tiling.out_panels * tiling.panel_rows * PANEL_BYTES
        b_rows = stage_width(tiling.block_n, self.b_k_major)
        stage_bytes = (self.a_matrices * tiling.loaded_m + b_rows) * tiling.block_k * self.operand_bytes
        a_scales = 4 if self.swap_ab else tiling.loaded_m
        stage_bytes += 4 * self.scale_blocks * (a_scales + self.b_scales_per_tile)
        return min((SHARED_BYTES - epilogue_bytes - BARRIER_BYTES) // stage_bytes, MAX_STAGES)

    @property
    def staged_panels(self) -> int:
        """The tiling's `out_panels`, and as many more as cost no stage, up to a whole tile's."""
        tiling = self.tiling
        whole = tiling.warpgroup_m // 64 * len(list(panels(tiling.block_n, self.out_dtype)))
        more = range(tiling.out_panels, whole + 1)
        fitting = (x for x in more if self._replace(tiling=tiling._replace(out_panels=x)).stages == self.stages)
        return max(fitting, default=tiling.out_panels)

    @property
    def accumulator_registers(self) -> int:
        accumulators = 2 if self.serial_k_splits > 1 else self.a_matrices
        partials = self.scale_blocks * 64 * self.partial_n
        return (accumulators * self.tiling.warpgroup_m * self.tiling.block_n + partials) // 128
