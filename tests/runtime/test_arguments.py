"""A wrong argument to a user's kernel raises before the launch, and is named."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T

rows = T.dynamic("rows")


@T.prim_func
def scale(x: T.Tensor((rows, 64)), factor: T.int32, out: T.Tensor((rows, 64))):
    with T.Kernel(rows, threads=32) as row:
        for column in T.Parallel(64):
            out[row, column] = x[row, column] * factor


MISTAKES = {
    "`x` must be a tensor": lambda x, out: (x.tolist(), 2, out),
    "`x` must have dtype float32": lambda x, out: (x.double(), 2, out),
    "`x` must have rank 2": lambda x, out: (x[0], 2, out),
    "`out` must have shape": lambda x, out: (x, 2, out[:2]),
    "`x` must have strides": lambda x, out: (x.T.contiguous().T, 2, out),
    "`x` must start on a": lambda x, out: (x.new_zeros(3 * 64 + 1)[1:].view(3, 64), 2, out),
    "`out` is on meta": lambda x, out: (x, 2, out.to("meta")),
    "`factor` must be an integer": lambda x, out: (x, 2.5, out),
    "`factor` is 2147483648": lambda x, out: (x, 2**31, out),
    "takes 3 arguments": lambda x, out: (x, out),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_wrong_argument_is_named(device, words):
    x, out = torch.ones(3, 64, device=device), torch.zeros(3, 64, device=device)
    with pytest.raises((TypeError, ValueError), match=words):
        tw.compile(scale)(*MISTAKES[words](x, out))
    assert not out.any()


def test_one_kernel_serves_every_length(device):
    kernel = tw.compile(scale)
    for length in 0, 1, 5:
        x, out = torch.randn(2, length, 64, device=device)
        kernel(x, -3, out)
        assert torch.equal(out, -3 * x)
