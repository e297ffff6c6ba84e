"""Lowers tile IR to thread IR, and prints that as CUDA C++."""
