"""Matmul kernels in plain Triton, for any GPU."""
