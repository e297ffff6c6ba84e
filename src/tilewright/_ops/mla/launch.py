"""The plan of sparse attention: one launch, and never a copy."""

import math

from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.mla.sparse import sparse_kernel
from tilewright._ops.checks import check_addresses
from tilewright._ops.mla.call import Call
from tilewright._ops.mla.heuristics import choose
from tilewright._ops.plan import Plan
from tilewright._runtime.kernel import kernel_for


def plan_sparse_attention(plan: Plan, call: Call, out: Tensor, max_logits: Tensor, lse: Tensor) -> None:
    if not lse.numel():
        return
    check_addresses(q=call.q, kv=call.kv, out=out)
    queries, heads, head_dim = call.q.shape
    config = choose(queries, heads, call.indices.shape[2], plan.sms)
    head_blocks = cdiv(heads, config.block_heads)
    tiles = queries * head_blocks
    plan.launch(
        kernel_for(sparse_kernel, head_dim, config),
        out=out,
        max_logits=max_logits,
        lse=lse,
        q=call.q,
        kv=call.kv[:, 0],
        indices=call.indices[:, 0],
        lengths=call.lengths,
        sink=call.sink,
        scale_log2=call.scale / math.log(2),
        log_unit=1.0 if call.base_2 else math.log(2),
        head_blocks=head_blocks,
        tiles=tiles,
        clusters=tiles if config.kv_splits > 1 else min(tiles, plan.sms),
    )
