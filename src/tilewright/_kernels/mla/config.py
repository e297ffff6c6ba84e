"""What a sparse attention kernel is compiled for, besides its head size."""

from typing import NamedTuple

THREADS = 384  # three warpgroups
BLOCK_N = 64  # slots that are gathered and multiplied in one step
HEAD_DIM_V = 512  # the leading columns of a row, which are its value


class Config(NamedTuple):
    """A tile is `block_heads` heads of one query. A cluster of `kv_splits` blocks divides its slots."""

    block_heads: int
    kv_splits: int
