"""The compiler's vocabulary: types, expressions, buffers, layouts, statements and the instruction table."""
