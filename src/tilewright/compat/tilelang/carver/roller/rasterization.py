"""The roller's orders of blocks."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang._unusable import unusable

__getattr__ = not_offered(__name__)

NoRasterization = unusable("the roller, which recommends configurations,")
