"""Chooses the configurations of the indexer's kernels."""

from tilewright._ir.integers import cdiv
from tilewright._kernels.indexer.config import ScoresConfig, TopKConfig
from tilewright._ops.route import sms_in_clusters

NARROW_COLUMNS = 128  # an accumulator this wide and its weights leave registers for four consumers, and a wider for two
SHORTEST_PART = 16384  # of a row: one step of the largest block


def choose_scores(queries: int, heads: int, head_dim: int, out_dtype: str, page_size: int) -> ScoresConfig:
    """`queries` is the number in one sequence. As many as fit share each key, and spare consumers divide the keys."""
    consumers = 4 if heads <= NARROW_COLUMNS else 2
    most = next((count for count in (4, 2) if count * heads <= NARROW_COLUMNS), 1)
    each = next((count for count in (1, 2) if queries <= count <= most), most)
    groups = next((count for count in (1, 2) if queries <= count * each), consumers)
    # Where all share each key, the tensor cores set the pace, and the queries may fill half the shared memory.
    k_stages, ping_pong = (8, True) if groups == consumers else (12, False)
    return ScoresConfig(heads, head_dim, out_dtype, page_size, each, groups, consumers // groups, k_stages, ping_pong)


def choose_topk(rows: int, width: int, dtype: str, sms: int) -> TopKConfig:
    """With many rows, small blocks share a multiprocessor, so that one reads while another selects."""
    if rows > sms:
        return TopKConfig(dtype, threads=512, cluster=1, blocks_per_sm=2, prefetch_steps=1)
    fitting = [size for size in (8, 4, 2) if rows * size <= sms_in_clusters(sms) and size <= cdiv(width, SHORTEST_PART)]
    return TopKConfig(dtype, threads=1024, cluster=max(fitting, default=1))
