"""Prefix sums and reductions of one scalar for each thread."""

import functools
import operator
from collections.abc import Callable

import tilewright.language as T

Combine = Callable[[T.Expr, T.Expr], T.Expr]


@T.macro
def warp_scan(value: T.Expr) -> T.Expr:
    """The sum over the lanes up to and with this one."""
    total, lane = T.alloc_var(value.dtype, value), T.thread_in_role() % 32
    for distance in 1, 2, 4, 8, 16:
        below = T.shfl_up(total, distance)
        total += below if lane >= distance else 0
    return total


@T.macro
def warp_reduce(value: T.Expr, combine: Combine = operator.add) -> T.Expr:
    result = T.alloc_var(value.dtype, value)
    for distance in 16, 8, 4, 2, 1:
        result = combine(result, T.shfl_xor(result, distance))
    return result


@T.macro
def _of_each_warp(value: T.Expr) -> list[T.Expr]:
    """The last lane's value, from each warp of a warpgroup. Another barrier must pass before this runs again."""
    shared = T.alloc_shared(4, value.dtype)
    if T.thread_in_role() % 32 == 31:
        shared[T.thread_in_role() // 32] = value
    T.sync_threads()
    return [shared[warp] for warp in T.static_range(4)]


@T.macro
def warpgroup_scan(value: T.Expr) -> tuple[T.Int, T.Expr]:
    """The sum over the threads up to and with this one, and over all."""
    in_warp, warp = warp_scan(value), T.thread_in_role() // 32
    totals = _of_each_warp(in_warp)
    earlier = [total if index < warp else 0 for index, total in enumerate(totals)]
    return sum(earlier, in_warp), functools.reduce(operator.add, totals)


@T.macro
def warpgroup_reduce(value: T.Expr, combine: Combine = operator.add) -> T.Expr:
    return functools.reduce(combine, _of_each_warp(warp_reduce(value, combine)))
