"""Gated layers: a dense one, and a whole layer of experts."""
