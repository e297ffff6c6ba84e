"""Masks and score functions that users write with PyTorch's operations."""
