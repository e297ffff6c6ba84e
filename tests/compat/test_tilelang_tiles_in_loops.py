"""Tiles that together exceed shared memory, in a loop that needs few of them at a time."""

import pytest
import torch

import tilewright as tw
from tilewright.compat.tilelang import language as T

ROWS, COLUMNS = 160, 128  # two such tiles of int32 fit, and three do not


def in_turn(fill_first, use_first=False):
    @tw.jit
    def kernel(X: T.Tensor((2, ROWS, COLUMNS), T.int32)):
        Out = T.empty((2, ROWS, COLUMNS), T.int32)
        with T.Kernel(1, threads=512):
            first, second, third = (T.alloc_shared((ROWS, COLUMNS), T.int32) for _ in range(3))
            for step in range(2):
                T.macro(fill_first)(X, step, first)
                for i, j in T.Parallel(ROWS, COLUMNS):
                    second[i, j] = first[ROWS - 1 - i, j] + step
                for i, j in T.Parallel(ROWS, COLUMNS):
                    third[i, j] = second[i, COLUMNS - 1 - j] * 3
                T.copy(third, Out[step, :, :])
            if use_first:
                T.copy(first, Out[0, :, :])
        return Out

    return kernel


def copied(X, step, tile):
    T.copy(X[step, :, :], tile)


def in_groups_of_rows(X, step, tile):
    for group, row, j in T.Parallel(ROWS // 4, 4, COLUMNS):
        tile[group * 4 + row, j] = X[step, group * 4 + row, j]


def only_once(X, step, tile):
    if step == 0:
        T.copy(X[0, :, :], tile)


def in_part(X, step, tile):
    for i, j in T.Parallel(ROWS - 1, COLUMNS):
        tile[i, j] = X[step, i, j]


def where_positive(X, step, tile):
    for i, j in T.Parallel(ROWS, COLUMNS):
        if X[step, i, j] > 0:
            tile[i, j] = X[step, i, j]


def accumulated(X, step, tile):
    for i, j in T.Parallel(ROWS, COLUMNS):
        tile[i, j] = T.if_then_else(step == 0, 0, tile[i, j]) + X[step, i, j]


@pytest.mark.parametrize("fill", [copied, in_groups_of_rows])
def test_a_tile_that_each_iteration_overwrites_lends_its_bytes(device, fill):
    x = torch.randint(-1000, 1000, (2, ROWS, COLUMNS), dtype=torch.int32)
    right = (x.flip(1, 2) + torch.arange(2).view(2, 1, 1)) * 3
    assert torch.equal(in_turn(fill)(x.to(device)).cpu().long(), right)


@pytest.mark.parametrize("fill", [only_once, in_part, where_positive, accumulated, copied])
def test_a_tile_that_may_hold_earlier_values_keeps_its_bytes(fill):
    with pytest.raises(tw.KernelError, match="bytes of shared memory"):
        in_turn(fill, use_first=fill is copied).compile().get_kernel_source()
