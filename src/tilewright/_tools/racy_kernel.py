"""A kernel with a race, for `tilewright demo`. A GPU would give the right answer on most runs."""

import tilewright.language as T

STEPS, WIDTH = 4, 128


@T.prim_func
def copy_rows(source: T.Tensor((STEPS, WIDTH), "float32"), target: T.Tensor((STEPS, WIDTH), "float32")) -> None:
    with T.Kernel(1, threads=256):
        rows = T.alloc_shared((2, WIDTH), "float32")
        filled = T.alloc_barrier([128] * STEPS)
        with T.ws(0):
            for step in T.serial(STEPS):
                T.copy(source[step, :], rows[step % 2, :])  # nothing waits until this buffer has been read
                T.mbarrier_arrive(filled[step])
        with T.ws(1):
            for step in T.serial(STEPS):
                T.mbarrier_wait_parity(filled[step], 0)
                T.copy(rows[step % 2, :], target[step, :])
