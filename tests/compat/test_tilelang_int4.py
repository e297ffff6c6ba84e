"""Tensors of int4, which the caller passes two to a byte."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.compat.tilelang import language as T


def packed(values):
    return (values[..., ::2] & 15 | (values[..., 1::2] & 15) << 4).to(torch.int8)


@pytest.mark.parametrize("a_type", ["int4", "int8"])
def test_a_product_is_exact(device, a_type):
    @tw.jit
    def product(A: T.Tensor((50, 96), a_type), B: T.Tensor((32, 96), T.int4)):
        C = T.empty((50, 32), T.int32)
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), a_type), T.alloc_shared((32, 64), T.int4)
            acc = T.alloc_fragment((64, 32), T.int32)
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[0, 0])
        return C

    limit = 8 if a_type == "int4" else 128
    a, b = torch.randint(-limit, limit, (50, 96)), torch.randint(-8, 8, (32, 96))
    c = product((packed(a) if a_type == "int4" else a.to(torch.int8)).to(device), packed(b).to(device))
    assert torch.equal(c.cpu().long(), a @ b.T)


def test_elements_keep_their_sign_and_are_computed_in_int32(device):
    @tw.jit
    def widen(X: T.Tensor((3, 16), T.int4)):
        Scaled, Mixed, Sums = T.empty((4, 16), T.float16), T.empty((4, 16), T.int32), T.empty((4,), T.int32)
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({X: -3})
            tile = T.alloc_fragment((4, 16), T.int4)
            T.copy(X[0, 1], tile)
            for i, j in T.Parallel(4, 16):
                x = tile[i, j]
                Scaled[i, j] = x * 0.5
                Mixed[i, j] = x * x - ~x + T.if_then_else(x < 0, -x, T.int4(9))
            T.reduce_sum(tile, Sums)
        return Scaled, Mixed, Sums

    values = torch.stack([torch.randperm(16) - 8 for _ in range(3)])
    x = F.pad(values[:, 1:], (0, 1, 0, 1), value=-3)
    scaled, mixed, sums = (result.cpu() for result in widen(packed(values).to(device)))
    assert torch.equal(scaled.float(), x / 2) and torch.equal(sums.long(), x.sum(1))
    assert torch.equal(mixed.long(), x * x - ~x + torch.where(x < 0, -x, -7))


def test_a_byte_beside_them_is_widened_too(device):
    @tw.jit
    def dequantize(X: T.Tensor((16,), T.int4)):
        Out = T.empty((3, 16), T.int32)
        with T.Kernel(1, threads=32):
            for j in T.Parallel(16):
                Out[0, j], Out[1, j], Out[2, j] = X[j] - T.uint8(3), X[j] * T.int8(100), X[j] < T.uint8(2)
        return Out

    x = torch.arange(-8, 8)
    assert torch.equal(dequantize(packed(x).to(device)).cpu().long(), torch.stack([x - 3, x * 100, x < 2]))


def test_a_stored_integer_wraps_and_a_float_saturates(device):
    @tw.jit
    def narrow(X: T.Tensor((2, 20), T.int32)):
        Wrapped, Saturated, Last = T.empty((2, 20), T.int4), T.empty((2, 20), T.int4), T.empty((1,), T.int32)
        with T.Kernel(1, threads=32):
            T.copy(X, Wrapped)
            for i, j in T.Parallel(2, 20):
                Saturated[i, j] = X[i, j] * 0.75
            counter = T.alloc_var(T.int4, init=7)
            counter += X[1, 2]
            Last[0] = counter
        return Wrapped, Saturated, Last

    x = torch.arange(-20, 20, dtype=torch.int32).view(2, 20)
    wrapped, saturated, last = (result.cpu() for result in narrow(x.to(device)))
    assert torch.equal(wrapped, packed(x)) and torch.equal(saturated, packed((x * 0.75).int().clamp(-8, 7)))
    assert last.item() == -7


def accumulates(X):
    tile, acc = T.alloc_shared((64, 64), T.int4), T.alloc_fragment((64, 64), T.int4)
    T.gemm(tile, tile, acc)


def views_a_tile(X):
    T.view(T.alloc_shared((64, 64), T.int4), dtype=T.int8)


def stores_half_a_byte(X):
    X[0, T.get_thread_binding()] = 1


def reinterprets(X):
    T.reinterpret(X[0, 0], T.float4_e2m1fn)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (accumulates, "widen it"),
        (views_a_tile, "a byte of its own"),
        (stores_half_a_byte, "share a byte"),
        (reinterprets, "use T.view"),
    ],
)
def test_what_needs_half_a_byte_is_refused(body, message):
    @tw.jit
    def kernel(X: T.Tensor((64, 128), T.int4)):
        with T.Kernel(1, threads=128):
            body(X)

    with pytest.raises(tw.KernelError, match=message):
        kernel.compile().get_kernel_source()


def test_a_scalar_parameter_is_refused():
    def kernel(x: T.int4): ...

    with pytest.raises(tw.KernelError, match="at least 8 bits"):
        T.prim_func(kernel)
