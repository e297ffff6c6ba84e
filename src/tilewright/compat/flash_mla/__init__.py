"""A drop-in for FlashMLA's kernels for Hopper: sparse prefill, and dense and sparse decoding."""

from tilewright.compat._hooks.drop_in import LIBRARIES, not_offered
from tilewright.compat.flash_mla import flash_mla_interface
from tilewright.compat.flash_mla.flash_mla_interface import *  # noqa: F403

__version__ = LIBRARIES["flash_mla"].version
__all__ = []
__all__ += flash_mla_interface.__all__
__getattr__ = not_offered(__name__)
