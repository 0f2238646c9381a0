"""Matmul kernels in Gluon that decode weights in registers, for mma.sync and Hopper's wgmma and TMA."""
