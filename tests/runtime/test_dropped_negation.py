"""ptxas drops a negation when it fuses two maxima. Only a GPU shows that, so elsewhere we check the remedy."""

import re

import pytest
import torch
from small_kernels import expect

import tilewright.language as T
from tilewright._runtime.ptxas_faults.dropped_negation import is_at_risk

A, B, C = torch.randint(-99, 100, (3, 128), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
CHAINS = {
    "maxima": (lambda a, b, c: T.max(T.max(a, -b), c), A.maximum(-B).maximum(C)),
    "minima": (lambda a, b, c: T.min(c, T.min(-a, b)), (-A).minimum(B).minimum(C)),
    "distances": (lambda a, b, c: T.max(T.abs(a), T.abs(b)), A.abs().maximum(B.abs())),
    "comparisons": (lambda a, b, c: T.max(T.if_then_else(a > -b, a, -b), c), A.maximum(-B).maximum(C)),
}


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_keeps_its_signs(device, name):
    chain, right = CHAINS[name]

    @expect(device, torch.stack([A, B, C]), right)
    def kernel(X, Out):
        for i in T.Parallel(128):
            Out[i] = chain(X[0, i], X[1, i], X[2, i])

    if name != "comparisons":
        assert re.search(r"prmt\.b32 .* 0x3210", kernel.get_ptx())


@pytest.mark.parametrize(
    ("ptx", "right"),
    [
        ("neg.s32 %r2, %r1; max.s32 %r3, %r0, %r2; max.s32 %r4, %r3, 7;", True),
        ("neg.s32 %r2, %r1; mov.u32 %r9, %r2; min.s32 %r3, %r9, %r0; mov.b32 %r8, %r3; min.s32 %r4, %r5, %r8;", True),
        ("neg.s32 %r2, %r1; max.s32 %r3, %r0, %r2; min.s32 %r4, %r3, %r5;", False),
        ("neg.s32 %r2, %r1; max.s32 %r3, %r0, %r5; max.s32 %r4, %r3, %r2;", False),
        ("neg.s32 %r2, %r1; max.u32 %r3, %r0, %r2; max.u32 %r4, %r3, %r5;", False),
    ],
)
def test_only_the_faulty_chain_is_at_risk(ptx, right):
    assert is_at_risk(ptx) == right
