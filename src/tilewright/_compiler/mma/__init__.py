"""Chooses the tensor cores' instructions for each GEMM, and knows their rules."""
