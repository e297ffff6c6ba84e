"""`tilelang.language` has the names of the tile language, and its refusals."""

from functools import partial as _partial

from tilewright import language as _language
from tilewright.language import *  # noqa: F403

__getattr__ = _partial(getattr, _language)
