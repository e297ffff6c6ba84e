"""Dense and grouped GEMM."""
