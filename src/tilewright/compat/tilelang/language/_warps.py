"""A thread's place among the warps, and exchanges and reductions among threads."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import language as T
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Load
from tilewright._ir.expr import constant, expand
from tilewright._ir.instructions.warp import MatchAny
from tilewright._ir.source import KernelError
from tilewright._ir.statements import THREAD
from tilewright.language._scopes import current

_ALL_LANES = 0xFFFFFFFF


def _thread() -> T.Expr:
    return arith.within(THREAD, 0, current().program.threads - 1)


def get_lane_idx(warp_size: Any = None) -> T.Expr:
    return _thread() % (warp_size or 32)


def get_warp_idx(warp_size: Any = None) -> T.Expr:
    return _thread() // (warp_size or 32)


def get_warp_group_idx(warp_size: Any = None, warps_per_group: Any = None) -> T.Expr:
    return get_warp_idx(warp_size) // (warps_per_group or 4)


def _whole_warp(mask: Any) -> None:
    if constant(arith.cast(mask, T.uint32)) != _ALL_LANES:
        raise KernelError("a mask must name all 32 lanes; let the whole warp run this, and use `width` for groups")


def _with_mask(shuffle: Callable[..., T.Expr]) -> Callable[..., T.Expr]:
    def masked(
        value: Any, lane: Any = None, width: int = 32, mask: Any = _ALL_LANES, *, delta: Any = None, srcLane: Any = None
    ) -> Any:
        _whole_warp(mask)
        lanes = [given for given in (lane, delta, srcLane) if given is not None]
        if len(lanes) != 1:
            raise KernelError("a shuffle takes one lane or distance: as `lane`, `delta` or `srcLane`")
        return shuffle(value, lanes[0], width)

    return masked


shfl_sync, shfl_xor, shfl_up, shfl_down = map(_with_mask, (T.shfl_sync, T.shfl_xor, T.shfl_up, T.shfl_down))


def _with_mask_first(shuffle: Callable[..., T.Expr]) -> Callable[..., T.Expr]:
    return lambda mask, value, lane, width=32, warp_size=32: shuffle(value, lane, width, mask)


tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(_with_mask_first, (shfl_sync, shfl_up, shfl_down))


def match_any_sync(value: Any, mask: Any = _ALL_LANES) -> T.Expr:
    """A uint32 with one bit for each lane that has the same 32 bits."""
    _whole_warp(mask)
    return builder.compute(MatchAny(), T.uint32, T.reinterpret(value, T.uint32))


def _butterfly(combine: Callable[..., Any], value: Any, distances: Sequence[int] = (16, 8, 4, 2, 1)) -> T.Expr:
    total = builder.let(arith.lift(value), "total")
    for distance in distances:
        total = builder.let(T.cast(combine(total, T.shfl_xor(total, distance)), total.dtype), "total")
    return total


warp_reduce_sum, warp_reduce_max, warp_reduce_min, warp_reduce_bitand, warp_reduce_bitor = (
    functools.partial(_butterfly, combine) for combine in (operator.add, T.max, T.min, operator.and_, operator.or_)
)


class comm_reducer(NamedTuple):
    """For `T.attr(..., "reduce_scope", ...)`, around a `T.tvm_thread_allreduce`."""

    combiner: Callable[..., Any]
    identity: Sequence[Any]


def tvm_thread_allreduce(count: Any, value: Any, counts: Any, result: Any, index: Any, dtype: Any = None) -> None:
    """Combines a value, where it `counts`, over the threads that differ only in `index`, and stores that in each."""
    trace, shape = current(), current().program.block_shape
    axes = [axis for axis in range(len(shape)) if expand(arith.lift(index)) is T.get_thread_binding(axis)]
    if (reducer := trace.extras.get("reduce_scope")) is None or int(count) != 1 or not axes:
        raise KernelError(
            "T.tvm_thread_allreduce takes one value and one axis of T.get_thread_binding, inside "
            '`with T.attr(T.comm_reducer(...), "reduce_scope", ...)`; T.alloc_reducer is simpler'
        )
    if not isinstance(result, Load):
        raise KernelError("T.tvm_thread_allreduce stores its result in an element of a local array")
    stride, extent = math.prod(shape[: axes[0]]), shape[axes[0]]
    own = T.cast(arith.select(counts, value, reducer.identity[0]), result.dtype)
    in_warp = math.gcd(extent, 32 // stride) if 32 % stride == 0 and math.prod(shape) % 32 == 0 else 1
    total = _butterfly(reducer.combiner, own, [stride << level for level in range(in_warp.bit_length() - 1)])
    if in_warp < extent:
        totals = T.named(T.alloc_shared(math.prod(shape), result.dtype), "totals")
        totals[_thread()] = total
        first = _thread() - arith.lift(index) * stride
        total = functools.reduce(reducer.combiner, [totals[first + at * stride] for at in range(0, extent, in_warp)])
    builder.store(result, total)
