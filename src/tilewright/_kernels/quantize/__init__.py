"""Casts to FP8 with a scale for each block."""
