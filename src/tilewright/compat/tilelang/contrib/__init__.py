"""What TileLang knows of CUDA's tools."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang.contrib import nvcc

__all__ = ["nvcc"]
__getattr__ = not_offered(__name__)
