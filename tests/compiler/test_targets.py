"""A kernel compiles for every GPU that has the features it uses, and is refused at its line for the others."""

import pytest
import torch
from marked_lines import marks
from small_kernels import expect, kernel_of, whole

import tilewright as tw
import tilewright.language as T


@T.prim_func
def doubled(X: T.Tensor((64, 64)), Out: T.Tensor((64, 64))):
    with T.ClusterKernel(2, cluster_dims=2, threads=256) as block:
        tile, full = T.alloc_shared((32, 64), "float32"), T.alloc_barrier(1)
        with T.ws(0):
            T.dec_max_nreg(40)  # here
            if T.elect():
                T.mbarrier_arrive_expect_tx(full, T.size_in_bytes(tile))
                T.tma_load(X[32 * block, 0], tile, full)
        with T.ws(1):
            T.mbarrier_wait_parity(full, 0)
            for i, j in T.Parallel(32, 64):
                tile[i, j] *= 2
            T.tma_copy(tile, Out[32 * block, 0])
            T.tma_store_wait()


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_120"])
def test_tma_and_mbarriers_run_from_hopper_on(target):
    x = whole(64, 64)
    with tw.simulate(target=target):
        assert torch.equal(tw.compile(doubled, out_idx=1)(x), 2 * x)


@pytest.mark.nvrtc
@pytest.mark.parametrize("target", ["sm_100", "sm_100a", "sm_120"])
def test_tma_and_mbarriers_compile_for_blackwell(target):
    kernel = tw.compile(doubled)
    assert kernel.get_resources(target)["registers"] > 0
    assert "cp.async.bulk.tensor" in kernel.get_ptx(target)


def multiplies(X, Out):
    tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
    T.wgmma_gemm(tile, tile, acc, clear_accum=True)  # here


def narrows(X, Out):
    Out[0, 0] = T.float8_e4m3fn(X[0, 0])  # here


@pytest.mark.parametrize(
    ("body", "target", "words"),
    [(None, "sm_89", "register budgets"), (multiplies, "sm_100", "wgmma"), (narrows, "sm_80", "8-bit floats")],
)
def test_a_missing_feature_is_named_at_its_line(body, target, words):
    x = torch.zeros(64, 64)
    kernel = kernel_of(body, x, x) if body else tw.compile(doubled)
    with tw.simulate(target=target), pytest.raises(tw.KernelError, match=f"{words}.*{target}") as caught:
        kernel(x, x.clone())
    assert marks(caught.value.site) == {"here"}


def test_ptx_is_refused_at_the_line_that_needs_more():
    @T.prim_func
    def narrow(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float8_e4m3fn")):
        with T.Kernel(1, threads=32):
            T.copy(X, Y)

    with pytest.raises(tw.KernelError, match=r"(?s)8-bit floats.*T\.copy\(X, Y\)"):
        tw.compile(narrow).get_ptx("sm_80")


def test_the_simulated_target_decides_what_runs():
    a = whole(64, 64, dtype=torch.bfloat16)
    for target, launches in ("sm_90a", 1), ("sm_80", 0), ("sm_100", 0):
        with tw.simulate(target=target) as simulation:
            assert torch.equal(tw.matmul(a, a), a @ a)
        assert len(simulation.launches) == launches

    def hoards(X, Out):
        T.clear(T.alloc_shared((32, 1024), "float32"))

    kernel = kernel_of(hoards, a, a)
    kernel(a, a.clone())
    with tw.simulate(target="sm_120"), pytest.raises(tw.KernelError, match="131072 bytes of shared memory, of 101376"):
        kernel(a, a.clone())
    with pytest.raises(ValueError, match="sm_80"), tw.simulate(target="H100"):
        pass


def parts_of_warps(X, Out):
    tile, thread = T.alloc_shared(128, "float32"), T.get_thread_binding()
    T.copy(X, tile)
    for _ in range(3):
        if 5 <= thread < 70:
            tile[thread] = tile[74 - thread]
            tile[thread] += tile[5]
        if thread < 3:
            tile[thread] = tile[2 - thread]
    T.copy(tile, Out)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_parts_of_warps_meet_at_barriers(device, target):
    x = whole(128)
    right = x.clone()
    for _ in range(3):
        right[5:70] = right[5:70].flip(0) + right[69]
        right[:3] = right[:3].flip(0)
    expect(device, x, right, target=target)(parts_of_warps)


@pytest.mark.nvrtc
def test_barriers_for_parts_of_warps_compile_for_ampere():
    assert kernel_of(parts_of_warps, whole(128), whole(128)).get_resources("sm_80")["registers"] > 0
