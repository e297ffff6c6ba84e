"""From a function to a call: both styles of `jit`, run-time sizes, pointers, the profiler, the tuner and notebooks."""

import gc
import weakref

import pytest
import torch
from small_kernels import whole

import tilewright as tw
import tilewright.language as T


@tw.jit
def scale(X, factor: T.float32, block=64):
    M, N = T.dynamic("M"), T.const("N")
    X: T.Tensor((M, N), T.float32)
    Out = T.empty((M, N), T.float32)
    with T.Kernel(M, T.ceildiv(N, block), threads=32) as (row, part):
        for j in T.Parallel(block):
            Out[row, part * block + j] = X[row, part * block + j] * factor
    return Out


def test_only_constants_compile_anew(device):
    for rows in 0, 3:
        x = whole(rows, 70).to(device)
        assert torch.equal(scale(x, -2.0), -2 * x)
    assert scale.compile(whole(5, 70)) is scale.compile(N=70) is not scale.compile(N=71)


@pytest.mark.parametrize(
    ("x", "factor", "words"),
    [
        (torch.zeros(2, 8).half(), 1, "`X` must have dtype float32"),
        (torch.zeros(2, 8, 1), 1, "`X` must have rank 2"),
        (torch.zeros(2, 9), 1, r"`X` must have shape \(2, 8\)"),
        (torch.zeros(8, 2).T, 1, "`X` must have strides"),
        ([1.0], 1, "`X` must be a tensor"),
        (torch.zeros(2, 8), "1", "`factor` must be a number"),
    ],
)
def test_a_wrong_argument_is_named(x, factor, words):
    with pytest.raises((TypeError, ValueError), match=words):
        scale.compile(N=8)(x, factor)


def test_outputs_strides_derived_sizes_and_two_launches(device):
    @tw.jit(out_idx=[1, -1])
    def differences():
        n, step = T.dynamic("n, step")

        @T.prim_func
        def main(X: T.StridedTensor((2 * n + 1,), (step,)), Gaps: T.Tensor(n), Flipped: T.Tensor[(n,), T.float16]):
            with T.Kernel(1):
                for i in T.Parallel(n):
                    Gaps[i] = X[2 * i + 2] - X[2 * i]
            with T.Kernel(n, threads=1) as i:
                Flipped[i] = Gaps[n - 1 - i]

        return main

    x = whole(11, 3).to(device)[:, 0]
    gaps, flipped = differences()(x)
    assert torch.equal(gaps, x[::2].diff()) and torch.equal(flipped, gaps.flip(0).half())
    with pytest.raises(ValueError, match="`X` must have shape"):
        differences()(x[:10])


@T.prim_func
def gather_rows(Table: T.Tensor([2], T.ptr), target: T.ptr, n: T.int32):
    Out = T.make_tensor(target, (2, n))
    with T.Kernel(2) as row:
        tile = T.alloc_shared(64, "float32")
        T.copy(T.make_tensor(Table[row], (n,))[0], tile)
        T.copy(tile, Out[row, 0])


@pytest.mark.parametrize("as_address", [False, True])
def test_pointers_and_tables(device, as_address):
    rows, out = [whole(40).to(device) for _ in range(2)], torch.zeros(3, 40, device=device)
    table = torch.tensor([row.data_ptr() for row in rows], device=device)
    tw.compile(gather_rows)(table, out.data_ptr() if as_address else out, 40)
    assert torch.equal(out, torch.stack([*rows, 0 * rows[0]]))
    described = gather_rows.buffer_map[gather_rows.params[0]]
    assert (described.dtype, list(described.shape)) == ("int64", [2])


def test_the_simulator_finds_a_tensor_that_the_garbage_collector_has_frozen():
    rows, out = whole(2, 40), torch.zeros(2, 40)
    gc.freeze()
    tw.compile(gather_rows)(torch.tensor([rows.data_ptr() + 160, rows.data_ptr()]), out, 40)
    assert torch.equal(out, rows.flip(0))


def test_a_pointer_to_nothing_is_an_error_in_the_simulator():
    with pytest.raises(tw.SimulationError, match="make_tensor"):
        tw.compile(gather_rows)(torch.tensor([4096, 4096]), torch.zeros(2, 40), 40)


def test_tracing_keeps_no_tensor_of_its_caller_alive():
    def caller():
        x = torch.zeros(1, 5)
        scale.compile(N=5)
        return weakref.ref(x)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def adding(amount, threads):
    @T.prim_func
    def main(X: T.Tensor(64), Out: T.Tensor(64)):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(64):
                Out[i] = X[i] + amount

    return main


def test_the_profiler_checks_and_times(device):
    profiler = tw.compile(adding(1, 32), out_idx=1).get_profiler()
    profiler.assert_allclose(lambda x: x + 1)
    with pytest.raises(AssertionError, match="64 of 64 elements differ"):
        profiler.assert_allclose(lambda x: x + 2)
    assert 0 < profiler.do_bench(warmup=1, rep=1) < 1000


def test_tuning_keeps_the_fastest_that_builds_and_is_right(device, monkeypatch):
    def by_threads(profiler, *args, **kwargs):
        return profiler.func.prim_func.threads

    monkeypatch.setattr("tilewright.language._profiler.Profiler.do_bench", by_threads)
    configs = [{"amount": a, "threads": t} for a, t in [(1, 96), (1, 0), (2, 32), (1, 64)]]
    tuned = tw.autotune(configs, ref_prog=lambda x: x + 1)(tw.jit(adding, out_idx=1))
    assert (tuned().config, tuned().latency) == (configs[-1], 64)
    assert tuned(amount=5, threads=32).latency is None
    with pytest.raises(RuntimeError, match="none of the 2 configurations works"):
        tw.autotune(configs[1:3], ref_prog=lambda x: x + 1)(tw.jit(adding, out_idx=1))()


def test_eager_tuning_leaves_the_arguments_to_the_real_call(device):
    @tw.autotune([{"threads": 32}, {"threads": 64}], warmup=1, rep=1)
    @tw.jit
    def increment(X: T.Tensor(8), threads=1):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(8):
                X[i] += 1

    increment(x := torch.zeros(8, device=device))
    assert x.tolist() == [1] * 8 and increment.compile(x).prim_func.threads in (32, 64)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tw.compile(adding), "takes a @T.prim_func"),
        (lambda: tw.compile(adding(1, 32), out_idx=2), "out_idx 2 names no tensor"),
        (lambda: tw.compile(adding(1, 32), target="hip"), "a target is"),
        (lambda: tw.compile(adding(1, 32))(torch.zeros(64), torch.zeros(64, device="meta")), "`Out` is on meta"),
        (lambda: scale(torch.zeros(2, 8)), "needs the argument `factor`"),
        (lambda: scale(torch.zeros(8), 1), "`X` has shape .* whose rank is too low"),
        (lambda: scale.compile(N=8, K=8), "no argument or constant `K`"),
    ],
)
def test_a_wrong_call_says_why(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


CELL = """
@tw.jit
def constant(X: T.Tensor(4)):
    with T.Kernel(1):
        T.fill(X, {})

constant(x)
"""


def test_a_notebook_cell_can_be_edited_and_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shells = pytest.importorskip("IPython.core.interactiveshell")
    shell = shells.InteractiveShell(user_ns={"tw": tw, "T": T, "x": (x := torch.zeros(4))})
    for value in 1, 2, 1:
        shell.run_cell(CELL.format(value)).raise_error()
        assert x.tolist() == [value] * 4
    assert "T.fill(X, T.nothing)" in str(shell.run_cell(CELL.format("T.nothing")).error_in_exec)


def test_a_constant_has_its_value_from_the_start(device):
    seen = set()

    @tw.jit
    def shown(X):
        M, N = T.const("M, N")
        seen.add((M, N))
        X: T.Tensor((M, N), T.float32)
        Out = T.empty((M, N), T.float32)
        with T.Kernel(1):
            T.copy(X, Out)
        return Out

    @tw.jit
    def hidden(X):
        rows, columns = T.const("M, N")
        threads = {(3, 64): 32}[rows, columns]
        shape = rows, columns
        X: T.Tensor(shape, T.float32)
        Out = T.empty(shape, T.float32)
        with T.Kernel(1, threads=threads):
            T.copy(X, Out)
        return Out

    x = whole(3, 64).to(device)
    assert torch.equal(shown(x), x) and torch.equal(hidden(x), x)
    assert seen == {(3, 64)}
    with pytest.raises(tw.KernelError, match="2, 64"):
        hidden(x[:2])


def test_a_tuned_kernel_that_was_forgotten_keeps_its_figures(monkeypatch):
    monkeypatch.setattr("tilewright.language._jit._MOST_KEPT", 1)
    tuned = tw.autotune([{"threads": 32}, {"threads": 64}], warmup=0, rep=0)(tw.jit(adding))
    config = tuned(1).config
    tuned(2)
    assert tuned(1).config == config and tuned(1).latency > 0


def test_jit_keeps_only_its_recent_kernels(monkeypatch):
    monkeypatch.setattr("tilewright.language._jit._MOST_KEPT", 3)
    jitted = tw.jit(adding)
    favourite, forgotten = jitted(0.0, 32), weakref.ref(jitted(-0.0, 32))
    for amount in range(5):
        assert jitted(amount, 32) is not favourite is jitted(0.0, 32)
    gc.collect()
    assert forgotten() is None


def test_a_named_size_in_a_parameters_shape_follows_into_the_aligned_form(device):
    @tw.jit
    def scaled_rows(x, factors):
        count = T.dynamic("count")
        shape = [count * 2, 8]
        x: T.Tensor(shape, "float32")
        factors: T.Tensor([count], "float32")
        out = T.empty(shape, "float32")
        with T.Kernel(T.ceildiv(shape[0], 3)) as block:
            for i, j in T.Parallel(3, 8):
                out[block * 3 + i, j] = x[block * 3 + i, j] * factors[(block * 3 + i) // 2]
        return out

    for count in 4, 5:
        x, factors = torch.randn(2 * count, 8, device=device), torch.randn(count, device=device)
        assert torch.equal(scaled_rows(x, factors), x * factors.repeat_interleave(2)[:, None])
