"""What a GEMM kernel is compiled for. Sizes are never part of it."""

import math
from typing import Literal, NamedTuple

SHARED_BYTES = 232448
PANEL = 64 * 128  # bytes of one staged piece of the output
SHORT_ROWS = 8
SPLIT_UNIT = 128  # parts of k are multiples of this, so that every tile depth cuts them alike

# dense: one product. ends, aligned_ends, labels: groups of a's rows. counts: the first rows of each matrix of a.
# depth_ends, depth_sizes: groups along k.
Form = Literal["dense", "ends", "aligned_ends", "labels", "counts", "depth_ends", "depth_sizes"]


class Tiling(NamedTuple):
    """How the work is cut. No field changes a result's bits."""

    consumers: int  # warpgroups that multiply
    own_rows: int  # of each one's accumulator
    columns: int
    depth: int = 64
    pair: Literal["", "rows", "columns"] = ""  # two blocks side by side along this axis share the other operand
    alternate: bool = False  # each consumer has whole tiles, and stores one while the other multiplies
    short: bool = False  # at most 8 rows: the ring holds only those of a, and so more of b
    spread: bool = False  # the parts of k go to the blocks of a cluster, and not one after the other
    panels: int = 2  # of the output's staging, for each consumer

    @property
    def rows(self) -> int:
        return self.own_rows * (1 if self.alternate else self.consumers)

    @property
    def loaded_rows(self) -> int:
        return SHORT_ROWS if self.short else self.rows


class Config(NamedTuple):
    form: Form
    dtype: str
    out_dtype: str
    a_k_major: bool
    b_k_major: bool
    add: str  # "" for none, "in place" to add to the output through TMA, "out" to read it, or another tensor's dtype
    add_in_pairs: bool  # neighbouring elements of that tensor can be read as one
    splits: int  # k is summed in this many parts, which are then added in order
    tiling: Tiling

    @property
    def cluster(self) -> int:
        return self.splits if self.tiling.spread else 2 if self.tiling.pair else 1

    @property
    def loaded_columns(self) -> int:
        """A b with n contiguous comes in whole panels, which TMA moves slowly if they are under 64 bytes wide."""
        return self.tiling.columns if self.b_k_major else -(-self.tiling.columns // 32) * 32

    @property
    def inbox(self) -> tuple[int, int, int]:
        """Where k is spread, the parts that one block adds up: those of its share of the columns."""
        columns = self.tiling.columns
        owners = max(count for count in range(1, self.splits + 1) if columns // 8 % count == 0)
        return self.splits, self.tiling.loaded_rows, columns // owners

    @property
    def stages(self) -> int:
        """As many as fit beside the output's staging and the barriers."""
        tiling = self.tiling
        staging = 4 * math.prod(self.inbox) if tiling.spread else tiling.consumers * tiling.panels * PANEL
        stage = (tiling.loaded_rows + self.loaded_columns) * tiling.depth * 2
        return min((SHARED_BYTES - staging - 512) // stage, 16)

    @property
    def accumulator_registers(self) -> int:
        two = self.splits > 1 and not self.tiling.spread
        return self.tiling.own_rows * self.tiling.columns // 128 * (2 if two else 1)
