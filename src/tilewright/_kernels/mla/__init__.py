"""Sparse latent attention: one entry point, and a schedule each for many heads and for few."""

from tilewright._kernels.mla.scheduler import STEP, VALUES, Schedule
from tilewright._kernels.mla.sparse import sparse_kernel

__all__ = ["STEP", "VALUES", "Schedule", "sparse_kernel"]
