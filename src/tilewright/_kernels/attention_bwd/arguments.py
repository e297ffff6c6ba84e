"""The parameters of the backward kernel."""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.score_mod import Scoring
from tilewright._kernels.attention.seqlen import Sequences
from tilewright._kernels.attention_bwd.blocks import order_parameter
from tilewright._kernels.attention_bwd.config import Config
from tilewright._kernels.attention_bwd.dq_sums import sums_parameter
from tilewright._kernels.attention_bwd.scheduler import Schedule
from tilewright._kernels.common.parameters import FLOAT, INT, Parameter, operand, table


def stats_parameter(block_m: int) -> Parameter:
    """[heads, blocks of queries, 2 * block_m]: each query's log-sum-exp, times `lse_unit`, and then each one's D."""
    return T.Tensor((*T.dynamic("stats_heads, stats_blocks"), 2 * block_m), T.float32)


class Arguments(NamedTuple):
    q: T.GlobalTensor
    k: T.GlobalTensor
    v: T.GlobalTensor
    dout: T.GlobalTensor
    stats: T.GlobalTensor
    dq_sums: T.GlobalTensor
    dq_turns: T.GlobalTensor
    dk: T.GlobalTensor
    dv: T.GlobalTensor
    dkv_turns: T.GlobalTensor  # [kv_heads, blocks of keys, warps] of zeros
    counter: T.GlobalTensor
    order: T.GlobalTensor
    first_slab: T.Expr  # of the columns that this launch finds
    scale_log2: T.Expr  # as an argument, it takes no register
    sequences: Sequences
    scoring: Scoring
    schedule: Schedule

    @staticmethod
    def parameters(config: Config) -> "Arguments":
        finds_dk, finds_dv = config.dk_columns > 0, config.dv_columns > 0
        return Arguments._make(
            (
                *(operand(name, config.dtype) for name in ("q", "k", "v", "dout")),
                stats_parameter(config.block_m),
                sums_parameter() if finds_dk else None,
                table("dq_turns", 2, T.int32, finds_dk),
                operand("dk", config.dkv_dtype) if finds_dk else None,
                operand("dv", config.dkv_dtype) if finds_dv else None,
                table("dkv_turns", 3, T.int32, config.splits_heads),
                table("counter", 1, T.int32),
                order_parameter(config.tables),
                INT,
                FLOAT,
                Sequences.parameters(config.tables),
                Scoring.parameters(False, config.functions, is_backward=True),
                Schedule.parameters(),
            )
        )
