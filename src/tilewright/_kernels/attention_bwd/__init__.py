"""Attention's backward pass."""
