"""The language's general rules: arithmetic, names, threads, bounds and regions."""

import pytest
import torch
from marked_lines import marks
from small_kernels import expect, kernel_of, whole

import tilewright as tw
import tilewright.language as T


def test_integer_division_follows_python_or_c_for_every_sign(device):
    pairs = [(a, b) for a in (-7, -6, 0, 7) for b in (-3, 2, 4)]
    right = [[a // b, a % b, -(-a // b), int(a / b), a - int(a / b) * b, a // 4, a % 3, -2] for a, b in pairs]

    @expect(device, torch.tensor(pairs).int(), torch.tensor(right).int())
    def _(X, Out):
        for i in T.Parallel(len(pairs)):
            a, b = X[i, 0], X[i, 1]
            results = a // b, a % b, T.ceildiv(a, b), T.truncdiv(a, b), T.truncmod(a, b), a // 4, a % 3
            for column, value in enumerate([*results, T.ceildiv(7, -3)]):
                Out[i, column] = value


def test_types_are_promoted_and_stores_convert(device):
    @expect(device, torch.tensor([2.5, -2.75]).half(), torch.tensor([2, -2, 0x4100, 2048, 3]).int())
    def _(X, Out):
        kinds = [x.dtype for x in (X[0] * 0.1, X[0] * 2, Out[0] + T.int64(1), T.int8(1) + T.int16(1))]
        assert kinds == ["float32", "float16", "int64", "int16"]
        if T.elect():
            Out[0], Out[1] = X[0], X[1]
            Out[2] = T.reinterpret(X[0], "int16")
            Out[3] = T.cast(X[0] + 2046.5, "float16")  # a tie, which goes to the even neighbour
            Out[4] = T.Cast("int32", -X[1] + 0.5)


def test_control_flow_and_names(device):
    def steps(n):
        count = 0
        while n != 1 and count < 9:
            n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
        return count

    right = [100 * steps(n) + sum(k for k in range(n, 0, -2) if not 2 < k <= 4) + n for n in range(1, 13)]

    @expect(device, torch.arange(1, 13).int(), torch.tensor(right).int(), threads=12)
    def _(X, Out):
        thread = T.get_thread_binding()
        n, count, total = T.alloc_var("int32", X[thread]), T.alloc_var("int32"), T.alloc_var("int32")
        first = n  # the value as it is now
        while n != 1:
            n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
            if count == 9:
                break
        for k in range(first, 0, -2):
            if 2 < k <= 4:
                continue
            total += k
        Out[thread] = 100 * count + total + first


def test_bounds_hold_on_every_axis(device):
    x = whole(5, 6)
    right = torch.nn.functional.pad(x, (2, 0, 0, 1))[1:, :6].clone()
    right[0, 0] = x[-1, -1]

    @expect(device, x, right)
    def _(X, Out):
        tile = T.alloc_shared((8, 8), "float32")
        for i, j in T.Parallel(8, 8):
            tile[i, j] = X[i + 1, j - 2]
        T.copy(tile, Out[0, 0])
        T.copy(X[-1, -1], Out[0, 0])


def test_an_index_on_a_huge_axis_does_not_overflow(device):
    @T.prim_func
    def kernel(X: T.StridedTensor((T.dynamic("n", "int64"),), (0,)), Out: T.Tensor(4), step: T.int32):
        with T.Kernel(4, threads=1) as block:
            at = block * step + 1
            Out[block] = X[at]

    ones = torch.ones(1, device=device).expand(2**31 + 2)
    assert tw.compile(kernel, out_idx=1)(ones, 2**30).tolist() == [1, 1, 1, 0]


def test_a_safe_value_replaces_zero(device):
    x = whole(3, 8)

    @expect(device, x, torch.cat([x, torch.full((5, 8), 9.0)]))
    def _(X, Out):
        tile = T.alloc_shared((4, 8), "float32")
        T.annotate_safe_value({X: 9})
        for k in T.Pipelined(2, num_stages=2):
            T.copy(X[4 * k, 0], tile)
            T.copy(tile, Out[4 * k, 0])


def test_a_safe_value_under_a_run_time_condition_is_warned_of(device):
    with pytest.warns(UserWarning, match="holds for the whole kernel"):

        @expect(device, torch.zeros(1), torch.tensor([0.0, 9.0]))
        def _(X, Out):
            if X[0] > 0:
                T.annotate_safe_value({X: 9})
            for i in T.Parallel(2):
                Out[i] = X[i]


def test_a_copy_pairs_its_long_axes_and_may_end_at_run_time(device):
    x = whole(2, 20, 3, 8)
    x[0, 0, 0, 0] = 5
    right = torch.cat([x[1, 4:9, 2], torch.zeros(3, 8)])

    @expect(device, x, right)
    def _(X, Out):
        rows = T.int32(X[0, 0, 0, 0])
        T.copy(X[1, 4 : 4 + rows, 2, :], Out[:rows, :])


def test_the_selected_threads_do_all_of_an_operation(device):
    x = whole(2, 300)

    @expect(device, x, x.flip(0), threads=256)
    def _(X, Out):
        tile = T.alloc_shared((2, 300), "float32")
        if T.get_thread_binding() < 96:
            T.copy(X[0, :], tile[1, :])
        else:
            for j in T.Parallel(300):
                tile[0, j] = X[1, j]
        T.copy(tile, Out)


def test_a_short_parallel_loop_runs_each_turn_once(device):
    @expect(device, torch.tensor([1.0, 2, 4, 8]), torch.tensor([15.0]))
    def _(X, Out):
        total = T.alloc_var("float32")
        for i in T.Parallel(4):
            total += X[i]
        T.atomic_add(Out[0], total)


def test_one_turn_of_a_row_can_set_a_fragment(device):
    x = whole(64, 64)

    @expect(device, x, x[:, 5])
    def _(X, Out):
        tile, picked = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment(64, "float32")
        T.copy(X, tile)
        for i, j in T.Parallel(64, 64):
            if j == 5:
                picked[i] = tile[i, j]
        T.copy(picked, Out)


def test_a_statement_reads_before_it_writes(device):
    x = whole(128)
    right = x.flip(0)
    right[1:] = right[:-1].clone()
    right[:4] = right[:4].cumsum(0)

    @expect(device, x, right)
    def _(X, Out):
        tile, thread = T.alloc_shared(128, "float32"), T.get_thread_binding()
        T.copy(X, tile)
        tile[thread] = tile[127 - thread]
        T.copy(tile[:-1], tile[1:])
        T.copy(tile, Out)
        for i in range(1, 4):
            Out[i] += Out[i - 1]


def test_a_short_loop_steps_through_a_fragment_in_its_registers(device):
    x = whole(64, 32)

    @expect(device, x, x[:32] + 2 * x[32:])
    def kernel(X, Out):
        held = T.alloc_fragment((64, 32), "float32")
        T.copy(X, held)
        for half in range(2):
            weight = T.float32(half + 1) + 0 * X[0, 0]
            for i, j in T.Parallel(64, 32):
                if i < 32:
                    Out[i, j] += weight * held[half * 32 + i, j]

    assert "exchange" not in kernel.get_kernel_source()


def test_a_parallel_loop_of_any_run_time_extents(device):
    x, right = whole(3, 700), torch.zeros(3, 700)
    x[0, :2] = torch.tensor([2, 650])
    right[:2, :650] = x[:2, :650]

    @expect(device, x, right)
    def _(X, Out):
        for i, j in T.Parallel(T.int32(X[0, 0]), T.int32(X[0, 1])):
            Out[i, j] += X[i, j]


def test_a_large_fragment_can_be_indexed_by_scalar_code(device):
    x = whole(200)

    @expect(device, x, x.cumsum(0))
    def _(X, Out):
        held = T.alloc_fragment(200, "float32")
        T.copy(X, held)
        for i in range(1, 200):
            held[i] += held[i - 1]
        T.copy(held, Out)


def test_a_fragment_reads_its_neighbour(device):
    x = whole(200)

    @expect(device, x, x.roll(-1))
    def _(X, Out):
        held = T.alloc_fragment(200, "float32")
        T.copy(X, held)
        for i in T.Parallel(200):
            Out[i] = held[(i + 1) % 200]


def test_a_layout_moves_the_elements_of_a_global_tensor(device):
    x = whole(8, 8)

    @expect(device, x, x.T)
    def _(X, Out):
        T.annotate_layout({Out: T.Layout((8, 8), lambda i, j: (j, i))})
        T.copy(X, Out)


def strided_slice(X, Out):
    T.copy(X[:, 0::2], Out[:, :4])  # here


def slice_past_a_tile(X, Out):
    T.fill(T.alloc_shared(8, "int32")[6:12], 0)  # here


def too_few_slices(X, Out):
    T.copy(X[0:8], Out)  # here


def unequal_extents(X, Out):
    T.copy(X[:4, :], Out)  # here


def true_division(X, Out):
    Out[0, 0] = X[0, 0] / X[0, 1]  # here


def loop_with_an_else(X, Out):
    for _ in range(X[0, 0]):  # here
        break
    else:
        pass


def barrier_in_a_parallel_loop(X, Out):
    for i in T.Parallel(8):
        T.sync_threads()  # here
        Out[i, 0] = 0


def turns_that_share_a_sum(X, Out):
    for i, j in T.Parallel(8, 8):
        Out[i, 0] += X[i, j]  # here


def turns_that_meet(X, Out):
    for i, j in T.Parallel(8, 8):
        old = Out[i, j % 4]
        Out[i, j % 4] = T.max(old, X[i, j])  # here


def unequal_product(X, Out):
    a, c = T.alloc_shared((16, 32), "float16"), T.alloc_fragment((16, 16), "float32")
    T.gemm(a, a, c)  # here


def wrong_reduction(X, Out):
    T.reduce_sum(T.alloc_fragment((8, 4), "int32"), T.alloc_fragment(4, "int32"))  # here


def raw_c(X, Out):
    T.call_extern("void", "f")  # here


def misspelt(X, Out):
    T.alloc_shard(8, "int32")  # here


def unknown_keyword(X, Out):
    T.copy(X, Out, stride=2)  # here


REFUSED = {
    strided_slice: "cannot have a step",
    slice_past_a_tile: "6 elements from 6 do not fit",
    too_few_slices: "`X` has rank 2",
    unequal_extents: r"cannot copy \[4, 8\] elements of `X` to \[8, 8\]",
    true_division: "use //",
    loop_with_an_else: "cannot have an `else`",
    barrier_in_a_parallel_loop: "cannot stand inside T.Parallel",
    turns_that_share_a_sum: "several iterations of T.Parallel update one element",
    turns_that_meet: "several iterations of T.Parallel update one element",
    unequal_product: "cannot multiply",
    wrong_reduction: r"gives \(8,\)",
    raw_c: "T.call_extern is not offered by Tilewright: it needs raw C",
    misspelt: "did you mean T.alloc_shared",
    unknown_keyword: "no keyword `stride`",
}


@pytest.mark.parametrize("body", REFUSED)
def test_a_refusal_names_its_line(body):
    tensor = torch.zeros(8, 8, dtype=torch.int32)
    with pytest.raises(tw.KernelError, match=REFUSED[body]) as caught:
        kernel_of(body, tensor, tensor)
    assert marks(caught.value.site) == {"here"}


def test_a_shared_tile_is_updated_in_part_from_an_accumulator(device):
    x = whole(16, 16, dtype=torch.float16)

    @expect(device, x, torch.maximum(x.float(), x.float() @ x.float()), threads=32)
    def _(X, Out):
        tile, sums = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
        T.copy(X, tile)
        T.gemm(tile, tile, sums, clear_accum=True)
        for i, j in T.Parallel(16, 16):
            if tile[i, j] < sums[i, j]:
                tile[i, j] = sums[i, j]
        T.copy(tile, Out)
