"""Training with MX products over high-precision weights."""
