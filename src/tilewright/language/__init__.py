"""The tile language: `import tilewright.language as T`."""

# ruff: noqa: F401

from typing import TYPE_CHECKING as _TYPE_CHECKING

from tilewright._ir.buffers import Region
from tilewright._ir.dtypes import (
    DType,
    bfloat16,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tilewright._ir.dtypes import as_dtype as dtype
from tilewright._ir.dtypes import boolean as bool
from tilewright._ir.expr import Expr
from tilewright._ir.layouts import row_in_slot
from tilewright._ir.program import Program
from tilewright.language._allocation import (
    alloc_fragment,
    alloc_local,
    alloc_shared,
    alloc_var,
    bounded,
    gather,
    make_tensor,
    overlay,
    row_layout,
    wgmma_layout,
)
from tilewright.language._atomics import (
    atomic_add,
    atomic_add_vector,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
)
from tilewright.language._barriers import (
    Mbarrier,
    NamedBarrier,
    alloc_barrier,
    alloc_named_barrier,
    cluster_arrive,
    cluster_sync,
    cluster_wait,
    fence_proxy_async,
    mbarrier_arrive,
    mbarrier_arrive_after_copies,
    mbarrier_arrive_expect_tx,
    mbarrier_expect_tx,
    mbarrier_wait_parity,
    named_barrier_arrive,
    remote,
    sync_threads,
    sync_warp,
)
from tilewright.language._eager import const, empty
from tilewright.language._hints import GemmWarpPolicy, Layout, annotate_layout, use_swizzle
from tilewright.language._hints import no_effect as _no_effect
from tilewright.language._loops import Parallel, Pipelined, grid, serial, static_range, unroll, vectorized
from tilewright.language._math import (
    Cast,
    abs,
    assume_within,
    cast,
    ceil,
    ceildiv,
    clamp,
    column_is_below,
    cos,
    device_assert,
    erf,
    exp,
    exp2,
    fast_log2,
    fast_rcp,
    fast_tanh,
    float_bits,
    floor,
    floordiv,
    floormod,
    fma,
    if_then_else,
    infinity,
    log,
    log2,
    max,
    min,
    mul_bfloat16x2,
    opaque,
    popcount,
    pow,
    reinterpret,
    rint,
    rounded_mul,
    rsqrt,
    saturate_int8,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sqrt,
    tanh,
    truncdiv,
    truncmod,
    widen_e4m3x2,
)
from tilewright.language._printing import print
from tilewright.language._program import Ref, StridedTensor, Tensor, dynamic, macro, prim_func, ptr
from tilewright.language._reductions import (
    alloc_reducer,
    cumsum,
    finalize_reducer,
    merge_partials,
    reduce_absmax,
    reduce_abssum,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from tilewright.language._refusals import refusal as _refusal
from tilewright.language._staging import capture as named
from tilewright.language._threads import (
    ClusterKernel,
    Kernel,
    allow_next_grid,
    anew,
    annotate_min_blocks_per_sm,
    ballot,
    block_rank_in_cluster,
    dec_max_nreg,
    elect,
    elect_lane,
    get_block_binding,
    get_grid_extent,
    get_thread_binding,
    inc_max_nreg,
    replicated,
    set_max_nreg,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    thread_in_role,
    uniform,
    wait_for_prior_grid,
    warp_any,
    warp_sum,
    ws,
)
from tilewright.language._tiles import (
    async_copy,
    clear,
    copy,
    fill,
    gemm,
    prefetch,
    ptx_wait_group,
    size_in_bytes,
    tma_copy,
    tma_load,
    tma_prefetch,
    tma_store,
    tma_store_wait,
    transpose_bytes,
    wait_wgmma,
    wgmma_gemm,
)
from tilewright.language._types import Bool, Float, GlobalTensor, Int, RegisterTile, SharedTile, Tile
from tilewright.language._views import annotate_safe_value, reshape, view
from tilewright.language._workspaces import alloc_global, sync_grid

# TileLang's other spellings.
half, float, double, int, float8_e4m3 = float16, float32, float64, int32, float8_e4m3fn
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
Serial, symbolic, Fragment = serial, dynamic, Layout
Unroll, Vectorized = unroll, vectorized
alloc_cluster_barrier, barrier_arrive, barrier_wait = alloc_barrier, mbarrier_arrive, mbarrier_wait_parity

# TileLang's hints that change nothing here.
assume = annotate_l2_hit_ratio = annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = _no_effect
disable_warp_group_reg_alloc = no_set_max_nreg = _no_effect

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _refusal(name, globals())
