"""Tutorial 1: a grid of blocks, and a parallel loop in each.

python examples/1_vector_add.py

CUDA tensors run on the GPU. CPU tensors run in the simulator, so no tutorial needs a GPU.
"""

import torch

import tilewright as tw
import tilewright.language as T


@tw.jit
def add(X, Y, block=1024):
    N = T.dynamic("N")  # read from the tensors of each call, so one compilation serves every length
    X: T.Tensor((N,), T.float32)
    Y: T.Tensor((N,), T.float32)
    Sum = T.empty((N,), T.float32)

    # Everything under T.Kernel runs once in each block. `block` is a Python number, fixed when the kernel is built.
    with T.Kernel(T.ceildiv(N, block), threads=256) as index:
        for i in T.Parallel(block):  # the block's threads share these turns
            at = index * block + i
            Sum[at] = X[at] + Y[at]  # past the end, loads give 0 and stores are dropped
    return Sum


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for length in 1, 1024, 5000:
        x, y = torch.randn(length, device=device), torch.randn(length, device=device)
        torch.testing.assert_close(add(x, y), x + y)
    print(f"The sums are right on {device}.")
