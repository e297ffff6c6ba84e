"""ptxas does not wrap the negation of -32768. Only a GPU shows that, so elsewhere we check the remedy."""

import pytest
import torch
from small_kernels import expect

import tilewright.language as T
from tilewright._runtime.ptxas_faults.unwrapped_negation import is_at_risk

A = torch.tensor([-32768, -32767, -1, 0, 1, 32767, -32768, 9] * 16, dtype=torch.int16)
B = A.roll(3)
USES = {
    "maximum": (lambda a, b: T.max(b, -a), B.maximum(-A)),
    "magnitude": (lambda a, b: T.abs(a) < b, A.abs() < B),
    "comparison": (lambda a, b: -a < b, -A < B),
    "shift": (lambda a, b: -a >> 1, -A >> 1),
    "widening": (lambda a, b: (-a).astype("int64") + b, (-A).long() + B),
    "narrowing": (lambda a, b: (-a.astype("int32")).astype("int16") < b, -A < B),
    "unsigned": (lambda a, b: (-a.astype("uint16")).astype("int16") < b, -A < B),
}


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", USES)
def test_the_least_int16_is_its_own_negation(device, name):
    use, right = USES[name]

    @expect(device, torch.stack([A, B]), right.long())
    def kernel(X, Out):
        for i in T.Parallel(128):
            Out[i] = use(X[0, i], X[1, i])

    assert "neg.s16" not in kernel.get_ptx()


@pytest.mark.parametrize(
    ("ptx", "right"),
    [
        ("neg.s16 %rs2, %rs1; cvt.s32.s16 %r3, %rs2;", True),
        ("neg.s16 %rs2, %rs1; selp.b16 %rs4, %rs2, 0, %p1; setp.gt.s16 %p2, %rs3, %rs4;", True),
        ("neg.s16 %rs2, %rs1; cvt.s32.s16 %r3, %rs1;", False),
        ("neg.s16 %rs2, %rs1; cvt.u32.u16 %r3, %rs2; st.global.u16 [%rd1], %rs2;", False),
    ],
)
def test_only_a_signed_reading_is_at_risk(ptx, right):
    assert is_at_risk(ptx) == right
