"""Attention in int8, on the integer tensor cores."""
