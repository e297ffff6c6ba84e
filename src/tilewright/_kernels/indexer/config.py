"""What the indexer's kernels are compiled for."""

from typing import NamedTuple

BLOCK_N = 64  # keys in a stage of the pipeline: the rows of one `wgmma`


class ScoresConfig(NamedTuple):
    """The consumer warpgroups form a grid: `query_groups` of them share each stage, and `key_groups` take turns."""

    heads: int  # a multiple of 8
    head_dim: int
    out_dtype: str
    page_size: int  # 0 for keys that lie in one piece
    queries: int  # of one consumer: 1, 2 or 4
    query_groups: int
    key_groups: int
    k_stages: int  # a multiple of `key_groups`, so that each has stages of its own
    ping_pong: bool  # only with one key group, where all consumers make equally many steps

    @property
    def consumers(self) -> int:
        return self.query_groups * self.key_groups

    @property
    def block_q(self) -> int:
        return self.queries * self.query_groups

    @property
    def head_run(self) -> int:
        """Of every 8 columns of the accumulator, each query has so many neighbouring heads."""
        return 8 // self.queries


class TopKConfig(NamedTuple):
    dtype: str
    threads: int
    cluster: int  # blocks that share the reading of one row
    blocks_per_sm: int = 1
    prefetch_steps: int = 2  # how far the L2 cache runs ahead of the block, in steps of 16 scores a thread
