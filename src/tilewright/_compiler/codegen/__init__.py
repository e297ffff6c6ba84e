"""Prints thread IR as CUDA C++."""
