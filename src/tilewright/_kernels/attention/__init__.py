"""Dense attention. `forward` is the kernel; the other modules are its parts, and two small kernels beside it."""
