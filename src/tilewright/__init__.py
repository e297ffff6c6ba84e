"""Fast Hopper kernels for PyTorch, the tile language that they are written in, and its simulator."""

from tilewright._runtime.simulation import simulate

__version__ = "0.1.0"

__all__ = ["simulate"]
