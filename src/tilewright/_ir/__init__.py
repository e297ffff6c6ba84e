"""The compiler's vocabulary: types, expressions, buffers, layouts, statements and the instruction table."""

from tilewright._ir import builder, program  # noqa: F401  (they complete `overloads`)
