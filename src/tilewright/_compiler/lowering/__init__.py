"""Expands tile IR into thread IR."""
