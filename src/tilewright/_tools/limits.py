"""The largest cases that `fmha` and `sweep` take."""

from tilewright._tools.refusal import Refusal

MAX_CASES = 1_000_000
MAX_BATCH = 1 << 20
MAX_HEADS = 1 << 17
MAX_SEQLEN = 1 << 24
MAX_HEAD_DIM = 512
MAX_SIMULATED = 1 << 31  # about a minute


def check_simulable(batch: int, heads: int, q_seqlen: int, kv_seqlen: int, head_dim: int) -> None:
    """Refuses what would keep the simulator busy for long. It works in whole tiles, however little they hold."""
    work = batch * heads * max(q_seqlen, 128) * max(kv_seqlen, 128) * max(head_dim, 64)
    if work > MAX_SIMULATED:
        raise Refusal(
            f"too large for the simulator, and there is no Hopper GPU: batch x heads x queries x keys x head size "
            f"is {work:,} (lengths count as at least 128, sizes as 64), and the limit is {MAX_SIMULATED:,}"
        )
