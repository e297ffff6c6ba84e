"""What a call does around its launches: loops of them, workspaces, barriers among the grid, and absent arguments."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T


def test_a_loop_repeats_launches_that_share_a_workspace(device):
    @tw.jit
    def rotate(X, steps):
        n = T.dynamic("n")
        X: T.Tensor((n,), T.int32)
        Moved = T.alloc_global((n,), T.int32)
        for step in range(1, steps):
            with T.Kernel(n, threads=1) as i:
                Moved[(i + step) % n] = X[i]
            with T.Kernel(n, threads=1) as i:
                X[i] = Moved[i]
        with T.Kernel(1, threads=1):
            X[0] += 100

    for n, steps, distance in (9, 4, 6), (5, 4, 6), (5, 1, 0):
        rotate(x := torch.arange(n, dtype=torch.int32, device=device), steps)
        assert x.tolist() == [(i - distance) % n + 100 * (i == 0) for i in range(n)]


def test_a_loop_around_launches_needs_known_bounds():
    def kernel(count: T.int32):
        for _ in range(count):
            with T.Kernel(1):
                pass

    with pytest.raises(tw.KernelError, match="bounds that are known at build time"):
        T.prim_func(kernel)


@tw.jit
def relay(X, rounds):
    blocks = T.dynamic("blocks")
    X: T.Tensor((blocks, 64), T.int32)
    with T.Kernel(blocks, threads=64) as block:
        row = T.alloc_fragment(64, T.int32)
        for _ in range(rounds):
            T.copy(X[(block + 1) % blocks, :], row)
            T.sync_grid()
            T.copy(row, X[block, :])
            T.sync_grid()


def test_the_grid_meets_again_and_again(device):
    start = torch.randint(0, 999, (200 if device.type == "cuda" else 7, 64), dtype=torch.int32, device=device)
    x = start.clone()
    for _ in range(2):
        relay(x, 3)
    assert torch.equal(x, start.roll(-6, 0))


@pytest.mark.gpu
def test_a_grid_that_cannot_meet_is_refused():
    with pytest.raises(ValueError, match="cannot run"):
        relay(torch.zeros(10**5, 64, dtype=torch.int32, device="cuda"), 1)


def test_none_stands_for_what_the_kernel_never_uses(device):
    n, spare = T.dynamic("n, spare")

    @T.prim_func
    def kernel(Bias: T.Tensor(n), Out: T.Tensor(n), Notes: T.Tensor(spare), X: T.Tensor(n), scale: T.float32):
        with T.Kernel(n, threads=1) as i:
            Out[i] = 2 * X[i] + spare

    compiled, x = tw.compile(kernel, out_idx=1), torch.arange(5.0, device=device)
    assert torch.equal(compiled(None, None, x, None), 2 * x)
    assert torch.equal(compiled(None, x[:3], x, 1.0), 2 * x + 3)
    with pytest.raises(TypeError, match="`X` cannot be None"):
        compiled(x, x, None, 1.0)
