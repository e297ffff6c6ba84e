"""Sparse attention's backward pass."""
