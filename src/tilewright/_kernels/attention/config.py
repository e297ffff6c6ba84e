"""What one compiled attention kernel is fixed to."""

from dataclasses import dataclass, field
from typing import Literal

import tilewright.language as T
from tilewright._kernels.attention.score_mod import Functions
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Tables, TileShape
from tilewright._kernels.common.pipeline import Registers

# How keys and values reach shared memory: by TMA from one run of tokens or from pages; or row by row, with
# `cp.async` or, where nothing is aligned, with single loads.
Loader = Literal["tma", "tma_pages", "cp_async", "elements"]

STRIP = 8  # columns of an accumulator that lie side by side in memory, so that a warp's rows lie end to end


@dataclass(frozen=True, kw_only=True)
class Config:
    dtype: str  # of q, and of the operands of both GEMMs
    kv_dtype: str  # in memory: the same, or e4m3
    out_dtype: str
    head_dim: int  # the columns of q and k that one block multiplies; smaller heads are filled with zeros
    head_dim_v: int
    consumers: int  # warpgroups, each with its own queries
    block_n: int
    kv_stages: int = 2
    q_stages: int = 1
    out_stages: int = 0  # panels of shared memory for each consumer, on the output's way
    q_in_regs: bool = False  # spares shared memory's bandwidth
    early_columns: int = 0  # of a block's scores, which are exponentiated while the last block's P V runs
    cluster: int = 1  # with 2, each block takes `head_dim` and `head_dim_v` columns of a wide head
    pack_gqa: bool = False  # a tile's rows are the query heads that share a key head, token after token
    split_kv: bool = False  # blocks may share a tile's keys, and combine them. With `pack_gqa` a second kernel does.
    decodes: bool = False  # the schedule for few queries
    loader: Loader = "tma"
    page_rows: int = 0  # of one TMA box, for pages
    promotion: Literal["shared", "global"] | None = None  # where long FP8 sums are kept in true float32
    tables: Tables = "none"
    descale: bool = False  # scales come from tensors, or are such that the softmax cannot take them in
    functions: Functions = field(default_factory=Functions)

    @property
    def block_m(self) -> int:
        return WARPGROUP_M * self.consumers

    @property
    def out_columns(self) -> int:
        """Of a whole cluster."""
        return self.cluster * self.head_dim_v

    @property
    def strips_shape(self) -> tuple[int, int, int]:
        """Of a tile's sums in strips. One more strip holds each row's statistics."""
        return T.ceildiv(self.head_dim_v, STRIP) + 1, self.block_m, STRIP

    @property
    def tile(self) -> TileShape:
        return TileShape(self.block_m, self.block_n, self.cluster)

    @property
    def is_fp8(self) -> bool:
        """8-bit wgmma needs its values transposed, and keeps too few bits of a long sum."""
        return T.dtype(self.dtype).bits == 8

    @property
    def converts_kv(self) -> bool:
        """Warps of the producer transpose the values, or widen both keys and values."""
        return T.dtype(self.kv_dtype).bits == 8

    @property
    def gathers_kv(self) -> bool:
        return self.loader in ("cp_async", "elements")

    @property
    def block_k(self) -> int:
        """`head_dim` in whole wgmma steps of 32 bytes."""
        step = 32 // T.dtype(self.dtype).bytes
        return int(T.ceildiv(self.head_dim, step) * step)

    @property
    def registers(self) -> Registers:
        """Two consumers leave the producer what they can spare, and three take nearly all there is."""
        held = (self.head_dim_v + self.block_n) // 2 + (self.head_dim // 4 if self.q_in_regs else 0)
        held += self.early_columns // 4
        if self.consumers == 3:
            return Registers.split(3, 152 if self.pack_gqa else 160)  # a batch's scheduler needs more than 32
        return Registers.split(2, 232 if held > (160 if self.pack_gqa else 128) else 224)

    def first_column(self, columns: int) -> T.Int:
        """Of this block's part of a head."""
        return T.block_rank_in_cluster() * columns if self.cluster > 1 else 0
