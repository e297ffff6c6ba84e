"""Dense and grouped matrix products."""

from tilewright._ops.gemm.api import aligned_grouped_matmul, grouped_matmul, masked_matmul, matmul, sized_grouped_matmul
from tilewright._ops.gemm.launch import settings

__all__ = ["aligned_grouped_matmul", "grouped_matmul", "masked_matmul", "matmul", "settings", "sized_grouped_matmul"]
