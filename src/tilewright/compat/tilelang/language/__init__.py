"""`tilelang.language` has the names of the tile language, and TileLang's and TVM's further ones."""

# ruff: noqa: F401

from tilewright import language as _language
from tilewright._ir.dtypes import bfloat16x2, float16x2, int4
from tilewright.compat.tilelang.language import _memory, _warps
from tilewright.compat.tilelang.language._control import (
    Else,
    If,
    Persistent,
    Then,
    evaluate,
    get_thread_extent,
    loop_break,
    thread_binding,
)
from tilewright.compat.tilelang.language._cuda_functions import call_extern
from tilewright.compat.tilelang.language._memory import (
    access_ptr,
    atomic_addx2,
    atomic_addx4,
    attr,
    cp_async_barrier_noinc,
    dp4a,
    im2col,
    ptx_commit_group,
    ptx_cp_async,
    tvm_access_ptr,
)
from tilewright.compat.tilelang.language._random import rng_init, rng_rand, rng_rand_float
from tilewright.compat.tilelang.language._scalars import (
    And,
    Not,
    Or,
    abs2,
    add2,
    atan,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    copysign,
    expm1,
    ieee_add,
    ieee_mul,
    ieee_sub,
    isfinite,
    isinf,
    isnan,
    log1p,
    max2,
    max_value,
    min2,
    min_value,
    mul2,
    sub2,
    tan,
    trunc,
)
from tilewright.compat.tilelang.language._sparse import gemm_sp
from tilewright.compat.tilelang.language._warps import (
    comm_reducer,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    match_any_sync,
    tvm_thread_allreduce,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tilewright.language import *  # noqa: F403
from tilewright.language._exits import thread_return
from tilewright.language._hints import no_effect as _no_effect
from tilewright.language._refusals import refusal as _refusal

# These take more arguments than ours.
vars().update({name: getattr(_warps, name) for name in ("shfl_sync", "shfl_xor", "shfl_up", "shfl_down")})
vars().update(Tensor=_memory.Tensor)

Select, nearbyint, type_annotation = _language.if_then_else, _language.rint, _language.dtype
pdl_sync, pdl_trigger = _language.wait_for_prior_grid, _language.allow_next_grid
parallel, alloc_buffer = _language.Parallel, _language.alloc_global
get_warp_idx_sync, c2d_im2col = get_warp_idx, im2col
uint, tfloat32 = _language.uint32, _language.float32
warpgroup_fence_operand = _no_effect  # the compiler pins the operands of each `wgmma`


def __getattr__(name: str) -> object:
    raise _refusal(name, globals())
