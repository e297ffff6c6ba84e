"""Of TileLang's settings, the folder in which programs keep extensions of their own."""

from tilewright._runtime.cache import folder as _folder
from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)

TILELANG_CACHE_DIR = str(_folder())
