"""Prepares a sparse attention call, once for all calls that differ from it only in where their tensors lie."""

import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from tilewright._kernels.sparse import sparse_kernel
from tilewright._ops.mla.checks import Call, Results
from tilewright._ops.mla.heuristics import choose_schedule
from tilewright._ops.route import sm_count
from tilewright._runtime.kernel import is_collecting, plan
from tilewright._runtime.recent import Recent

Launch = Callable[..., None]  # takes the addresses of the results, and of q, kv, indices, lengths and sink

_plans: Recent[Hashable, Launch] = Recent(1024)


def recall(*arguments: object) -> tuple[Hashable, Launch | None]:
    """A key that holds all that the checks and a plan depend on, and the plan that was made under it, if any."""
    key = tuple([(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments])
    try:
        return key, _plans.get(key)
    except TypeError:  # an argument such as a list, which the checks will name
        return None, None


def prepare(key: Hashable, results: Results, call: Call) -> Launch:
    q, kv, indices, scale, lengths, sink, base_2 = call
    (queries, heads, size), sms = q.shape, sm_count(q.device)
    schedule = choose_schedule(queries, heads, indices.shape[2], sms)
    head_blocks = -(-heads // schedule.heads)
    tiles = queries * head_blocks
    launch = plan(
        sparse_kernel(size, schedule),
        *results,
        q,
        kv[:, 0],
        indices[:, 0],
        indices.new_empty(0) if lengths is None else lengths,
        q.new_empty(0, dtype=torch.float32) if sink is None else sink,
        scale / math.log(2),
        1.0 if base_2 else math.log(2),
        head_blocks,
        tiles,
        tiles if schedule.splits > 1 else min(tiles, sms),
    )
    if q.is_cuda and not is_collecting():
        _plans[key] = launch
    return launch
