"""The GPU."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang._unusable import unusable

__getattr__ = not_offered(__name__)

CUDA = CDNA = unusable("the roller, which recommends configurations,")
