"""A loop or a copy covers exactly what was written, and each iteration and each thread's update counts once."""

import pytest
import torch
from small_kernels import expect, whole
from torch.nn.functional import pad

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize("blocks", [1, 2])
def test_an_index_that_folds_does_not_count_from_the_end(device, blocks):
    x = torch.arange(1.0, 32 * blocks + 1)

    @expect(device, x, torch.stack([x - 1, x * 0, x - 1, x * 0 + x[-1]]), threads=32, blocks=blocks)
    def _(X, Out):
        block, tile = T.get_block_binding(), T.alloc_shared(32, "float32")
        T.copy(X[block * 32 - 1], tile)
        T.copy(tile, Out[0, block * 32])
        T.copy(X[block * 32 - 1 : block * 32 + 31], Out[2, block * 32 : block * 32 + 32])
        for i in T.Parallel(32):
            Out[1, block * 32 + i] = X[i // 32 - 1] + X[-1 if i < 32 else 0] + X[T.max(T.int32(-1), -2)]
            Out[3, block * 32 + i] = X[T.int32(-1)]


@pytest.mark.parametrize("length", [-3, 0, 5, 16, 30])
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_slice_ends_where_it_ends_at_run_time(device, allocate, length):
    x, count = torch.arange(1, 41, dtype=torch.int32), min(max(length, 0), 16)
    x[0] = 2 + length
    right = torch.zeros(5, 40, dtype=torch.int32)
    right[0, :count] = right[1, :count] = x[2 : 2 + count]
    right[1, count:16] = right[2, 2 : 2 + count] = right[3, 2 : 2 + count] = 9
    right[4, :count] = x[2 : 2 + count]

    @expect(device, x, right, threads=32)
    def _(X, Out):
        tile, other = allocate(16, "int32"), T.alloc_shared(40, "int32")
        T.fill(tile, 9)
        T.copy(tile, Out[2, 2 : X[0]])
        T.atomic_add(Out[3, 2 : X[0]], tile)
        T.copy(X[2 : X[0]], Out[4, :16])
        T.copy(X, other)
        T.copy(other[2 : X[0]], tile)  # leaves the rest
        T.copy(tile, Out[1, 0])
        T.copy(X[2 : X[0]], tile)  # reads the rest as zero
        T.copy(tile, Out[0, 0])


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_prefetched_slice_ends_at_run_time(device, target):
    @T.prim_func
    def total(X: T.Tensor((200, 64)), Out: T.Tensor((32, 64)), rows: T.int32):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((32, 64), "float32"), T.alloc_fragment((32, 64), "float32")
            T.clear(sums)
            for k in T.Pipelined(T.ceildiv(rows, 32), num_stages=2):
                T.copy(X[32 * k : T.min(32 * k + 32, rows), :], tile)
                for i, j in T.Parallel(32, 64):
                    sums[i, j] += tile[i, j]
            T.copy(sums, Out)

    x, kernel = whole(200, 64).to(device), tw.compile(total, out_idx=1, target=target)
    assert torch.equal(kernel(x, 70), pad(x[:70], (0, 0, 0, 26)).view(3, 32, 64).sum(0))
    assert "cp.async" in kernel.get_kernel_source()


def test_a_slice_between_two_reads_of_one_element_has_a_known_extent(device):
    @expect(device, torch.arange(3, 43).int(), torch.arange(6, 14).int())
    def _(X, Out):
        assert X[X[0] : X[0] + 8].shape == (8,)
        T.copy(X[X[0] : X[0] + 8], Out)


def test_an_asynchronous_copy_cannot_end_within_a_row():
    with pytest.raises(tw.SimulationError, match="shorter rows"):

        @expect(torch.device("cpu"), torch.full((32,), 7).int(), torch.zeros(16).int())
        def _(X, Out):
            T.async_copy(X[: X[0]], T.alloc_shared(16, "int32"))
            T.ptx_wait_group(0)


def test_a_fragment_behind_a_test_does_not_shorten_its_loop(device):
    x = torch.full((40,), 40, dtype=torch.int32)

    @expect(device, x, torch.tensor([40] * 16 + [1] * 24).int())
    def _(X, Out):
        held = T.alloc_fragment(16, "int32")
        T.copy(X[0], held)
        for i in T.Parallel(X[0]):
            Out[i] = held[i] if i < 16 else 1


def test_loops_reach_the_ends_of_their_types(device):
    @expect(device, torch.tensor([32767], dtype=torch.int16), torch.tensor([32767, 2, 3]).int())
    def _(X, Out):
        for _ in T.Parallel(X[0]):
            T.atomic_add(Out[0], 1)
        if T.elect():
            for _ in range(0, 2**31 - 1, 2**30):
                Out[1] += 1
            for _ in range(2**31 - 6, 2**31 - 1, 2):
                Out[2] += 1


def test_a_thread_counts_each_iteration_once(device):
    x = whole(16)

    @expect(device, x, x.sum().expand(6).clone())
    def _(X, Out):
        held, copied, own = (
            T.alloc_fragment(16, "float32"),
            T.alloc_fragment(16, "float32"),
            T.alloc_local(2, "float32"),
        )
        a, b, c, d = [T.alloc_var("float32") for _ in T.static_range(4)]
        T.copy(X, held)
        T.clear(own)
        for i in T.Parallel(16):
            a += held[i]
            copied[i] = held[i]
        for i in T.Parallel(16):
            new = b + copied[i]
            b = new
        for i in T.Parallel(16):
            own[i % 2] += held[i]
        for i in T.Parallel(16):
            if held[i] != 0:
                c = c + held[i]
        for i in T.Parallel(16):
            before = d
            d += held[i]
            copied[i] = d - before
        for place, value in enumerate([a, b, c, d, own[0] + own[1]]):
            T.atomic_add(Out[place], value)
        for i in T.Parallel(16):
            T.atomic_add(Out[5], copied[i])


def test_each_thread_does_an_operation_on_its_own_operands(device):
    x = whole(128, 4)
    right = torch.cat([x.flip(0), x[:, :1].expand(128, 4), x.sum(0).expand(2, 4), x[:, 0].sum().expand(1, 4)])

    @expect(device, x, right)
    def _(X, Out):
        thread, own = T.get_thread_binding(), T.alloc_local(4, "float32")
        T.copy(X[thread, :], Out[127 - thread, :])
        T.fill(Out[128 + thread, :], X[thread, 0])
        T.copy(X[thread, :], own)
        T.atomic_add(Out[256, :], own)
        T.atomic_add(Out[257, :], X[thread, :])
        T.atomic_add(Out[258, :], X[thread, 0] * 1)


def test_an_operation_on_the_blocks_operands_happens_once(device):
    @expect(device, torch.tensor([3.0]), torch.tensor([4.0]))
    def _(X, Out):
        T.atomic_add(Out, X)
        T.atomic_add(Out, 1)


@T.macro
def by_one_thread(held, thread, X):
    if thread == 5:
        held[0] = 7


@T.macro
def by_a_test_on_data(held, thread, X):
    if X[thread] == 70:
        held[0] = 7


@T.macro
def by_one_warp(held, thread, X):
    if thread < 32:
        T.fill(held, 7)


@pytest.mark.parametrize("size", [1, 8, 200])
@pytest.mark.parametrize("change", [by_one_thread, by_a_test_on_data, by_one_warp])
def test_all_threads_see_what_some_store_in_a_fragment(device, change, size):
    @expect(device, torch.arange(128.0), torch.full((129,), 7.0))
    def _(X, Out):
        held, top = T.alloc_fragment(size, "float32"), T.alloc_fragment(1, "float32")
        T.clear(held)
        change(held, T.get_thread_binding(), X)
        for i in T.Parallel(128):
            Out[i] = held[0]
        T.reduce_max(held, top)
        T.copy(top, Out[128])


def test_a_view_sees_what_some_store_in_its_fragment(device):
    @expect(device, torch.zeros(1), torch.tensor([0.0, 0, 0, 7, 0, 0]))
    def _(X, Out):
        held = T.alloc_fragment((2, 3), "float32")
        T.clear(held)
        if T.get_thread_binding() > 0:
            held[1, 0] = 7
        T.copy(T.reshape(held, (6,)), Out)


def test_threads_hand_over_their_own_elements_of_a_fragment(device):
    x = whole(128)

    @expect(device, x, x.flip(0) + x[3] + x[int(x[0]) + 3])
    def _(X, Out):
        held, one, thread = T.alloc_fragment(128, "float32"), T.alloc_fragment(1, "float32"), T.get_thread_binding()
        held[thread] = X[thread]
        if thread == 3:
            one[0] = X[thread]
        other = T.alloc_fragment(1, "float32")
        if thread == T.int32(X[0]) + 3:
            other[0] = X[thread]
        Out[thread] = held[127 - thread] + one[0] + other[0]


def test_a_fragment_may_serve_as_each_threads_own(device):
    x = whole(128)

    @expect(device, x, x + (x > 0) + (torch.arange(128) == 0))
    def _(X, Out):
        value, flag, thread = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32"), T.get_thread_binding()
        value[0] = X[thread]
        T.clear(flag)
        if value[0] > 0:
            flag[0] = 1
        if thread == 0:
            value[0] += 1
        Out[thread] = value[0] + flag[0]


def test_a_whole_tensor_gets_each_threads_own_value(device):
    x = whole(128)

    @expect(device, x, torch.tensor([x.sum(), (x > 0).sum(), x.sum(), 127 * 64, 128, x.sum()]))
    def _(X, Out):
        thread, own = T.get_thread_binding(), T.alloc_local(1, "float32")
        share, flag, total = T.alloc_var("float32"), T.alloc_var("float32"), T.alloc_var("float32")
        for i in T.Parallel(128):
            share += X[i]
        if X[thread] > 0:
            flag = 1
        own[0] = X[thread]
        T.reduce_sum(X, total)
        T.atomic_add(Out[0:1], share)
        T.atomic_add(Out[1:2], flag)
        T.atomic_add(Out[2:3], own[0] * 1)
        T.atomic_add(Out[3:4], T.atomic_add(Out[4], 1, return_prev=True))
        T.atomic_add(Out[5:6], total)  # the block's, and so added once


def test_a_flag_that_the_threads_add_up_is_set_in_one(device):
    @expect(device, torch.arange(16.0), torch.tensor([1.0, 15, 120]))
    def _(X, Out):
        held, own = T.alloc_fragment(16, "float32"), T.alloc_local(1, "float32")
        found, top, share = T.alloc_var("float32"), T.alloc_var("float32"), T.alloc_var("float32")
        T.copy(X, held)
        for i in T.Parallel(16):
            if held[i] == 5:
                found = 1
            top = T.max(top, held[i] * (i == 15))
        for i in T.Parallel(16):
            own[0] = X[i]
            share += own[0]
        for place, value in enumerate([found, top, share]):
            T.atomic_add(Out[place], value)


def test_a_role_without_barriers_counts_each_iteration_once(device):
    @expect(device, torch.ones(16), torch.tensor([16.0]))
    def _(X, Out):
        with T.ws(0, auto_sync=False):
            share = T.alloc_var("float32")
            for i in T.Parallel(16):
                share += X[i]
            T.atomic_add(Out[0], share)


def test_a_slice_that_ends_with_its_tensor_costs_nothing():
    def source(end):
        @T.prim_func
        def load(X: T.Tensor((16, 200)), Out: T.Tensor((16, 256))):
            with T.Kernel(4) as block:
                tile = T.alloc_shared((16, 64), "float32")
                T.copy(X[:, 64 * block : end(64 * block)], tile)
                T.copy(tile, Out[0, 64 * block])

        return tw.compile(load).get_kernel_source()

    ends = lambda x: x + 64, lambda x: T.min(x + 64, 200), lambda x: x + T.min(64, 200 - x)
    assert len(set(map(source, ends))) == 1


def test_some_threads_read_a_fragment_that_all_have_filled(device):
    x = whole(48)

    @expect(device, x, x[:33])
    def _(X, Out):
        held, thread = T.alloc_fragment(48, "float32"), T.get_thread_binding()
        T.copy(X, held)
        if thread < 33:
            Out[thread] = held[thread]


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_run_time_extent_faces_an_extent_of_one(device, rows):
    x = torch.full((2, 8), rows, dtype=torch.int32) + torch.arange(8, dtype=torch.int32)
    taken = x[0] if rows else 0 * x[0]

    @expect(device, x, torch.stack([taken, taken, 0 * taken]))
    def _(X, Out):
        tile = T.alloc_shared((1, 8), "int32")
        T.copy(X[: X[0, 0], :], tile)
        T.copy(tile, Out[0, 0])
        T.copy(X[0:1, :], Out[1 : 1 + X[0, 0], :])


def test_loops_of_one_element_and_of_skipped_iterations(device):
    @expect(device, torch.tensor([5.0]), torch.tensor([5.0, 4, 1]), threads=1)
    def _(X, Out):
        own, total = T.alloc_local(1, "float32"), T.alloc_local(1, "float32")
        own[0] = X[0]
        T.reduce_sum(own, total)
        Out[0] = total[0]
        for i, j in T.grid(2, 3):
            if i == j:
                continue
            Out[1] += 1
        for i in T.grid(3):
            if i == 1:
                break
            Out[2] += 1


def test_separate_threads_keep_their_own_values_in_a_fragment(device):
    @expect(device, torch.tensor([3.0, 4]), torch.tensor([4.0, 6]), threads=2)
    def _(X, Out):
        filled, stored, thread = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32"), T.get_thread_binding()
        if thread == 0:
            T.fill(filled, X[0])
            stored[0] = 1
        else:
            T.fill(filled, X[1])
            stored[0] = 2
        Out[thread] = filled[0] + stored[0]
