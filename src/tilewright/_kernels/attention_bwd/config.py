"""What one compiled backward kernel is fixed to."""

import math
from dataclasses import dataclass, field
from typing import Literal

import tilewright.language as T
from tilewright._kernels.attention.score_mod import Functions
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Tables
from tilewright._kernels.common.epilogue import PANEL_BYTES
from tilewright._kernels.common.pipeline import Registers

SLAB = 64  # columns of a head: a panel of a shared tile, and the height of a wgmma for dQ transposed
STRIP = 8  # queries that lie side by side in dQ's sums, so that a warp stores whole lines of its registers
LINE = 256  # floats in a row of those sums, which is the widest that TMA moves
MOST_COLUMNS = 320  # of dK and dV together, that a consumer's registers hold beside a step's scores

# Where dQ's GEMM stands. It needs every consumer's dS. Before dK, its way to shared memory is hidden. After dK, the
# wait for the other consumer is. A step late, both are, but the queries' stage is held longer.
DqPlace = Literal["before_dk", "after_dk", "next_step"]

# What the consumers do in turns, so that one's arithmetic runs under the other's GEMMs. It needs dQ a step late.
Turn = Literal["none", "scores", "softmax"]

_SMALL_THINGS = 1024  # barriers and the work queue


def whole_slabs(columns: int) -> int:
    return int(T.ceildiv(columns, SLAB) * SLAB)


@dataclass(frozen=True, kw_only=True)
class Config:
    dtype: str
    head_dim: int  # smaller heads are filled with zeros
    head_dim_v: int
    dk_columns: int  # how many columns of dK, and of dQ, this launch finds. A wide head takes several launches.
    dv_columns: int
    consumers: int  # warpgroups, each with its own keys
    block_m: int  # queries in a step
    q_stages: int = 2
    do_stages: int = 1
    kv_stages: int = 1
    out_stages: int = 0  # panels for each consumer, on dK's and dV's way. With 0 they go through the values' tile.
    splits_heads: bool = False  # several blocks add to one tile of dK and dV, in float32
    tables: Tables = "none"
    functions: Functions = field(default_factory=Functions)
    turn: Turn = "none"

    @property
    def block_n(self) -> int:
        return WARPGROUP_M * self.consumers

    @property
    def is_partial(self) -> bool:
        """Whether other launches find other columns of the same gradient."""
        return 0 < self.dk_columns < self.head_dim or 0 < self.dv_columns < self.head_dim_v

    @property
    def dq_place(self) -> DqPlace:
        if self.turn != "none":
            return "next_step"
        return "after_dk" if max(self.head_dim, self.head_dim_v) <= SLAB else "before_dk"

    @property
    def registers(self) -> Registers:
        """The producer spills in what 240 for each consumer leave it."""
        has_room = self._tile_registers <= 208 and self.functions == Functions() and not self.splits_heads
        return Registers.split(2, 232 if has_room else 240)

    @property
    def _tile_registers(self) -> int:
        """Of dK, dV, S, dP and P."""
        return (self.dk_columns + self.dv_columns) // 2 + self.block_m * 5 // 4

    @property
    def starts_dv_early(self) -> bool:
        """Under dS's arithmetic. Where registers are short, `reads_lse_early` gains more with them."""
        return self.dv_columns > 0 and (self._tile_registers <= 208 or not self.reads_lse_early)

    @property
    def rounds_p_late(self) -> bool:
        """Together with dS, if that takes the same weights. Until then the log-sum-exps have its registers."""
        has_own_weights = self.functions.dropout or bool(self.functions.score_mods)
        return self.dk_columns > 0 and not (self.starts_dv_early or has_own_weights)

    @property
    def reads_lse_early(self) -> bool:
        """Under the GEMM of S, where the registers allow it."""
        return self.block_m <= 80

    @property
    def dkv_dtype(self) -> str:
        return "float32" if self.splits_heads else self.dtype

    @property
    def ds_stages(self) -> int:
        """With one, the consumers would have to keep in step."""
        return 1 if self.turn == "none" else 2

    @property
    def ds_shape(self) -> tuple[int, int, int]:
        """The consumers take equal shares of dQ's slabs, or else of its queries: then dS has a tile for each share."""
        shares = self.consumers if whole_slabs(self.dk_columns) // SLAB % self.consumers else 1
        return shares, self.block_n, int(T.ceildiv(self.block_m // shares, 16) * 16)

    @property
    def dq_lines(self) -> int:
        """That one step adds to."""
        return whole_slabs(self.dk_columns) * self.block_m // LINE

    @property
    def dq_pieces(self) -> int:
        """Where each consumer's share of those lines is one run, it goes out alone, and they need not keep in step."""
        return self.consumers if self.ds_shape[0] == 1 or self.dk_columns <= SLAB else 1

    @property
    def shared_bytes(self) -> int:
        """At most."""
        k_bytes, v_bytes = 2 * whole_slabs(self.head_dim), 2 * whole_slabs(self.head_dim_v)
        total = _SMALL_THINGS + self.out_stages * self.block_n * PANEL_BYTES + self.kv_stages * self.block_n * k_bytes
        total += self.block_m * (self.q_stages * (k_bytes + 8) + self.do_stages * v_bytes)
        if self.dk_columns:
            total += self.kv_stages * self.block_n * v_bytes + 4 * LINE * self.dq_lines
            total += 2 * self.ds_stages * math.prod(self.ds_shape)
        return total
