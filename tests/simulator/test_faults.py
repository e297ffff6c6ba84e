"""A small kernel for each fault that the simulator reports. Without its fault, each copies `x` to `out`."""

import pytest
import torch
from marked_lines import marks

import tilewright as tw
import tilewright.language as T

Square = T.Tensor((64, 64), "float16")
FAULTS = {}


def fault(kind, words):
    """The report must be of this kind, hold these words, and name the lines marked `here` and `there`."""

    def register(body):
        FAULTS[body.__name__] = T.macro(body), kind, words

    return register


def tile():
    return T.alloc_shared((64, 64), "float16")


def loaded(x):
    target, full = tile(), T.alloc_barrier(128)
    T.tma_copy(x, target, full)
    T.mbarrier_arrive(full)
    T.mbarrier_wait_parity(full, 0)
    return target


@T.macro
def identity():
    ones = tile()
    for i, j in T.Parallel(64, 64):
        ones[i, j] = i == j
    return ones


@fault("race", "`shared`")
def read_before_the_other_role_has_written(x, out, broken):
    with T.Kernel(1, threads=256):
        shared, ready = tile(), T.alloc_barrier(128)
        with T.ws(0):
            T.copy(x, shared)  # here
            T.mbarrier_arrive(ready)
        with T.ws(1):
            if not broken:
                T.mbarrier_wait_parity(ready, 0)
            T.copy(shared, out)  # there


@fault("race", "`shared`")
def overwritten_while_the_other_role_reads(x, out, broken):
    with T.Kernel(1, threads=256):
        shared, done = tile(), T.alloc_named_barrier(256)
        T.copy(x, shared)
        with T.ws(0):
            T.copy(shared, out)  # here
            T.named_barrier_arrive(done)
        with T.ws(1):
            if not broken:
                T.sync_threads(done)
            T.clear(shared)  # there


@fault("race", "warp")
def no_barrier_between_warps(x, out, broken):
    with T.Kernel(1), T.ws(0, auto_sync=False):
        shared = tile()
        for i, j in T.Parallel(64, 64):
            shared[j, i] = x[j, i]  # here
        if not broken:
            T.sync_threads()
        T.copy(shared, out)  # there


@fault("race", "block 1")
def race_in_another_blocks_shared_memory(x, out, broken):
    with T.ClusterKernel(2, cluster_dims=2) as block:
        inbox = tile()
        T.cluster_sync()
        if block == 0:
            T.copy(x, T.remote(inbox, 1))  # here
        if not broken:
            T.cluster_sync()
        if block == 1:
            T.copy(inbox, out)  # there
        T.cluster_sync()


@fault("race", "`out`")
def race_in_global_scratch(x, out, broken):
    with T.Kernel(2) as block:
        flag = T.make_tensor(x.address + 2 * 64 * 64, 1, "int32")
        if block == 0:
            T.clear(out)  # here
            T.sync_threads()
            if T.elect():
                T.atomic_exchange(flag[0], 1, "relaxed" if broken else "release")
        else:
            while T.atomic_load(flag[0]) == 0:
                pass
            T.copy(x, out)  # there


@fault("race", "several threads")
def lanes_store_to_one_element(x, out, broken):
    with T.Kernel(1, threads=32):
        lane = T.get_thread_binding()
        for i in range(128):
            out[i // 2, i % 2 * 32 + (0 if broken else lane)] = x[i // 2, i % 2 * 32 + lane]  # here


@fault("race", "a TMA load")
def tile_read_before_its_load_is_awaited(x, out, broken):
    with T.Kernel(1):
        shared, full = tile(), T.alloc_barrier(128)
        T.tma_copy(x, shared, full)  # here
        T.mbarrier_arrive(full)
        if not broken:
            T.mbarrier_wait_parity(full, 0)
        T.copy(shared, out)  # there


@fault("race", "a cp.async")
def tile_read_before_its_copy_is_awaited(x, out, broken):
    with T.Kernel(1):
        shared = tile()
        T.async_copy(x, shared)  # here
        T.ptx_wait_group(int(broken))
        T.copy(shared, out)  # there


@fault("race", "a TMA store")
def tile_overwritten_before_its_store_is_awaited(x, out, broken):
    with T.Kernel(1):
        shared = loaded(x)
        if T.elect():
            T.tma_store(shared, out)  # here
            T.tma_store_wait(int(broken))
        T.clear(shared)  # there


@fault("race", "a wgmma")
def operand_overwritten_before_its_product_is_awaited(x, out, broken):
    with T.Kernel(1):
        shared, sums = loaded(x), T.alloc_fragment((64, 64), "float32")
        T.wgmma_gemm(shared, identity(), sums, clear_accum=True)  # here
        T.wait_wgmma(int(broken))
        T.clear(shared)  # there
        T.wait_wgmma(0)
        T.copy(sums, out)


@fault("use before wait", "`sums`")
def accumulator_read_before_its_wait(x, out, broken):
    with T.Kernel(1):
        sums = T.alloc_fragment((64, 64), "float32")
        T.wgmma_gemm(loaded(x), identity(), sums, clear_accum=True)  # here
        T.wait_wgmma(int(broken))
        T.copy(sums, out)  # there


@fault("use before wait", "`held`")
def register_operand_overwritten_before_its_wait(x, out, broken):
    with T.Kernel(1):
        held, sums = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.copy(x, held)
        T.wgmma_gemm(held, identity(), sums, clear_accum=True)  # here
        T.wait_wgmma(int(broken))
        T.clear(held)  # there
        T.wait_wgmma(0)
        T.copy(sums, out)


@fault("missing proxy fence", "T.fence_proxy_async()")
def stores_hidden_from_tma(x, out, broken):
    with T.Kernel(1), T.ws(0, auto_sync=False):
        shared = tile()
        T.copy(x, shared)  # here
        if not broken:
            T.fence_proxy_async()
        T.sync_threads()
        if T.elect():
            T.tma_store(shared, out)  # there
            T.tma_store_wait(0)


@fault("missing proxy fence", "a wgmma")
def stores_hidden_from_wgmma(x, out, broken):
    with T.Kernel(1, threads=256):
        shared, ones, ready = tile(), identity(), T.alloc_barrier(128)
        with T.ws(0):
            T.copy(x, shared)  # here
            if not broken:
                T.fence_proxy_async()
            T.mbarrier_arrive(ready)
        with T.ws(1):
            sums = T.alloc_fragment((64, 64), "float32")
            T.mbarrier_wait_parity(ready, 0)
            T.wgmma_gemm(shared, ones, sums, clear_accum=True)  # there
            T.wait_wgmma(0)
            T.copy(sums, out)


@T.macro
def refill_after_reading(x, out, auto_sync, fence):
    with T.Kernel(1, threads=256):
        shared, full, empty = T.alloc_shared((32, 64), "float16"), T.alloc_barrier(128), T.alloc_barrier(128)
        with T.ws(0):
            for half in range(2):
                T.mbarrier_wait_parity(empty, 1 - half)
                T.tma_copy(x[32 * half, 0], shared, full)  # here
                T.mbarrier_arrive(full)
        with T.ws(1, auto_sync=auto_sync):
            for half in range(2):
                T.mbarrier_wait_parity(full, half)
                T.copy(shared, out[32 * half, 0])  # there
                if fence:
                    T.fence_proxy_async()
                T.mbarrier_arrive(empty)


@fault("missing proxy fence", "which warp 4 of block 0 reads")
def tma_overtakes_a_load(x, out, broken):
    refill_after_reading(x, out, auto_sync=False, fence=not broken)


@fault("missing proxy fence", "a TMA load")
def the_compiler_fences_a_role_that_lets_it(x, out, broken):
    refill_after_reading(x, out, auto_sync=not broken, fence=False)


@fault("missing proxy fence", "global_memory=True")
def a_fence_for_shared_memory_leaves_global_stores_hidden(x, out, broken):
    with T.Kernel(1), T.ws(0, auto_sync=False):
        shared, full = tile(), T.alloc_barrier(128)
        T.copy(x, out)  # here
        T.fence_proxy_async(global_memory=not broken)
        T.sync_threads()
        T.tma_copy(out, shared, full)  # there
        T.mbarrier_arrive(full)
        T.mbarrier_wait_parity(full, 0)


@T.macro
def hand_over_in_a_cluster(x, out, releases, acquires):
    with T.ClusterKernel(2, cluster_dims=2) as block:
        inbox, filled = tile(), T.alloc_barrier(128)
        if block == 0:
            T.copy(x, T.remote(inbox, 1))  # here
            T.mbarrier_arrive(filled, 1, cluster_scope=releases)
        else:
            T.mbarrier_wait_parity(filled, 0, cluster_scope=acquires)
            T.copy(inbox, out)  # there
        T.cluster_sync()


@fault("missing release", "cluster_scope=True")
def an_arrival_at_the_scope_of_its_block(x, out, broken):
    hand_over_in_a_cluster(x, out, releases=not broken, acquires=True)


@fault("missing release", "cluster_scope=True")
def a_wait_at_the_scope_of_its_block(x, out, broken):
    hand_over_in_a_cluster(x, out, releases=True, acquires=not broken)


@fault("missing release", "only the copies")
def an_arrival_after_copies_does_not_carry_stores(x, out, broken):
    with T.Kernel(1, threads=256):
        shared, ready = tile(), T.alloc_barrier(128)
        with T.ws(0, auto_sync=False):
            T.copy(x, shared)  # here
            (T.mbarrier_arrive_after_copies if broken else T.mbarrier_arrive)(ready)
        with T.ws(1):
            T.mbarrier_wait_parity(ready, 0)
            T.copy(shared, out)  # there


@fault("race", "T.sync_warp()")
def no_barrier_between_the_lanes_of_a_warp(x, out, broken):
    with T.Kernel(1), T.ws(0, auto_sync=False):
        shared, thread = tile(), T.get_thread_binding()
        for i in range(32):
            shared[2 * i + thread // 64, thread % 64] = x[2 * i + thread // 64, thread % 64]  # here
        if not broken:
            T.sync_warp()
        for i in range(32):
            out[2 * i + thread // 64, thread % 64 ^ 1] = shared[2 * i + thread // 64, thread % 64 ^ 1]  # there


@fault("race", "updates")
def a_plain_load_beside_an_atomic(x, out, broken):
    with T.Kernel(1, threads=256):
        count = T.make_tensor(x.address + 2 * 64 * 64, 1, "int32")
        with T.ws(0):
            T.atomic_add(count[0], 1)  # here
        with T.ws(1):
            seen = count[0] if broken else T.atomic_load(count[0])  # there
            for i, j in T.Parallel(64, 64):
                out[i, j] = x[i, j] if seen >= 0 else 0


@fault("deadlock", "lacks 1 of 129 arrivals")
def an_arrival_too_few(x, out, broken):
    with T.Kernel(1):
        ready = T.alloc_barrier(128 + broken)
        T.mbarrier_arrive(ready)
        T.mbarrier_wait_parity(ready, 0)  # here
        T.copy(x, out)


@fault("deadlock", "128 of its 256 threads")
def each_role_waits_for_the_other(x, out, broken):
    with T.Kernel(1, threads=256):
        first, second = T.alloc_named_barrier(256), T.alloc_barrier(128)
        with T.ws(0):
            if not broken:
                T.mbarrier_arrive(second)
            T.sync_threads(first)  # here
        with T.ws(1):
            T.mbarrier_wait_parity(second, 0)
            T.named_barrier_arrive(first)
            T.copy(x, out)


@fault("wrong count", "128 arrivals")
def too_many_arrivals(x, out, broken):
    with T.Kernel(1):
        ready = T.alloc_barrier(100 if broken else 128)
        T.mbarrier_arrive(ready)  # here
        T.copy(x, out)


@T.macro
def load_expecting(x, out, size):
    with T.Kernel(1):
        shared, full = tile(), T.alloc_barrier(1)
        if T.elect():
            T.mbarrier_arrive_expect_tx(full, size)
            T.tma_load(x, shared, full)
        T.mbarrier_wait_parity(full, 0)  # here
        T.copy(shared, out)


@fault("wrong byte count", "expects 16 more bytes")
def too_many_bytes_expected(x, out, broken):
    load_expecting(x, out, 8192 + 16 * broken)


@fault("wrong byte count", "got 4096 more bytes")
def too_few_bytes_expected(x, out, broken):
    load_expecting(x, out, 8192 - 4096 * broken)


@fault("early exit", "a TMA store")
def exit_during_a_store(x, out, broken):
    with T.Kernel(1):
        shared = loaded(x)
        if T.elect():
            T.tma_store(shared, out)  # here
            T.tma_store_wait(int(broken))


@fault("early exit", "a TMA load")
def exit_during_a_load(x, out, broken):
    with T.Kernel(1):
        shared, full = tile(), T.alloc_barrier(128)
        T.tma_copy(x, shared, full)  # here
        T.mbarrier_arrive(full)
        T.copy(x, out)
        if not broken:
            T.mbarrier_wait_parity(full, 0)


@fault("early exit", "block 1")
def exit_before_an_arrival_from_another_block(x, out, broken):
    with T.ClusterKernel(2, cluster_dims=2) as block:
        emptied = T.alloc_barrier(128)
        if block == 0:
            T.copy(x, out)
            T.mbarrier_arrive(emptied, 1)  # here
        elif not broken:
            T.mbarrier_wait_parity(emptied, 0)


@fault("unwritten memory", "`shared`")
def a_zero_weight_does_not_hide_unwritten_memory(x, out, broken):
    with T.Kernel(1):
        shared, held = tile(), T.alloc_fragment((64, 64), "float16")
        T.copy(x[:32, :], shared[:32, :])
        T.copy(shared, held)  # here
        for i, j in T.Parallel(64, 64):
            kept = held[i, j] * (i < 32) if broken else T.if_then_else(i < 32, held[i, j], 0)
            held[i, j] = kept + x[i, j] * (i >= 32)
        T.copy(held, out)  # there


@fault("unwritten memory", "`sums`")
def a_fragment_that_was_never_cleared(x, out, broken):
    with T.Kernel(1):
        sums = T.alloc_fragment((64, 64), "float16")
        if not broken:
            T.clear(sums)
        for i, j in T.Parallel(64, 64):
            sums[i, j] += x[i, j]  # here
        T.copy(sums, out)  # there


@fault("misaligned", "column 4")
def tma_box_between_chunks(x, out, broken):
    with T.Kernel(1):
        shared, full, column = tile(), T.alloc_barrier(128), T.alloc_var("int32", 4 * broken)
        T.tma_copy(x[0, column], shared, full)  # here
        T.mbarrier_arrive(full)
        T.mbarrier_wait_parity(full, 0)
        T.copy(shared, out)


@fault("misaligned", "4 bytes")
def word_between_words(x, out, broken):
    with T.Kernel(1):
        offset = T.alloc_var("int32", 2 * broken)
        source, target = T.make_tensor(x.address + offset, 2048, "int32"), T.make_tensor(out.address, 2048, "int32")
        for i in range(T.get_thread_binding(), 2048, 128):
            target[i] = source[i]  # here


@fault("out of bounds", "`shared`")
def past_the_end_of_a_tile(x, out, broken):
    with T.Kernel(1):
        shared, shift = tile(), T.alloc_var("int32", int(broken))
        T.copy(x, shared)
        for i, j in T.Parallel(64, 64):  # here
            out[i, j] = shared[i + shift, j]


@fault("out of bounds", "`neighbour`")
def into_the_next_tile(x, out, broken):
    with T.Kernel(1):
        shared, neighbour, shift = tile(), tile(), T.alloc_var("int32", int(broken))
        T.copy(x, shared)
        T.clear(neighbour)
        for i, j in T.Parallel(64, 64):  # here
            out[i, j] = shared[i + shift, j]


@fault("out of bounds", "`row`")
def past_the_end_of_a_local_array(x, out, broken):
    with T.Kernel(1, threads=64):
        row, shift, i = T.alloc_local(64, "float16"), T.alloc_var("int32", int(broken)), T.get_thread_binding()
        for j in range(64):
            row[j + shift] = x[i, j]  # here
        for j in range(64):
            out[i, j] = row[j]


@fault("out of bounds", "in no buffer")
def an_unmapped_address(x, out, broken):
    with T.Kernel(1):
        address = T.alloc_var("int64", 4096 if broken else x.address)
        T.copy(T.make_tensor(address, (64, 64), "float16"), out)  # here


@fault("out of bounds", "no rank 2")
def a_block_beyond_the_cluster(x, out, broken):
    with T.ClusterKernel(2, cluster_dims=2) as block:
        ready = T.alloc_barrier(128)
        T.mbarrier_arrive(ready, block + 1 if broken else 1 - block)  # here
        T.mbarrier_wait_parity(ready, 0)
        T.copy(x, out)


@fault("divergence", "warp")
def shuffle_in_half_a_warp(x, out, broken):
    with T.Kernel(1, threads=64):
        i, limit = T.get_thread_binding(), T.alloc_var("int32", 48 if broken else 64)
        if i < limit:
            for j in range(64):
                out[i, j] = T.shfl_xor(x[i ^ 1, j], 1)  # here


@fault("divergence", "T.uniform")
def a_uniform_value_in_half_a_warp(x, out, broken):
    with T.Kernel(1, threads=64):
        i, limit = T.get_thread_binding(), T.alloc_var("int32", 48 if broken else 64)
        if i < limit:
            columns = T.uniform(limit)  # here
            for j in range(columns):
                out[i, j] = x[i, j]


def test_a_uniform_value_waits_for_a_lane_that_lags():
    @T.prim_func
    def kernel(x: T.Tensor(1, "int32"), out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=256):
            ready = T.alloc_barrier(128)
            with T.ws(0, auto_sync=False):
                if T.thread_in_role() < 32:
                    if T.elect():
                        T.mbarrier_wait_parity(ready[0], 0)
                    out[T.thread_in_role()] = T.uniform(x[0])
            with T.ws(1, auto_sync=False):
                T.mbarrier_arrive(ready[0])

    compiled = tw.compile(kernel)
    for seed in range(8):
        out = torch.zeros(32, dtype=torch.int32)
        with tw.simulate(seed=seed):
            compiled(torch.full((1,), 7, dtype=torch.int32), out)
        assert (out == 7).all()


@fault("divergence", "differs")
def a_uniform_value_that_is_not(x, out, broken):
    with T.Kernel(1, threads=256):
        half = T.uniform(T.get_thread_binding() // (64 if broken else 128))  # here
        for i in range(32):
            out[32 * half + i, T.get_thread_binding() % 64] = x[32 * half + i, T.get_thread_binding() % 64]


@fault("assertion", "too large")
def failed_assertion(x, out, broken):
    with T.Kernel(1):
        assert T.get_thread_binding() < T.alloc_var("int32", 128 - broken), "too large"  # here
        T.copy(x, out)


def run(body, broken, device="cpu"):
    @T.prim_func
    def kernel(x: Square, out: Square):
        body(x, out, broken)

    x = torch.cat([torch.randn(64, 64), torch.zeros(1, 64)]).to(device, torch.float16)[:64]  # a flag lies behind it
    out = torch.full_like(x, torch.nan)
    tw.compile(kernel)(x, out)
    return x, out


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_under_any_schedule(name):
    body, kind, words = FAULTS[name]
    for seed in range(4):
        with tw.simulate(seed=seed), pytest.raises(tw.SimulationError) as caught:
            run(body, broken=True)
        error = caught.value
        assert error.kind == kind and words in error.message, error
        assert marks(error.site, error.earlier) == ({"here", "there"} if error.earlier else {"here"}), error
        assert f'File "{__file__}", line {error.site.line}' in str(error)


@pytest.mark.parametrize("name", FAULTS)
def test_without_its_fault_a_kernel_is_right(device, name):
    x, out = run(FAULTS[name][0], broken=False, device=device)
    assert torch.equal(out, x)
