"""Tutorial 2: fragments and reductions, in a row softmax and an RMS norm.

python examples/2_softmax.py

A fragment is a tile in the registers of a block's threads. The compiler decides which thread holds which element,
and writes the shuffles and barriers of a reduction. Each row is read once and written once.
"""

import torch

import tilewright as tw
import tilewright.language as T


@tw.jit
def softmax(X, threads=256):
    M, N = T.const("M, N")  # plain numbers, read from X: each new shape compiles once
    X: T.Tensor((M, N), T.float16)
    Y = T.empty((M, N), T.float16)

    with T.Kernel(M, threads=threads) as row:
        x = T.alloc_fragment((N,), T.float32)
        row_max = T.alloc_fragment((1,), T.float32)
        row_sum = T.alloc_fragment((1,), T.float32)

        T.copy(X[row, :], x)  # a copy also converts
        T.reduce_max(x, row_max)
        for j in T.Parallel(N):
            x[j] = T.exp2((x[j] - row_max[0]) * 1.442695041)  # exp(x) is exp2(x * log2(e))
        T.reduce_sum(x, row_sum)
        scale = 1 / row_sum[0]
        for j in T.Parallel(N):
            Y[row, j] = x[j] * scale
    return Y


@tw.jit
def rms_norm(X, Weight, eps=1e-6, threads=256):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float16)
    Weight: T.Tensor((N,), T.float16)
    Y = T.empty((M, N), T.float16)

    with T.Kernel(M, threads=threads) as row:
        x = T.alloc_fragment((N,), T.float32)
        squares = T.alloc_fragment((N,), T.float32)
        row_sum = T.alloc_fragment((1,), T.float32)

        T.copy(X[row, :], x)
        for j in T.Parallel(N):
            squares[j] = x[j] * x[j]
        T.reduce_sum(squares, row_sum)
        scale = T.rsqrt(row_sum[0] / N + eps)
        for j in T.Parallel(N):
            Y[row, j] = x[j] * scale * Weight[j]
    return Y


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = torch.randn(6, 3000, device=device).half(), torch.randn(3000, device=device).half()
    torch.testing.assert_close(softmax(x), x.float().softmax(-1).half())
    expected = torch.nn.functional.rms_norm(x.float(), [3000], weight.float(), eps=1e-6)
    torch.testing.assert_close(rms_norm(x, weight), expected.half())
    print(f"The softmax and the norm are right on {device}.")
