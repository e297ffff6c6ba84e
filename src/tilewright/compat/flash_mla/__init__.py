"""A drop-in for FlashMLA's kernels for Hopper: sparse prefill, and dense and sparse decoding."""

from tilewright.compat._hooks.drop_in import LIBRARIES, not_offered
from tilewright.compat.flash_mla.flash_mla_interface import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8,
    get_mla_decoding_metadata,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)

__version__ = LIBRARIES["flash_mla"].version
__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]
__getattr__ = not_offered(__name__)
