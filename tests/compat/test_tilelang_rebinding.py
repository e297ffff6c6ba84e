"""TileLang keeps a rebinding to its branch. Python carries it round the loop, to an earlier line that reads it."""

import pytest
import torch

import tilewright as tw
from tilewright.compat.tilelang import language as T


def rebinds(x, out, steps, test):
    anchor = x[0]
    for i in steps:
        if test(x, i):
            out[i] = x[i] - anchor
        else:
            anchor = x[i - 1]
            out[i] = x[i] + anchor


def rebinds_twice_over(x, out, steps, test):
    anchor = x[0]
    for _ in range(2):
        for i in steps:
            if test(x, i):
                out[i] = anchor
            else:
                anchor = x[i - 1]


def kernel_of(body, steps, test):
    @tw.jit
    def kernel(X: T.Tensor((8,), T.int32), Out: T.Tensor((8,), T.int32)):
        with T.Kernel(1, threads=1):
            limit = X[7]
            T.macro(body)(X, Out, T.serial(*steps), lambda x, i: test(x, i, limit))

    return kernel


@pytest.mark.parametrize("test", [lambda x, i, limit: 2 * i + 2 <= limit, lambda x, i, limit: limit - 2 > i])
def test_a_branch_that_is_over_for_good_may_have_read_it(device, test):
    x, right = [3, 50, 700, 9, 11, 130, 15, 8], [0] * 8
    rebinds(x, right, range(1, 8), lambda x, i: test(x, i, x[7]))
    out = torch.zeros(8, dtype=torch.int32, device=device)
    kernel_of(rebinds, (1, 8), test)(torch.tensor(x, dtype=torch.int32, device=device), out)
    assert out.tolist() == right


@pytest.mark.parametrize(
    ("body", "steps", "test"),
    [
        (rebinds, (1, 8), lambda x, i, limit: i > limit),
        (rebinds, (7, 0, -1), lambda x, i, limit: i < limit),
        (rebinds, (1, 8), lambda x, i, limit: i % 3 < limit),
        (rebinds, (1, 8), lambda x, i, limit: i < x[i]),
        (rebinds_twice_over, (1, 8), lambda x, i, limit: i < limit),
    ],
)
def test_a_branch_that_may_come_again_may_not(body, steps, test):
    with pytest.raises(tw.KernelError, match=r"`anchor` is rebound .* T\.alloc_var"):
        kernel_of(body, steps, test).compile()
