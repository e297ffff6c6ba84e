import pytest
import torch
from gemm_problems import BF16, FP32

import tilewright as tw
from tilewright._ops.gemm.heuristics import Shape, choose
from tilewright._runtime.kernel import collecting


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (7168, 2048), (129280, 7168)])
def test_every_row_count_shares_eight_kernels_that_sum_alike(n, k):
    kind = "dense", "bfloat16", "bfloat16", True, True, "", False
    configs = {choose(*kind, Shape(m, n, k), 132) for m in range(1, 16385)}
    assert len(configs) <= 8
    assert len({config.splits for config in configs}) == 1


@pytest.mark.parametrize("m", [1, 128, 4096])
def test_aligned_operands_take_one_launch_and_no_scratch(m):
    a, b = torch.empty(m, 7168, dtype=BF16, device="meta"), torch.empty(576, 7168, dtype=BF16, device="meta").T
    out = torch.empty(m, 576, dtype=FP32, device="meta")
    with collecting() as kernels, torch.profiler.profile() as trace:
        tw.matmul(a, b, add=out, out=out)
    assert len(kernels) == 1
    assert not [event.name for event in trace.events() if "empty" in event.name or "copy" in event.name]
