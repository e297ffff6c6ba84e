"""The ways in which one launch holds several GEMMs. Each has its scheduler in `scheduler.py`."""

from typing import Literal, NamedTuple


class Grouping(NamedTuple):
    """What the host and the main loop must know of one way."""

    name: str  # the `form` of PyTorch's operators
    table: str = ""  # what callers know the int32 tensor that describes the groups as
    axis: Literal["", "m", "n", "k"] = ""  # the axis that the groups cut
    is_masked: bool = False  # each group has a matrix of a to itself, and uses its first rows
    is_aligned: bool = False  # groups start at multiples of an alignment, with padding between them
    labels_rows: bool = False  # the table has an entry for each row, and not for each group
    is_batched: bool = False  # dense, on stacks of whole matrices
    sums_batches: bool = False  # each matrix of the result is the sum over an equal share of the stacks

    def __repr__(self) -> str:
        return self.name

    @property
    def is_dense(self) -> bool:
        return not self.axis

    @property
    def a_per_group(self) -> bool:
        return self.is_masked or self.is_batched

    @property
    def b_per_group(self) -> bool:
        return self.axis == "m" or self.is_batched

    @property
    def out_per_group(self) -> bool:
        return self.a_per_group or self.axis == "k"

    @property
    def is_ragged(self) -> bool:
        """Whether a group's rows may end anywhere in a tile."""
        return self.axis == "m" and not self.is_aligned

    @property
    def restarts_tiles(self) -> bool:
        """Whether tiles start anew at each group's first row, so that the last one hangs over its end."""
        return self.axis == "m" and not self.labels_rows

    @property
    def writes_all_rows(self) -> bool:
        return not (self.is_masked or self.is_aligned)


DENSE = Grouping("dense")
BATCHED = Grouping("batched", is_batched=True)
BATCH_SUMS = Grouping("batch_sums", is_batched=True, sums_batches=True)
M_GROUPED = Grouping("ends", "ends", "m")
M_GROUPED_ALIGNED = Grouping("aligned_ends", "layout", "m", is_aligned=True)
M_GROUPED_LABELLED = Grouping("labels", "layout", "m", is_aligned=True, labels_rows=True)
MASKED = Grouping("counts", "counts", "m", is_masked=True)
K_GROUPED = Grouping("depth_ends", "ends", "k")
K_GROUPED_BY_SIZE = Grouping("depth_sizes", "sizes", "k")
N_GROUPED = Grouping("tiles", "tiles", "n")  # only with swapped operands, so no operator's `form`

_UNGROUPED = DENSE, BATCHED, BATCH_SUMS
_GROUPED = M_GROUPED, M_GROUPED_ALIGNED, M_GROUPED_LABELLED, MASKED, K_GROUPED, K_GROUPED_BY_SIZE
GROUPINGS = {grouping.name: grouping for grouping in (*_UNGROUPED, *_GROUPED)}
