"""Products, reductions, scans, atomics, views, macros and printing."""

import pytest
import torch
from small_kernels import expect, kernel_of, whole

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize(
    ("m", "n", "k", "threads", "dtype", "instruction"),
    [
        (64, 64, 32, 128, torch.float16, "wgmma"),
        (64, 32, 16, 128, torch.bfloat16, "wgmma"),
        (16, 16, 16, 32, torch.float16, "mma.sync"),
        (64, 64, 24, 128, torch.float16, "mma.sync"),
        (17, 9, 5, 96, torch.float32, "mma.sync"),
        (32, 16, 64, 64, torch.int8, "mma.sync"),
        (32, 16, 32, 64, torch.float8_e4m3fn, "mma.sync"),
        (8, 8, 8, 32, torch.float64, "double"),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_of_any_shape(device, m, n, k, threads, dtype, instruction, transposed):
    x = whole(2, 64, 64)
    a, b = (x[0, :k, :m].T, x[1, :n, :k].T) if transposed else (x[0, :m, :k], x[1, :k, :n])
    total = {torch.int8: torch.int32, torch.float64: dtype}.get(dtype, torch.float32)

    @expect(device, x.to(dtype), (2 * a @ b).to(total), threads=threads)
    def kernel(X, Out):
        left = T.alloc_shared((k, m) if transposed else (m, k), dtype)
        right = T.alloc_shared((n, k) if transposed else (k, n), dtype)
        sums = T.alloc_fragment((m, n), total)
        T.copy(X[0, 0, 0], left)
        T.copy(X[1, 0, 0], right)
        for turn in range(3):
            T.gemm(left, right, sums, transposed, transposed, clear_accum=turn < 2)
        T.copy(sums, Out)

    assert instruction in kernel.get_kernel_source()


def test_a_product_of_slices_and_fragments(device):
    x = whole(64, 64)

    @expect(device, x.half(), (x[16:48, 32:] @ x[:32, :16]).half())
    def _(X, Out):
        tile, held = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((32, 16), "float16")
        sums = T.alloc_fragment((32, 16), "float16")
        T.copy(X, tile)
        T.copy(X[0, 0], held)
        T.clear(sums)
        T.gemm(tile[16:48, 32:], held, sums)
        T.copy(sums, Out)


REDUCTIONS = {
    "sum": lambda x, dim: x.sum(dim) + 2,
    "abssum": lambda x, dim: x.abs().sum(dim) + 2,
    "max": lambda x, dim: x.amax(dim).clamp(min=2),
    "absmax": lambda x, dim: x.abs().amax(dim).clamp(min=2),
    "min": lambda x, dim: x.amin(dim).clamp(max=2),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("dim", "allocate"), [(0, T.alloc_shared), (1, T.alloc_fragment), (-1, T.alloc_local)])
def test_a_reduction_takes_in_the_old_value_once(device, name, dim, allocate):
    x = torch.randint(-50, 50, (3, 96)).float()

    @expect(device, x, REDUCTIONS[name](x, dim))
    def _(X, Out):
        tile, result = allocate(X.shape, "float32"), allocate(Out.shape, "float32")
        T.copy(X, tile)
        T.fill(result, 2)
        getattr(T, f"reduce_{name}")(tile, result, dim=dim, clear=False)
        T.copy(result, Out)


def test_each_thread_reduces_its_own_array(device):
    x = whole(32, 5)

    @expect(device, x, x.sum(1), threads=32)
    def _(X, Out):
        own, total = T.alloc_local(5, "float32"), T.alloc_var("float32", 7)
        T.copy(X[T.get_thread_binding(), :], own)
        T.reduce_sum(own, total)
        Out[T.get_thread_binding()] = total


@pytest.mark.parametrize("propagate", [False, True])
def test_a_maximum_skips_nan_unless_asked(device, propagate):
    x = torch.tensor([[1, torch.nan, 3], [4, 6, 5]])

    @expect(device, x, torch.tensor([[torch.nan if propagate else 3.0], [6]]))
    def _(X, Out):
        tile, peak = T.alloc_fragment((2, 3), "float32"), T.alloc_fragment((2, 1), "float32")
        T.copy(X, tile)
        T.reduce_max(tile, peak, nan_propagate=propagate)
        T.copy(peak, Out)


@pytest.mark.parametrize(("dim", "reverse"), [(0, False), (1, True)])
def test_a_scan(device, dim, reverse):
    x = whole(7, 45)

    @expect(device, x, x.flip(dim).cumsum(dim).flip(dim) if reverse else x.cumsum(dim))
    def _(X, Out):
        tile = T.alloc_shared(X.shape, "float32")
        T.copy(X, tile)
        T.cumsum(tile, dim=dim, reverse=reverse)
        T.copy(tile, Out)


@pytest.mark.parametrize(
    ("name", "dtype"), [("add", torch.float32), ("add", torch.float16), ("max", torch.float32), ("min", torch.int32)]
)
def test_atomics_on_regions_that_overhang(device, name, dtype):
    x = torch.cat([whole(4, 5, 6), torch.zeros(1, 5, 6)])
    right = {"add": x.sum(0), "max": x.amax(0), "min": x.amin(0)}[name]

    @expect(device, x, right.to(dtype), blocks=4)
    def _(X, Out):
        tile = T.alloc_fragment((8, 8), "float32")
        T.copy(X[T.get_block_binding(), 0, 0], tile)
        getattr(T, f"atomic_{name}")(Out[0, 0], tile)


def test_an_atomic_returns_the_old_value(device):
    @expect(device, torch.zeros(1).int(), torch.ones(200).int(), threads=64)
    def _(X, Out):
        count = T.alloc_shared(1, "int32")
        T.clear(count)
        for _ in T.Parallel(200):
            T.atomic_add(Out[T.atomic_add(count[0], 1, return_prev=True)], 1)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment, T.alloc_local, None])
def test_a_view_shares_its_bytes(device, allocate):
    x = torch.randn(8, 32).half()

    @expect(device, x, x.view(torch.int32).reshape(4, 32), threads=32)
    def _(X, Out):
        tile = X
        if allocate:
            tile = allocate((8, 32), "float16")
            T.copy(X, tile)
        T.copy(T.reshape(T.view(tile, dtype="int32"), (4, 32)), Out)


def test_stores_through_views_of_a_local_array(device):
    @expect(
        device, torch.tensor([0x0102030405060708]), torch.tensor([0x7708, 0x0506, 0x0304, 0x0102]).short(), threads=1
    )
    def _(X, Out):
        own = T.alloc_local(4, "int16")
        T.view(own, dtype="int64")[0] = X[0]
        T.view(own, dtype="uint8")[1] = 0x77
        T.copy(own, Out)


def test_composite_functions(device):
    x = torch.randn(50)

    @expect(device, x, torch.stack([x.sigmoid(), x.clamp(-0.5, 1), x.abs()], 1), tolerance=1e-6)
    def _(X, Out):
        for i in T.Parallel(50):
            Out[i, 0], Out[i, 1], Out[i, 2] = T.sigmoid(X[i]), T.clamp(X[i], -0.5, 1), T.abs(X[i])


def test_a_masked_tma_copy_is_multicast(device):
    @tw.jit
    def spread(X: T.Tensor((4, 8, 32))):
        Out = T.empty((4, 8, 32))
        with T.ClusterKernel(4, cluster_dims=4) as block:
            tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(128)
            T.tma_copy(X[block, :, :], tile, full, cluster_mask=0b0110)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(tile, Out[block, :, :])
            T.cluster_sync()
        return Out

    x = whole(4, 8, 32).to(device)
    assert torch.equal(spread(x), x[[0, 1, 1, 3]])


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.bfloat16, torch.float64])
def test_infinity(device, dtype):
    @expect(device, torch.zeros(1), torch.tensor([torch.inf]))
    def _(X, Out):
        Out[0] = T.infinity(dtype)


def test_a_macro_takes_scalars_by_value_unless_they_are_references(device):
    @T.macro
    def doubled(value):
        value *= 2
        return value

    @T.macro
    def double(value: T.Ref):
        value = 2 * value

    @expect(device, torch.tensor([3.0]), torch.tensor([6.0, 6, 12]), threads=1)
    def _(X, Out):
        x = T.alloc_var("float32", X[0])
        Out[0] = doubled(x)
        double(x)
        Out[1] = Out[2] = x
        double(Out[2])


def test_printing_in_the_simulator(capsys):
    def body(X, Out):
        held = T.alloc_fragment(2, "float32")
        T.copy(X, held)
        T.print(held, msg="100%")
        if T.get_thread_binding() == 3:
            T.print(T.get_thread_binding() - 5)

    x = torch.tensor([1.5, -2])
    kernel_of(body, x, x)(x, x.clone())
    lines = ["block (0): 100% held[0] = 1.5", "block (0): 100% held[1] = -2", "block (0) thread (3): -2"]
    assert capsys.readouterr().out.splitlines() == lines


@pytest.mark.gpu
def test_printing_on_the_gpu(capfd):
    def body(X, Out):
        T.print(X, msg="100%")

    x = torch.tensor([1.5], device="cuda")
    kernel_of(body, x, x)(x, x)
    torch.cuda.synchronize()
    assert capfd.readouterr().out == "block (0): 100% X[0] = 1.5\n"


def test_a_false_assertion_stops_the_simulator():
    def body(X, Out):
        assert X[0] > 0, "no positive input"

    kernel = kernel_of(body, torch.ones(1), torch.ones(1))
    kernel(torch.ones(1), torch.ones(1))
    with pytest.raises(tw.SimulationError, match="no positive input"):
        kernel(torch.zeros(1), torch.ones(1))
