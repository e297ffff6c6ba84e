"""Strikes out of a step's scores the keys that a row does not see."""

import math

import tilewright.language as T
from tilewright._kernels.attention.window import OPEN
from tilewright._kernels.mla.config import BLOCK_N
from tilewright._kernels.mla_decode.arguments import Options
from tilewright._kernels.mla_decode.config import BLOCK_M
from tilewright._kernels.mla_decode.lanes import row_bit
from tilewright._kernels.mla_decode.scheduler import Scheduler


@T.macro
def mask_dead(acc_s: T.RegisterTile, dead: T.Expr) -> None:
    """`dead` has a `row_bit` for each key."""
    if dead != 0:
        for row, key in T.Parallel(BLOCK_M, BLOCK_N):
            # In two shifts, of which only the first differs among threads: that saves registers.
            is_dead = T.opaque(dead >> row_bit(key % 8)) >> row_bit(key // 8 * 8) & 1
            acc_s[row, key] = -math.inf if is_dead else acc_s[row, key]


@T.macro
def mask_tail(acc_s: T.RegisterTile, scheduler: Scheduler, work: T.Expr, seen_by_all: T.Expr) -> None:
    T.anew()
    seen, first_row = T.alloc_fragment(BLOCK_M, T.int32), scheduler.tile(work).first_row
    for row in T.Parallel(BLOCK_M):
        token = scheduler.grid.by_group.quotient(first_row + row)
        seen[row] = seen_by_all + (token if scheduler.queries.causal else 0)
    for row, key in T.Parallel(BLOCK_M, BLOCK_N):
        acc_s[row, key] = acc_s[row, key] if T.column_is_below(key, seen[row]) else -math.inf


@T.macro
def cap_and_mask(acc_s: T.RegisterTile, scheduler: Scheduler, options: Options, work: T.Expr, step: T.Expr) -> None:
    T.anew()
    if options.softcap > 0:
        inverse = T.fast_rcp(options.softcap)
        for row, key in T.Parallel(BLOCK_M, BLOCK_N):
            acc_s[row, key] = T.fast_tanh(acc_s[row, key] * inverse) * options.softcap
    span, bound = scheduler.span(work), T.alloc_fragment(BLOCK_M, T.int32)
    first_row = scheduler.tile(work).first_row
    for row in T.Parallel(BLOCK_M):
        position = span.limit + scheduler.grid.by_group.quotient(first_row + row)
        bound[row] = options.end_key(position, span.length) - step * BLOCK_N if position < span.length else 0
    for row, key in T.Parallel(BLOCK_M, BLOCK_N):
        acc_s[row, key] = acc_s[row, key] if T.column_is_below(key, bound[row]) else -math.inf
    if options.left < OPEN or options.chunk < OPEN:
        T.anew()
        for row in T.Parallel(BLOCK_M):
            position = scheduler.span(work).limit + scheduler.grid.by_group.quotient(
                scheduler.tile(work).first_row + row
            )
            bound[row] = options.first_key(position) - step * BLOCK_N
        for row, key in T.Parallel(BLOCK_M, BLOCK_N):
            acc_s[row, key] = -math.inf if T.column_is_below(key, bound[row]) else acc_s[row, key]
