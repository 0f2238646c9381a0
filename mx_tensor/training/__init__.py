"""Training with MX matmuls over high-precision weights."""
