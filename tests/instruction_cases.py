"""Small kernels that together use every instruction. Each case gives a kernel, its inputs and the right outputs."""

from functools import partial

import torch

import tilewright.language as T
from tilewright.compat.tilelang import language as TL

CASES = {}


def case(*variants):
    def register(build):
        for variant in variants or [()]:
            CASES["-".join([build.__name__, *map(str, variant)])] = partial(build, *variant)
        return build

    return register


def whole(*shape, dtype="float32", low=-3, high=4):
    return torch.randint(low, high, shape).to(getattr(torch, dtype))


@case(("float16", 16, 0, 0), ("float16", 48, 0, 1), ("float16", 96, 1, 0), ("float16", 256, 1, 1))
@case(("bfloat16", 8, 0, 1), ("float32", 24, 0, 1), ("float8_e4m3fn", 40, 0, 1), ("float8_e5m2", 8, 0, 1))
@case(("int8", 32, 0, 1), ("uint8", 16, 0, 1))
def wgmma(dtype, n, a_transposed, b_transposed):
    total = "int32" if "int" in dtype else "float32"
    a_shape, b_shape = (64, 64), (n, 64) if b_transposed else (64, n)

    @T.prim_func
    def kernel(a: T.Tensor(a_shape, dtype), b: T.Tensor(b_shape, dtype), out: T.Tensor((64, n), total)):
        with T.Kernel(1):
            left, right = T.alloc_shared(a_shape, dtype), T.alloc_shared(b_shape, dtype)
            held, sums = T.alloc_fragment(a_shape, dtype), T.alloc_fragment((64, n), total)
            T.copy(a, left)
            T.copy(b, right)
            T.copy(left, held)
            T.wgmma_gemm(left, right, sums, a_transposed, b_transposed, clear_accum=True)
            T.wgmma_gemm(held, right, sums, False, b_transposed)
            T.wait_wgmma(0)
            T.copy(sums, out)

    a, b = (whole(*shape, dtype=dtype, low=0 if dtype == "uint8" else -3) for shape in (a_shape, b_shape))
    x, y = a.double(), b.double().T if b_transposed else b.double()
    return kernel, [a, b], [(((x.T if a_transposed else x) + x) @ y).to(getattr(torch, total))]


@case()
def vector_add():
    @T.prim_func
    def kernel(x: T.Tensor((128, 4), "float32"), out: T.Tensor((3, 8), "float32")):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            T.atomic_add_vector(out[thread % 4, thread // 64 * 4], *[x[thread, place] for place in (0, 1, 2, 3)])

    x = whole(128, 4)
    return kernel, [x], [77 + x.view(2, 16, 4, 4).sum(1).transpose(0, 1).flatten(1)[:3]]


@case()
def wgmma_repeats_eight_rows():
    @T.prim_func
    def kernel(a: T.Tensor((8, 64), "float16"), b: T.Tensor((16, 64), "float16"), out: T.Tensor((64, 16), "float32")):
        with T.Kernel(1):
            left, right = T.alloc_shared((8, 64), "float16"), T.alloc_shared((16, 64), "float16")
            sums = T.alloc_fragment((64, 16), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.wgmma_gemm(left, right, sums, False, True, clear_accum=True)
            T.wait_wgmma(0)
            T.copy(sums, out)

    a, b = whole(8, 64, dtype="float16"), whole(16, 64, dtype="float16")
    return kernel, [a, b], [(a.float() @ b.float().T).repeat(8, 1)]


@case((16,), (8,))
def matrix_loads_and_stores(n):
    @T.prim_func
    def kernel(a: T.Tensor((64, 16), "float16"), b: T.Tensor((n, 16), "float16"), out: T.Tensor((64, n), "float16")):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 16), "float16"), T.alloc_shared((n, 16), "float16")
            held, sums = T.alloc_fragment((64, 16), "float16"), T.alloc_fragment((64, n), "float32")
            staged = T.alloc_shared((64, n), "float16")
            T.copy(a, left)
            T.copy(b, right)
            T.copy(left, held)
            T.wgmma_gemm(held, right, sums, False, True, clear_accum=True)
            T.wait_wgmma(0)
            T.copy(sums, staged)
            T.copy(staged, out)

    a, b = whole(64, 16, dtype="float16"), whole(n, 16, dtype="float16")
    return kernel, [a, b], [a @ b.T]


@case((128, None), (64, "evict_first"), (32, "evict_last"), (0, None))
def tma_swizzles_and_clips(swizzle, eviction):
    @T.prim_func
    def kernel(
        x: T.Tensor((21, 56), "float16"), seen: T.Tensor((32, 64), "float16"), out: T.Tensor((21, 56), "float16")
    ):
        with T.Kernel(1):
            tile, full = T.alloc_shared((32, 64), "float16", swizzle=swizzle), T.alloc_barrier(128)
            T.tma_copy(x[0, 0], tile, full, eviction_policy=eviction)
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            T.copy(tile, seen)
            if T.elect():
                T.tma_store(tile, out[0, 0], eviction_policy=eviction)
                T.tma_store_wait(0, read=False)
                T.tma_store(tile, out[0, 0], add=True)
                T.tma_store_wait(0)

    x = whole(21, 56, dtype="float16", low=-500, high=500)
    return kernel, [x], [torch.nn.functional.pad(x, (0, 8, 0, 11)), 2 * x]


@case((0,), (1,))
def tma_takes_its_policy_at_run_time(streams):
    @T.prim_func
    def kernel(x: T.Tensor((32, 64), "float16"), flag: T.Tensor((1,), "int32"), out: T.Tensor((32, 64), "float16")):
        with T.Kernel(1):
            tile, full = T.alloc_shared((32, 64), "float16"), T.alloc_barrier(1)
            if T.elect():
                T.mbarrier_arrive_expect_tx(full, T.size_in_bytes(tile))
                T.tma_load(x, tile, full, evict_first=flag[0] > 0)
            T.mbarrier_wait_parity(full, 0)
            T.copy(tile, out)

    x = whole(32, 64, dtype="float16", low=-500, high=500)
    return kernel, [x, torch.tensor([streams], dtype=torch.int32)], [x]


@case((128, 48), (128, 32), (128, 16), (64, 16))
def tma_fills_the_first_columns_of_a_panel(swizzle, columns):
    @T.prim_func
    def kernel(x: T.Tensor((16, 128), "float16"), seen: T.Tensor((16, 64), "float16")):
        with T.Kernel(1):
            tile, full = T.alloc_shared((16, 64), "float16", swizzle=swizzle), T.alloc_barrier(128)
            T.fill(tile, 7)
            T.fence_proxy_async()
            T.sync_threads()
            T.tma_copy(x[:, 40 : 40 + columns], tile[:, :columns], full)
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            T.copy(tile, seen)

    x = whole(16, 128, dtype="float16", low=-500, high=500)
    return kernel, [x], [torch.nn.functional.pad(x[:, 40 : 40 + columns], (0, 64 - columns), value=7)]


@case((0,), (13,), (40,))
def tma_clips_at_a_run_time_bound(end):
    @T.prim_func
    def kernel(x: T.Tensor((40, 32)), bound: T.Tensor(1, "int32"), seen: T.Tensor((16, 32)), out: T.Tensor((40, 32))):
        with T.Kernel(1):
            tile, full = T.alloc_shared((16, 32), "float32"), T.alloc_barrier(1)
            T.clear(out)
            T.fence_proxy_async(global_memory=True)
            T.sync_threads()
            source, target = T.bounded(x, 0, bound[0]), T.bounded(out, 0, bound[0])
            if T.elect():
                T.mbarrier_arrive_expect_tx(full, T.size_in_bytes(tile))
                T.tma_load(source[8, 0], tile, full)
            T.mbarrier_wait_parity(full, 0)
            T.copy(tile, seen)
            if T.elect():
                T.tma_store(tile, target[8, 0])
                T.tma_store_wait(0)

    x, kept = whole(40, 32, low=1, high=999), torch.zeros(40, 32)
    kept[8 : min(end, 24)] = x[8 : min(end, 24)]
    return kernel, [x, torch.tensor([end], dtype=torch.int32)], [kept[8:24], kept]


@case((1,), (2,))
def tma_clips_a_view_of_four_axes(batch):
    @T.prim_func
    def kernel(x: T.Tensor((2, 2048, 64, 32)), where: T.Tensor(2, "int32"), seen: T.Tensor((16, 32))):
        with T.Kernel(1):
            tile, full = T.alloc_shared((16, 32), "float32"), T.alloc_barrier(128)
            T.tma_copy(T.bounded(x, 1, where[1])[where[0], 8:24, 5, :], tile, full)
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            T.copy(tile, seen)

    x, kept = torch.rand(2, 2048, 64, 32), torch.zeros(16, 32)  # large, so that no allocation lies just before it
    kept[:5] = x[batch, 8:13, 5] if batch < len(x) else 0
    return kernel, [x, torch.tensor([batch, 13], dtype=torch.int32)], [kept]


@case()
def cluster_multicast_and_remote_stores():
    @T.prim_func
    def kernel(x: T.Tensor((16, 32)), out: T.Tensor((2, 16, 32))):
        with T.ClusterKernel(2, cluster_dims=2):
            tile, inbox = T.alloc_shared((16, 32), "float32"), T.alloc_shared((16, 32), "float32")
            full, delivered, rank = T.alloc_barrier(1), T.alloc_barrier(128), T.block_rank_in_cluster()
            if T.elect():
                T.mbarrier_arrive_expect_tx(full, T.size_in_bytes(tile))
                T.tma_load(x[8 * rank, 0], tile[8 * rank : 8 * rank + 8, :], full, multicast=0b11)
            T.mbarrier_wait_parity(full, 0)
            theirs = T.remote(inbox, 1 - rank)
            for i, j in T.Parallel(16, 32):
                theirs[i, j] = tile[i, j] + rank
            T.mbarrier_arrive(delivered, 1 - rank, cluster_scope=True)
            T.mbarrier_wait_parity(delivered, 0, cluster_scope=True)
            T.copy(inbox, out[rank, :, :])
            T.cluster_sync()

    x = whole(16, 32, high=999)
    return kernel, [x], [torch.stack([x + 1, x])]


@case()
def asynchronous_remote_stores():
    @T.prim_func
    def kernel(x: T.Tensor((2, 16, 32)), out: T.Tensor((2, 16, 32))):
        with T.ClusterKernel(2, cluster_dims=2):
            held, inbox = T.alloc_fragment((16, 32), "float32"), T.alloc_shared((16, 32), "float32")
            full, rank = T.alloc_barrier(1), T.block_rank_in_cluster()
            if T.elect():
                T.mbarrier_arrive_expect_tx(full, T.size_in_bytes(inbox))
            T.copy(x[rank, :, :], held)
            T.copy(held, T.remote(inbox, 1 - rank, barrier=full))
            T.mbarrier_wait_parity(full, 0)
            T.copy(inbox, out[rank, :, :])
            T.cluster_sync()

    x = torch.randn(2, 16, 32)
    return kernel, [x], [x.flip(0)]


@case((32,), (2,), (1,))
def async_copies_fill_with_zeros(width):
    @T.prim_func
    def kernel(
        x: T.Tensor((20, width)), rows: T.Tensor(16, "int32"), a: T.Tensor((16, width)), b: T.Tensor((16, width))
    ):
        with T.Kernel(1):
            first, second = T.alloc_shared((16, width), "float32"), T.alloc_shared((16, width), "float32")
            landed = T.alloc_barrier(128)
            T.prefetch(x[0, 0])
            T.anew()
            T.async_copy(x[8:24, :], first)
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(first, a)
            T.async_copy(T.gather(x, rows), second, commit=False)
            T.mbarrier_arrive_after_copies(landed)
            T.mbarrier_wait_parity(landed, 0)
            T.copy(second, b)

    x, rows = whole(20, width, low=1, high=999), whole(16, dtype="int32", low=-3, high=24)
    padded = torch.nn.functional.pad(x, (0, 0, 0, 4))
    return kernel, [x, rows], [padded[8:], padded[rows]]


@case()
def shuffles_and_votes():
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), out: T.Tensor((7, 128), "int32")):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            mine = x[thread]
            for row, shuffle in enumerate([T.shfl_xor, T.shfl_sync, T.shfl_up, T.shfl_down]):
                out[row, thread] = shuffle(mine, 5)
            T.sync_warp()
            out[4, thread] = T.ballot(mine % 2 == 1) >> 1
            out[5, thread] = T.warp_any(thread == 70)
            out[6, thread] = T.ballot(T.elect_lane())

    x, lane = whole(4, 32, dtype="int32", low=0, high=999), torch.arange(32)
    sources = lane ^ 5, lane * 0 + 5, torch.where(lane < 5, lane, lane - 5), torch.where(lane > 26, lane, lane + 5)
    votes = (x % 2 << lane).sum(1) >> 1, torch.arange(4) == 2, torch.ones(4)
    rows = [x[:, source].flatten() for source in sources] + [vote.repeat_interleave(32).int() for vote in votes]
    return kernel, [x.flatten()], [torch.stack(rows)]


@case(*[("add", dtype) for dtype in ("int32", "int64", "float16", "bfloat16", "float32", "float64")])
@case(("max", "int32"), ("min", "int64"))
def atomics(op, dtype):
    atomic = getattr(T, f"atomic_{op}")

    @T.prim_func
    def kernel(x: T.Tensor((4, 32), dtype), in_global: T.Tensor(32, dtype), in_shared: T.Tensor(32, dtype)):
        with T.Kernel(1):
            tile, thread = T.alloc_shared(32, dtype), T.get_thread_binding()
            T.clear(tile)
            T.clear(in_global)
            T.sync_threads()
            atomic(tile[thread % 32], x[thread // 32, thread % 32])
            atomic(in_global[thread % 32], x[thread // 32, thread % 32])
            T.sync_threads()
            T.copy(tile, in_shared)

    x = whole(4, 32, dtype=dtype)
    right = {"add": x.sum(0), "max": x.amax(0).clamp(min=0), "min": x.amin(0).clamp(max=0)}[op].to(x.dtype)
    return kernel, [x], [right, right]


@case()
def a_flag_hands_data_to_another_block():
    @T.prim_func
    def kernel(flag: T.Tensor(1, "int32"), mailbox: T.Tensor(1, "int32"), out: T.Tensor(1, "int32")):
        with T.Kernel(2, threads=32) as block:
            if T.elect() and block == 0:
                mailbox[0] = 42
                T.atomic_exchange(flag[0], 1, "release")
            if T.elect() and block == 1:
                while T.atomic_load(flag[0]) == 0:
                    pass
                out[0] = mailbox[0]

    return kernel, [torch.zeros(1, dtype=torch.int32)], [torch.tensor([42], dtype=torch.int32)] * 2


@case()
def roles_meet_at_a_named_barrier():
    @T.prim_func
    def kernel(x: T.Tensor(512), out: T.Tensor(512)):
        with T.Kernel(1, threads=384):
            tile, ready = T.alloc_shared(512, "float32"), T.alloc_named_barrier(384)
            T.wait_for_prior_grid()
            T.allow_next_grid()
            with T.ws(0):
                T.dec_max_nreg(40)
                T.copy(x, tile)
                T.named_barrier_arrive(ready)
            with T.ws(1, 2):
                T.inc_max_nreg(232)
                T.sync_threads(ready)
                T.copy(tile, out)

    x = torch.randn(512)
    return kernel, [x], [x]


@case()
def prefetches_of_any_run_are_harmless():
    @T.prim_func
    def kernel(x: T.Tensor((2, 131)), out: T.Tensor((2, 131))):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            T.tma_prefetch(x[thread % 3, thread - 4], thread * 2 - 9)
            T.copy(x, out)

    x = whole(2, 131)
    return kernel, [x], [x]


@case()
def warp_sum_and_popcount():
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), sums: T.Tensor(128, "int32"), bits: T.Tensor(128, "int32")):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            sums[thread], bits[thread] = T.warp_sum(x[thread]), T.popcount(x[thread])

    x = whole(128, dtype="int32", low=-(10**6), high=10**6)
    bits = torch.tensor([(value % 2**32).bit_count() for value in x.tolist()], dtype=torch.int32)
    return kernel, [x], [x.view(4, 32).sum(1, dtype=torch.int32).repeat_interleave(32), bits]


@case(*((name,) for name in ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")))
def mma(dtype):
    total = "int32" if "int" in dtype else "float32"

    @T.prim_func
    def kernel(a: T.Tensor((32, 64), dtype), b: T.Tensor((64, 16), dtype), out: T.Tensor((32, 16), total)):
        with T.Kernel(1, threads=64):
            left, right = T.alloc_shared((32, 64), dtype), T.alloc_shared((64, 16), dtype)
            sums = T.alloc_fragment((32, 16), total)
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, sums, clear_accum=True)
            T.copy(sums, out)

    a, b = (whole(*shape, dtype=dtype, low=0 if dtype == "uint8" else -3) for shape in ((32, 64), (64, 16)))
    return kernel, [a, b], [(a.float() @ b.float()).to(getattr(torch, total))]


@case()
def shuffles_in_groups_and_matches():
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), out: T.Tensor((5, 64), "int32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            out[0, thread], out[1, thread] = T.shfl_sync(x[thread], 11, width=8), T.shfl_xor(x[thread], 9, width=8)
            out[2, thread], out[3, thread] = T.shfl_up(x[thread], 3, width=8), T.shfl_down(x[thread], 3, width=8)
            out[4, thread] = TL.match_any_sync(x[thread])

    x, thread = whole(64, dtype="int32", low=-9, high=9), torch.arange(64)
    sources = [thread // 8 * 8 + 3, torch.where(thread & 8 > 0, thread ^ 9, thread)]
    sources += [torch.where(thread % 8 >= 3, thread - 3, thread), torch.where(thread % 8 < 5, thread + 3, thread)]
    matches = ((x.view(2, 32, 1) == x.view(2, 1, 32)).long() << torch.arange(32)).sum(-1).flatten().int()
    return kernel, [x], [torch.stack([*(x[lanes] for lanes in sources), matches])]


@case()
def copies_and_stores_behind_one_arrival():
    @T.prim_func
    def kernel(x: T.Tensor((100, 8), "float32"), out: T.Tensor((128, 8), "float32")):
        with T.Kernel(1, threads=256):
            tile, scales = T.alloc_shared((128, 8), "float32"), T.alloc_shared(128, "float32")
            landed, row = T.alloc_barrier(128), T.get_thread_binding() % 128
            with T.ws(0):
                scales[row] = row
                TL.ptx_cp_async(TL.access_ptr(tile[row, 0], "w", 4), TL.access_ptr(x[row, 0], "r", 4), 4, row > 0)
                with TL.attr("default", "async_scope", 1):
                    for column in T.vectorized(4):
                        tile[row, 4 + column] = x[row, 4 + column]
                TL.cp_async_barrier_noinc(landed)
            with T.ws(1):
                T.mbarrier_wait_parity(landed, 0)
                for i, j in T.Parallel(128, 8):
                    out[i, j] = tile[i, j] + scales[i]

    x = whole(100, 8, low=1)
    copied = torch.cat([x, torch.zeros(28, 8)])
    copied[0, :4] = 0
    return kernel, [x], [copied + torch.arange(128.0)[:, None]]


@case((64,), (32,))
def wgmma_from_within_a_panel(n):
    """Each warpgroup takes half of the columns of a row-major b."""

    @T.prim_func
    def kernel(a: T.Tensor((64, 32), "float16"), b: T.Tensor((32, n), "float16"), out: T.Tensor((64, n), "float32")):
        with T.Kernel(1, threads=256):
            left, right = T.alloc_shared(a.shape, "float16"), T.alloc_shared(b.shape, "float16")
            sums = T.alloc_fragment((64, n), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.wgmma_gemm(left, right, sums, clear_accum=True)
            T.wait_wgmma(0)
            T.copy(sums, out)

    a, b = whole(64, 32, dtype="float16"), whole(32, n, dtype="float16")
    return kernel, [a, b], [a.float() @ b.float()]
