"""DeepGEMM's helpers: rounding and casts from `math`, the groups' alignment and the scales' layouts from `layout`."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.deep_gemm.utils import layout, math
from tilewright.compat.deep_gemm.utils.layout import *  # noqa: F403
from tilewright.compat.deep_gemm.utils.math import *  # noqa: F403

__getattr__ = not_offered(__name__)
__all__ = []
__all__ += layout.__all__
__all__ += math.__all__
