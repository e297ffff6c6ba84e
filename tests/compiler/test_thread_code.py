"""Code that is written thread by thread, or for a layout that its author knows."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as T


def row_copier(shift):
    @T.prim_func
    def kernel(X: T.Tensor(2048, T.float16), Out: T.Tensor(2048, T.float16)):
        with T.Kernel(2, threads=64) as block:
            me, row = T.get_thread_binding(), T.alloc_local(8, T.float16)
            for part in T.unroll(2):
                for v in T.vectorized(8):
                    row[v] = X[block * 1024 + part * 512 + me * 8 + v]
                for v in T.vectorized(8):
                    Out[block * 1024 + part * (512 - shift) + me * 8 + v] = row[v]

    return tw.compile(kernel)


@pytest.mark.parametrize("shift", [0, 8])
def test_vectors_are_wide_and_only_threads_that_meet_wait(device, shift):
    kernel, x = row_copier(shift), torch.arange(2048, device=device).half()
    kernel(x, out := torch.zeros_like(x))
    halves, rows = x.view(2, 2, 512), out.view(2, 1024)
    assert torch.equal(rows[:, : 1024 - shift], torch.cat([halves[:, 0, : 512 - shift], halves[:, 1]], 1))
    source = kernel.get_kernel_source()
    assert "ld.global.v4" in source and "st.global.v4" in source
    assert len(re.findall(r"named_barrier_\(0", source)) == bool(shift)


def test_a_reshaped_fragment_is_reduced_in_its_registers(device):
    @tw.jit
    def centred(X: T.Tensor((16, 256), T.bfloat16)):
        Out = T.empty((16, 256), T.float32)
        with T.Kernel(1):
            tile, largest = T.alloc_fragment((16, 256), T.bfloat16), T.alloc_fragment((16, 8), T.float32)
            T.copy(X, tile)
            T.reduce_max(T.reshape(tile, (16, 8, 32)), largest, dim=2)
            for i, j in T.Parallel(16, 256):
                Out[i, j] = tile[i, j] - largest[i, j // 32]
        return Out

    x = torch.randn(16, 8, 32, device=device).bfloat16()
    assert torch.equal(centred(x.view(16, 256)), (x.float() - x.amax(2, keepdim=True)).view(16, 256))
    assert "exchange" not in centred.get_kernel_source(x.view(16, 256))


def column_sums(holder):
    @T.prim_func
    def kernel(X: T.Tensor((8, 128), T.int32), Out: T.Tensor(128, T.int32)):
        with T.Kernel(1):
            tile, sums = T.alloc_fragment((8, 128), T.int32), T.alloc_fragment(128, T.int32)
            T.annotate_layout({tile: T.Fragment((8, 128), forward_fn=holder)})
            T.copy(X, tile)
            T.clear(sums)
            for i, j in T.Parallel(8, 128):
                sums[j] += tile[i, j]
            T.copy(sums, Out)

    return tw.compile(kernel, out_idx=1)


def test_iterations_may_update_one_element_only_within_one_thread(device):
    x = torch.randint(-99, 99, (8, 128), dtype=torch.int32, device=device)
    assert torch.equal(column_sums(lambda i, j: (j, i))(x), x.sum(0).int())
    with pytest.raises(tw.KernelError, match="several iterations"):
        column_sums(lambda i, j: (i * 16 + j // 8, j % 8))


def test_roles_may_share_the_names_of_their_own_state(device):
    """What two warpgroups have set alike is the same for both, though the third has another value."""

    @T.prim_func
    def kernel(X: T.Tensor((3, 256), T.int32), Out: T.Tensor((2, 256), T.int32)):
        with T.Kernel(1, threads=384):
            row = T.alloc_local(1, T.int32)
            if T.get_thread_binding() < 128:
                row[0] = 1
                if row[0] > 0:
                    T.copy(X[row[0], :], Out[0, :])
            else:
                row[0] = X[0, 0]
                if row[0] > 0:
                    for i in T.Parallel(256):
                        Out[1, i] = X[row[0], i]

    x = torch.arange(2, 770, dtype=torch.int32, device=device).view(3, 256)
    assert torch.equal(tw.compile(kernel, out_idx=1)(x), x[1:])


def test_budgets_for_a_larger_block_are_dropped(device):
    @T.prim_func
    def kernel(X: T.Tensor(256, T.int32)):
        with T.Kernel(1, threads=256):
            with T.ws(0):
                T.dec_max_nreg(24)
            with T.ws(1):
                T.inc_max_nreg(240)
                T.fill(X, 7)

    compiled = tw.compile(kernel)
    compiled(x := torch.zeros(256, dtype=torch.int32, device=device))
    assert x.tolist() == [7] * 256 and "setmaxnreg" not in compiled.get_kernel_source()


def test_copies_between_variables_tables_and_elements(device):
    @T.prim_func
    def kernel(Table: T.Tensor([1], T.ptr), Out: T.Tensor(33, T.float32)):
        with T.Kernel(1, threads=32):
            X, tile, first = T.make_tensor(Table[0], (32,)), T.alloc_shared(32, T.float32), T.alloc_var(T.float32)
            T.async_copy(X, tile)
            T.copy(X[0:1], first)
            T.ptx_wait_group(0)
            for i in T.Parallel(32):
                X = tile[i]  # a scalar may hide a tensor's name
                Out[i] = X
            T.copy(first, Out[32])

    x = torch.randn(32, device=device)
    out = tw.compile(kernel, out_idx=1)(torch.tensor([x.data_ptr()], device=device))
    assert torch.equal(out, torch.cat([x, x[:1]]))


@pytest.mark.parametrize("bound", [64, 61])
def test_accesses_under_a_test_are_wide_if_it_holds_for_whole_vectors(device, bound):
    @T.prim_func
    def kernel(X: T.Tensor((16, 128), T.float16), Out: T.Tensor((16, 128), T.float16), rows: T.int32):
        with T.Kernel(1):
            for i, j in T.Parallel(16, 128):
                if i < rows and j < bound:
                    Out[i, j] = X[i, j] * 2

    compiled, x = tw.compile(kernel), torch.randn(16, 128, device=device).half()
    compiled(x, out := torch.zeros_like(x), 11)
    assert torch.equal(out, torch.nn.functional.pad(x[:11, :bound] * 2, (0, 128 - bound, 0, 5)))
    assert ("st.global.v4" in compiled.get_kernel_source()) == (bound == 64)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tensor_from_a_table_is_read_wide_if_it_is_aligned(device, offset):
    @T.prim_func
    def kernel(Table: T.Tensor([1], T.ptr), Out: T.Tensor(1024, T.float16)):
        with T.Kernel(1):
            T.copy(T.make_tensor(Table[0], (1024,), T.float16), Out)

    compiled, x = tw.compile(kernel, out_idx=1), torch.randn(1025, device=device).half()[offset:][:1024]
    assert torch.equal(compiled(torch.tensor([x.data_ptr()], device=device)), x)
    assert "ld.global.v4" in compiled.get_kernel_source()


def test_rows_of_a_fragment_are_picked_in_its_registers(device):
    @tw.jit
    def weighted(X: T.Tensor((4, 256), T.int32)):
        Out = T.empty((256,), T.int32)
        with T.Kernel(1):
            rows, total = T.alloc_fragment((4, 256), T.int32), T.alloc_fragment(256, T.int32)
            T.copy(X, rows)
            T.clear(total)
            for i in T.serial(4):
                for j in T.Parallel(256):
                    total[j] += rows[i, j] * i
            T.copy(total, Out)
        return Out

    x = torch.randint(-99, 99, (4, 256), dtype=torch.int32, device=device)
    assert torch.equal(weighted(x), x[1] + 2 * x[2] + 3 * x[3])
    assert "exchange" not in weighted.get_kernel_source(x)


@pytest.mark.parametrize("is_fast", [False, True])
def test_math_is_approximate_only_on_request(device, is_fast):
    @T.prim_func
    def kernel(X: T.Tensor(128, T.float32), Out: T.Tensor(128, T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(128):
                Out[i] = (T.exp(X[i]) + T.log(X[i]) + T.log2(X[i])) / X[i]

    compiled = tw.compile(kernel, out_idx=1, pass_configs={"tl.enable_fast_math": is_fast})
    x = torch.rand(128, device=device) * 5 + 1
    torch.testing.assert_close(compiled(x), (x.exp() + x.log() + x.log2()) / x)
    assert ("div.rn.f32" in compiled.get_ptx()) != is_fast


def handed_over(**pass_configs):
    @T.prim_func
    def kernel(X: T.Tensor(128, T.int32), Out: T.Tensor(128, T.int32)):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared(128, T.int32)
            with T.ws(0):
                T.copy(X, tile)
                T.sync_threads()
            with T.ws(1):
                T.sync_threads()
                T.copy(tile, Out)

    return tw.compile(kernel, out_idx=1, pass_configs=pass_configs)


def test_the_barriers_of_two_roles_meet_only_on_request(device):
    x = torch.arange(128, dtype=torch.int32, device=device)
    assert torch.equal(handed_over(**{"tl.disable_thread_storage_sync": True})(x), x)
    with pytest.raises(tw.SimulationError):
        handed_over()(x.cpu())


def test_vectors_of_a_fragment_stay_in_its_registers(device):
    @tw.jit
    def product(A: T.Tensor((64, 64), T.float16)):
        Out = T.empty((64, 64), T.float32)
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            for i, j in T.Parallel(64, 16):
                for v in T.vectorized(4):
                    Out[j * 4 + v, i] = acc[i, j * 4 + v]
        return Out

    a = torch.randint(-4, 5, (64, 64), device=device).half()
    assert torch.equal(product(a), (a.float() @ a.float()).T)
    assert "exchange" not in product.get_kernel_source(a)


@pytest.mark.parametrize("length", [60, 56])
def test_whole_rows_are_loaded_into_longer_ones(device, length):
    @T.prim_func
    def kernel(X: T.Tensor((16, length), T.float16), Out: T.Tensor((16, 64), T.float16)):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 64), T.float16)
            for i in T.Pipelined(2, num_stages=2):
                T.copy(X[i * 8 : i * 8 + 8, :], tile)
                T.copy(tile, Out[i * 8, 0])

    x = torch.randn(16, length, device=device).half()
    assert torch.equal(tw.compile(kernel, out_idx=1)(x), torch.nn.functional.pad(x, (0, 64 - length)))


def test_neighbouring_loads_start_together(device):
    @T.prim_func
    def kernel(A: T.Tensor((60, 128), T.float16), B: T.Tensor((128, 64), T.float16), Out: T.Tensor((60, 64))):
        with T.Kernel(1):
            a, b = (T.alloc_shared((64, 64), T.float16) for _ in range(2))
            T.clear(acc := T.alloc_fragment((64, 64), T.float32))
            for k in T.Pipelined(2, num_stages=1):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, Out[0, 0])

    compiled = tw.compile(kernel, out_idx=2)
    a, b = (torch.randint(-4, 5, shape, device=device).half() for shape in ((60, 128), (128, 64)))
    assert torch.equal(compiled(a, b), a.float() @ b.float())
    assert "cp.async" in compiled.get_kernel_source() and "ld.global" not in compiled.get_kernel_source()


@pytest.mark.parametrize("half", [16, 12])
def test_an_index_that_whole_vectors_choose_alike_is_read_wide(device, half):
    @T.prim_func
    def kernel(X: T.Tensor((64, 32), T.float16), Out: T.Tensor((64, 32), T.float16)):
        with T.Kernel(1):
            for i, j in T.Parallel(64, 32):
                if i < 50:
                    Out[i, j] = X[i, j + 16 if j < half else j - 16]

    compiled, x = tw.compile(kernel), torch.randn(64, 32, device=device).half()
    compiled(x, out := torch.zeros_like(x))
    assert torch.equal(out[:50], torch.cat([x[:50, 16 : 16 + half], 0 * x[:50, half:16], x[:50, :16]], 1))
    assert ("ld.global.v4" in compiled.get_kernel_source()) == (half == 16)
