"""Kernels for a CPU, in C. `c/` is built at install into one library, which links against neither torch nor Python."""
