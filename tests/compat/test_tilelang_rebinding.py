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


def read_by_the_else(x, out, steps, test):
    anchor = x[0]
    for i in steps:
        if test(x, i):
            anchor = x[i]
            out[i] = anchor
        else:
            out[i] = x[i] - anchor


def read_by_a_later_test(x, out, steps, test):
    anchor = x[0]
    for i in steps:
        if test(x, i):
            if x[i] > 10:
                anchor = x[i]
        elif anchor > x[i]:
            out[i] = 1


def first_bound_by_the_if(x, out, steps, test):
    for i in steps:
        if test(x, i):
            anchor = 5
        else:
            out[i] = anchor
            anchor += 1


def first_bound_in_an_ended_block(x, out, steps, test):
    if x[0] > 0:
        anchor = 5
    for i in steps:
        out[i] = anchor
        anchor = x[i]


def bound_by_both_sides_of_an_inner_branch(x, out, steps, test):
    anchor = 4
    if x[0] > 0:
        if x[1] > 0:  # noqa: SIM108
            anchor = 5
        else:
            anchor = 5
    out[0] = anchor


def rebound_behind_the_branches(x, out, steps, test):
    anchor = x[0]
    for i in steps:
        if test(x, i):
            out[i] = anchor
        else:
            anchor = x[i - 1]
        anchor = x[i]


def rebound_behind_a_branch_that_changes_nothing(x, out, steps, test):
    anchor = 5
    for i in steps:
        if test(x, i):
            anchor = 5
        out[i] = anchor
        anchor = x[i]


@pytest.mark.parametrize(
    ("body", "test"),
    [
        (read_by_the_else, lambda x, i, limit: i % 3 == 1),
        (read_by_the_else, lambda x, i, limit: i < limit),
        (read_by_the_else, lambda x, i, limit: i > x[i]),
        (read_by_a_later_test, lambda x, i, limit: i % 3 == 1),
        (first_bound_by_the_if, lambda x, i, limit: i == 1),
        (first_bound_in_an_ended_block, None),
        (bound_by_both_sides_of_an_inner_branch, None),
        (rebound_behind_the_branches, lambda x, i, limit: i < limit),
        (rebound_behind_a_branch_that_changes_nothing, lambda x, i, limit: i < limit),
    ],
)
def test_no_line_reads_a_name_whose_value_depends_on_the_path(body, test):
    with pytest.raises(tw.KernelError, match=r"`anchor` is rebound .* T\.alloc_var"):
        kernel_of(body, (1, 8), test).compile()


@pytest.mark.parametrize(
    ("body", "test"),
    [
        (read_by_the_else, lambda x, i, limit: i > limit - 4),
        (read_by_the_else, lambda x, i, limit: limit % 2 == 0),
        (read_by_the_else, lambda x, i, limit: limit % 2 == 1),
        (rebinds, lambda x, i, limit: limit % 2 == 1),
    ],
)
def test_a_side_that_never_follows_the_rebinding_may_read_it(device, body, test):
    x, right = [3, 50, 700, 9, 11, 130, 15, 8], [0] * 8
    body(x, right, range(1, 8), lambda x, i: test(x, i, x[7]))
    out = torch.zeros(8, dtype=torch.int32, device=device)
    kernel_of(body, (1, 8), test)(torch.tensor(x, dtype=torch.int32, device=device), out)
    assert out.tolist() == right
