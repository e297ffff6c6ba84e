"""The GEMM family: one main loop, with a scheduler for each form and two ways to store."""
