"""A layout hint. The MMA emitters are not offered: use `T.gemm`."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang.layout import make_swizzled_layout

__getattr__ = not_offered(__name__)

make_mma_swizzle_layout = make_swizzled_layout
