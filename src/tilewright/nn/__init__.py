"""PyTorch modules on our kernels, and the function that switches a whole model to them."""

from tilewright.nn._convert import convert
from tilewright.nn._linear import Linear

__all__ = ["Linear", "convert"]
