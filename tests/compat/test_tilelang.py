"""A test file written for TileLang and a GPU, under `tilewright run`."""

import sys

import pytest
from programs import python

import tilewright as tw
from tilewright.compat import tilelang
from tilewright.compat.tilelang.language.fp8 import determine_torch_fp8_type

PROGRAM = """
import torch
import tilelang
import tilelang.language as T
import tilelang.testing
from tilelang import tvm
from tilelang.autotuner import AutoTuner
from tilelang.profiler import do_bench

def transposing(size, threads=32):
    @T.prim_func
    def main(source: T.ptr, Out: T.Tensor((size, size), T.half)):
        X = T.make_tensor(source, (size, size), T.half)
        with T.Kernel(tilelang.cdiv(size, 16), threads=threads) as (bx,):
            tile = T.alloc_shared((16, size), T.half, scope="shared.dyn")
            T.annotate_layout({tile: tilelang.layout.make_swizzled_layout(tile)})
            T.use_swizzle(panel_size=10)
            T.assume(bx >= 0)
            T.copy(X[bx * 16, 0], tile, coalesced_width=4)
            for i, j in T.Parallel(16, size):
                Out[j, bx * 16 + i] = tile[i, j]
    return main

@tilelang.testing.requires_cuda
def test_by_address():
    passes = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
    kernel = tilelang.compile(transposing(24), execution_backend="cython", target="cuda", pass_configs=passes)
    x, out = (torch.randn(24, 24, device="cuda", dtype=T.half.as_torch()) for _ in range(2))
    assert do_bench(lambda: kernel(x.data_ptr(), out), warmup=1, rep=1) > 0
    tilelang.testing.torch_assert_close(out, x.T)

@tilelang.testing.requires_cuda_compute_version_ge(9, 0)
def test_the_tuner():
    x = torch.randn(8, 8).half().cuda()
    tuner = AutoTuner.from_kernel(transposing, [{"size": 8, "threads": 0}, {"size": 8, "threads": 64}])
    best = tuner.set_compile_args(out_idx=[1]).set_profile_args(supply_prog=lambda params: [x]).run(warmup=1, rep=1)
    assert best.config["threads"] == 64 and torch.equal(best.kernel(x), x.T)

@tilelang.testing.requires_cuda_compute_version_eq(8, 0)
def test_for_another_gpu():
    raise AssertionError

if __name__ == "__main__":
    tilelang.testing.main()
"""


@pytest.mark.parametrize("options", [["--simulate"], pytest.param([], marks=pytest.mark.gpu)])
def test_a_test_file_runs_unchanged(options, tmp_path):
    (path := tmp_path / "test_theirs.py").write_text(PROGRAM)
    assert "2 passed, 1 skipped" in python("-m", "tilewright", "run", *options, sys.executable, path).stdout


def test_helpers():
    assert [tilelang.math.next_power_of_2(x) for x in (1, 5, 8)] == [1, 8, 8]
    assert tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED == "tl.disable_warp_specialized"
    assert str(determine_torch_fp8_type("e5m2")) == "torch.float8_e5m2"


def test_what_is_not_offered_says_so():
    assert not hasattr(tilelang, "lower") and not hasattr(tilelang.language, "import_source")
    with pytest.raises(AttributeError, match=r"tvm\.te is not offered"):
        _ = tilelang.tvm.te
    with pytest.raises(tw.KernelError, match="for other hardware"):
        _ = tilelang.language.alloc_tmem
