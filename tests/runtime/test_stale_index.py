"""ptxas indexes a tile by a counter's wrong value. Only a GPU shows that, so elsewhere we check the remedy."""

import pytest
import torch
from small_kernels import expect

import tilewright.language as T
from tilewright._runtime import nvrtc
from tilewright._runtime.ptxas_faults.stale_index import is_at_risk

FLAGS = torch.randint(0, 2, (2, 24), dtype=torch.int32, generator=torch.Generator().manual_seed(0))


def rows_visited():
    rows = FLAGS[0].cumsum(0) + 1
    return (rows * FLAGS[0] * FLAGS[1] * (rows > 3)).int()


@pytest.mark.nvrtc
@pytest.mark.parametrize("home", ["variable", "array"])
def test_a_counter_that_steps_in_a_branch_indexes_a_tile(device, home):
    @expect(device, FLAGS, rows_visited(), threads=32)
    def kernel(X, Out):
        tile = T.alloc_shared((32, 11), "int32", swizzle=0)
        for i, j in T.Parallel(32, 11):
            tile[i, j] = i
        if T.elect():
            counter = T.alloc_var("int32") if home == "variable" else T.alloc_local((1,), "int32")
            counter[0] = 1
            for turn in T.serial(24, unroll=False):
                if X[0, turn] != 0:
                    counter[0] += 1
                    if counter[0] > 3 and X[1, turn] != 0:
                        Out[turn] = tile[counter[0], 3]

    assert is_at_risk(nvrtc.compile_cuda(kernel.get_kernel_source(), "sm_90a").ptx)
    assert not is_at_risk(kernel.get_ptx())


LOOP = """
    mov.u32 %r1, 0;
$L__BB0_1:
    @%p1 bra $L__BB0_1;
    add.s32 %r2, %r1, 1;
    {early}
    @%p2 bra $L__BB0_1;
    {address}
    {access}
    mov.u32 %r1, %r2;
    bra.uni $L__BB0_1;
"""
FAULTY = {
    "early": "mov.u32 %r1, %r2;",
    "address": "mad.lo.s32 %r3, %r2, 44, %r9;",
    "access": "ld.shared.u32 %r4, [%r3+8];",
}


@pytest.mark.parametrize(
    ("change", "right"),
    [
        ({}, True),
        ({"early": "mov.u32 %r1, %r7;"}, True),
        ({"address": "add.s32 %r5, %r2, 2; shl.b32 %r6, %r5, 2; add.s32 %r3, %r6, %r9;"}, True),
        ({"access": "cvt.u64.u32 %rd1, %r3; st.local.u32 [%rd1], %r4;"}, True),
        ({"access": "cp.async.cg.shared.global [%r3], [%rd1], 16;"}, True),
        ({"early": ""}, False),
        ({"early": "bar.sync %r1, 128;"}, False),
        ({"early": "mov.u32 %r1, %r2; bra.uni $L__BB0_1;"}, False),
        ({"address": "min.s32 %r5, %r2, 7; mad.lo.s32 %r3, %r5, 44, %r9;"}, False),
        ({"access": "cvt.u64.u32 %rd1, %r3; ld.global.u32 %r4, [%rd1];"}, False),
    ],
)
def test_only_an_on_chip_address_after_an_assignment_is_at_risk(change, right):
    assert is_at_risk(LOOP.format(**FAULTY | change)) == right


def test_another_function_may_use_the_same_registers():
    assert is_at_risk(f".func slow_path() {{ mov.u32 %r2, 0; ret; }} .entry kernel() {{ {LOOP.format(**FAULTY)} }}")
