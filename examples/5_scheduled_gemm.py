"""Tutorial 5: the scheduled level, in which the author writes the roles and the barriers.

python examples/5_scheduled_gemm.py

This is the schedule that the compiler gave tutorial 3, with one more idea: a block stays on its multiprocessor for
many tiles, so the next tile's loads run while this one is stored. Remove any wait, and run it on the CPU: the simulator
names the lines that race.
"""

import torch

import tilewright as tw
import tilewright.language as T


@tw.jit
def matmul(A, B, blocks, block_m=128, block_n=256, block_k=64, stages=3):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((K, N), T.float16)
    C = T.empty((M, N), T.float16)
    m_blocks, n_blocks, k_blocks = T.ceildiv(M, block_m), T.ceildiv(N, block_n), T.ceildiv(K, block_k)

    with T.Kernel(blocks, threads=384) as block:
        a = T.alloc_shared((stages, block_m, block_k), T.float16)
        b = T.alloc_shared((stages, block_k, block_n), T.float16)
        c = T.alloc_shared((block_m, block_n), T.float16)
        full = T.alloc_barrier([1] * stages)  # the producer has arrived, and so have the bytes that it announced
        empty = T.alloc_barrier([256] * stages)  # every consumer has finished with the stage

        with T.ws(0):  # the producer: the first warpgroup of 128 threads
            T.dec_max_nreg(40)  # it leaves its registers to the consumers
            step = T.alloc_var(T.int32)
            if T.elect():
                for tile in range(block, m_blocks * n_blocks, blocks):
                    for k in range(k_blocks):
                        stage = step % stages
                        T.mbarrier_wait_parity(empty[stage], step // stages % 2 ^ 1)  # the first round passes at once
                        T.mbarrier_arrive_expect_tx(full[stage], T.size_in_bytes(a[stage], b[stage]))
                        T.tma_load(A[tile % m_blocks * block_m, k * block_k], a[stage], full[stage])
                        T.tma_load(B[k * block_k, tile // m_blocks * block_n], b[stage], full[stage])
                        step += 1

        with T.ws(1, 2):  # the consumers, which share each GEMM
            T.inc_max_nreg(232)
            acc = T.alloc_fragment((block_m, block_n), T.float32)
            step = T.alloc_var(T.int32)
            for tile in range(block, m_blocks * n_blocks, blocks):
                for k in range(k_blocks):
                    stage = step % stages
                    T.mbarrier_wait_parity(full[stage], step // stages % 2)
                    T.wgmma_gemm(a[stage], b[stage], acc, clear_accum=k == 0)
                    T.wait_wgmma(1)  # this wgmma runs on, but the one before has ended, which frees its stage
                    if k > 0:
                        T.mbarrier_arrive(empty[(step - 1) % stages])
                    step += 1
                T.wait_wgmma(0)
                T.mbarrier_arrive(empty[(step - 1) % stages])

                T.tma_store_wait()  # the previous tile has left `c`
                T.copy(acc, c)
                T.tma_copy(c, C[tile % m_blocks * block_m, tile // m_blocks * block_n])
            T.tma_store_wait()
    return C


if __name__ == "__main__":
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    device = "cuda" if on_hopper else "cpu"
    a, b = torch.randn(300, 200, device=device).half(), torch.randn(200, 264, device=device).half()
    product = matmul(a, b, blocks=2)  # for speed, as many blocks as the GPU has multiprocessors
    torch.testing.assert_close(product, (a.float() @ b.float()).half(), atol=1e-3, rtol=2e-3)
    print(f"The product is right on {device}.")
