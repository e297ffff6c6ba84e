"""Tutorial 3: shared tiles, tensor cores and a pipelined loop, in a matrix product.

python examples/3_gemm.py

The loop reads as if each iteration loaded its tiles and then multiplied them. On Hopper the compiler adds a producer
that runs up to `stages` iterations ahead with TMA, and multiplies with wgmma. On other GPUs it uses cp.async and
mma.sync. `matmul.get_kernel_source(a, b)` shows the result.
"""

from math import ceil

import torch

import tilewright as tw
import tilewright.language as T


def best_tile(m, n, multiprocessors=132):
    """Blocks run in waves, and a last wave that is half empty takes as long as a full one."""
    times = {(128, 256): 1, (192, 192): 1.14, (128, 192): 0.77, (128, 128): 0.54}  # of one block, on an H200
    return min(times, key=lambda tile: times[tile] * ceil(ceil(m / tile[0]) * ceil(n / tile[1]) / multiprocessors))


@tw.jit
def matmul(A, B, block_m=None, block_n=None, block_k=64, stages=4, threads=None):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((K, N), T.float16)
    C = T.empty((M, N), T.float16)
    if not (block_m and block_n):
        block_m, block_n = best_tile(M, N)
    threads = threads or 2 * block_m  # a warpgroup for each 64 rows

    with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
        a = T.alloc_shared((block_m, block_k), T.float16)
        b = T.alloc_shared((block_k, block_n), T.float16)
        acc = T.alloc_fragment((block_m, block_n), T.float32)

        T.use_swizzle(8)  # blocks that run together then share more of A and B in the L2 cache
        T.clear(acc)
        for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
            T.copy(A[by * block_m, k * block_k], a)  # an element names the corner of a tile
            T.copy(B[k * block_k, bx * block_n], b)
            T.gemm(a, b, acc)
        T.copy(acc, C[by * block_m, bx * block_n])
    return C


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # No size is a multiple of its tile: what overhangs reads as zero and is not written.
    a, b = torch.randn(200, 328, device=device).half(), torch.randn(328, 264, device=device).half()
    torch.testing.assert_close(matmul(a, b), (a.float() @ b.float()).half(), atol=1e-3, rtol=2e-3)
    print(f"The product is right on {device}.")
