"""The kernel library and its building blocks, written in the tile language alone."""
