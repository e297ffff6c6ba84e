"""ptxas gets `clamp(x, 0, c) == c` wrong. Only a GPU shows that, so elsewhere we check the remedy."""

import pytest
import torch
from small_kernels import expect

import tilewright.language as T
from tilewright._runtime.ptxas_faults.compared_clamp import is_at_risk


@pytest.mark.nvrtc
def test_a_clamp_is_compared_with_its_bound(device):
    x = torch.arange(-20, 108, dtype=torch.int32)

    @expect(device, x, torch.stack([x.clamp(0, 64), (x < 64).int()]))
    def kernel(X, Out):
        i = T.get_thread_binding()
        rows = T.max(0, T.min(64, X[i]))
        Out[0, i], Out[1, i] = rows, 0
        if rows != 64:
            T.atomic_add(Out[1, i], 1)

    assert not is_at_risk(kernel.get_ptx()) and "prmt" in kernel.get_ptx()


@pytest.mark.parametrize(
    ("ptx", "right"),
    [
        ("min.s32 %r2, %r1, 64; max.s32 %r3, %r2, 0; setp.eq.s32 %p1, %r3, 64;", True),
        ("max.s32 %r2, %r1, 0; min.s32 %r3, %r2, %r9; mov.u32 %r4, %r3; setp.ne.s32 %p1, %r9, %r4;", True),
        ("min.s32 %r2, %r1, 64; max.s32 %r3, %r2, 0; setp.eq.s32 %p1, %r3, 0;", False),
        ("min.s32 %r2, %r1, 64; max.s32 %r3, %r2, 1; setp.eq.s32 %p1, %r3, 64;", False),
        ("min.s32 %r2, %r1, 64; setp.eq.s32 %p1, %r2, 64;", False),
    ],
)
def test_only_a_test_for_the_bound_is_at_risk(ptx, right):
    assert is_at_risk(ptx) == right
