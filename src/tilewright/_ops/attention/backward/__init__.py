"""Attention's backward pass, as an operation of its own."""
