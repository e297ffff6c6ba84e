"""Turns E4M3 codes into bfloat16 where they lie.

A half row's 256 codes land in the middle of the memory that their values will fill. Two threads convert them, each from
the outer end inwards. So a thread overwrites only what it has read, and the two never meet in a bank.
"""

import tilewright.language as T
from tilewright._kernels.common.combine import thread_rows
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_decode.config import PANEL, Format
from tilewright._kernels.mla_decode.lanes import own_block, own_row

_WORDS = 4  # in a vector of 16 bytes, which holds a chunk of 16 codes
_CHUNKS = 8  # of one thread
_ROTARY = HEAD_DIM_V // PANEL  # the last panel


@T.macro
def dequantize(tiles: T.SharedTile, stage: T.Int, side: T.Int, form: Format, scales: T.Expr) -> None:
    """A warpgroup converts one half of a stage. `scales` are the bits that the cache holds for this thread's codes."""
    words = T.overlay(tiles, (*tiles.shape[:2], tiles.shape[2] // 2), T.uint32)
    block, is_second = own_block(side), own_block(0)
    outer, inner = 2 * block + is_second, 2 * block + 1 - is_second  # this thread's panels; its codes are in the inner
    codes = _read(words, stage, inner, is_second * 7)
    for turn in T.static_range(_CHUNKS):
        ahead = codes
        if turn < _CHUNKS - 1:  # ptxas would lift no load over a store
            ahead = _read(words, stage, inner, turn + 1 ^ is_second * 7)
        panel = outer if 2 * turn < _CHUNKS else inner
        is_code = form.codes >= HEAD_DIM_V or 2 * turn >= _CHUNKS or outer * PANEL < form.codes
        _write(words, stage, panel, 2 * turn % _CHUNKS ^ is_second * 6, codes, _factors(form, scales, panel), is_code)
        codes = ahead
    if form.codes > HEAD_DIM_V and side == 1:  # the two threads share a row's rotary part too
        chunks = [_read(words, stage, _ROTARY, 2 * is_second + n) for n in T.static_range(2)]
        T.sync_warp()
        for n, chunk in enumerate(chunks):
            _write(words, stage, _ROTARY, 2 * (2 * is_second + n), chunk, None, True)


def _factors(form: Format, scales: T.Expr, panel: T.Expr) -> T.Expr | None:
    """The scale of a panel, twice, as a pair of bfloat16."""
    if form.scale_block == 128:
        return T.uint32(T.reinterpret(T.bfloat16(T.reinterpret(scales, T.float32)), T.uint16)) * 0x10001
    if form.scale_block == 64:
        exponent = scales >> 8 * (panel % 2) & 255
        return T.max(exponent << 7, T.uint32(0x40)) * 0x10001  # 2**-127 is subnormal
    return None


def _word(panel: T.Int, vector: T.Int) -> T.Expr:
    """The bounds keep the panel out of the swizzle's arithmetic."""
    return (panel * _CHUNKS + T.assume_within(vector, 0, _CHUNKS - 1)) * _WORDS


@T.macro
def _read(words: T.SharedTile, stage: T.Int, panel: T.Int, vector: T.Expr) -> T.RegisterTile:
    codes, row = thread_rows(_WORDS, T.uint32), own_row()
    for thread, n in T.Parallel(*codes.shape):
        codes[thread, n] = words[stage, row, _word(panel, vector) + n]
    return codes


@T.macro
def _write(
    words: T.SharedTile,
    stage: T.Int,
    panel: T.Int,
    vector: T.Expr,
    codes: T.RegisterTile,
    factors: T.Expr | None,
    writes: T.Bool,
) -> None:
    """Fills an even `vector` and the next."""
    for upper in T.static_range(2):
        values, row = thread_rows(_WORDS, T.uint32), own_row()
        for thread, n in T.Parallel(*values.shape):
            pair = T.widen_e4m3x2(codes[thread, 2 * upper + n // 2], n % 2)
            values[thread, n] = pair if factors is None else T.mul_bfloat16x2(pair, factors)
        for thread, n in T.Parallel(*values.shape):
            if writes:
                words[stage, row, _word(panel, vector ^ upper) + n] = values[thread, n]
