"""GEMM. A kernel joins a tile scheduler, a main loop and an epilogue in the roles of `roles.py`."""
