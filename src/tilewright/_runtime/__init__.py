"""Compiling with NVRTC, the disk cache, and launching on a GPU or in the simulator."""
