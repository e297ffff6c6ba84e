"""`tilelang.language` is the tile language itself."""

import sys

import tilewright.language

sys.modules[__name__] = tilewright.language
