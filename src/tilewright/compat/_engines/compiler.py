"""A program that compiles the pickled kernels on its standard input into the cache, on all cores.

An engine's worker cannot do that itself: it is a daemon, which may have no children in `multiprocessing`, and it holds
a CUDA context, which must not be forked.
"""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

from tilewright._runtime.kernel import Kernel, compiled
from tilewright._runtime.processes import cores, end_with_parent


def _compile(kernel: Kernel) -> None:
    compiled(kernel)


if __name__ == "__main__":
    kernels = pickle.load(sys.stdin.buffer)
    forking = multiprocessing.get_context("fork")  # so that PyTorch is imported once
    with ProcessPoolExecutor(min(cores(), len(kernels)), forking, initializer=end_with_parent) as pool:
        list(pool.map(_compile, kernels))
