"""A drop-in for FlashMLA's sparse prefill."""

from tilewright.compat._hooks.drop_in import LIBRARIES, not_offered
from tilewright.compat.flash_mla.flash_mla_interface import flash_mla_sparse_fwd

__version__ = LIBRARIES["flash_mla"].version
__all__ = ["flash_mla_sparse_fwd"]
__getattr__ = not_offered(__name__)
