"""Sparse latent attention: one entry point, and a schedule each for many heads and for few."""

from tilewright._kernels.sparse.entry import sparse_kernel
from tilewright._kernels.sparse.work import STEP, VALUES, Schedule

__all__ = ["STEP", "VALUES", "Schedule", "sparse_kernel"]
