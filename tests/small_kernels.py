"""Runs a function as the body of a kernel from one tensor to another."""

import torch

import tilewright as tw
import tilewright.language as T


def kernel_of(body, x, out, threads=128, blocks=1, **options):
    source, target = (T.Tensor(tuple(tensor.shape), tensor.dtype) for tensor in (x, out))
    inlined = T.macro(body)

    @T.prim_func
    def kernel(X: source, Out: target):
        with T.Kernel(blocks, threads=threads):
            inlined(X, Out)

    return tw.compile(kernel, **options)


def expect(device, x, right, tolerance=0.0, **options):
    """As a decorator: runs the body on `x` and a zeroed output, which must become `right`. Gives the kernel."""

    def check(body):
        out = torch.zeros(right.shape, dtype=right.dtype, device=device)
        kernel = kernel_of(body, x, out, **options)
        kernel(x.contiguous().to(device), out)
        torch.testing.assert_close(out.cpu(), right, rtol=tolerance, atol=tolerance, equal_nan=True)
        return kernel

    return check


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)
