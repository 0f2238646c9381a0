"""What the kernels share: device functions for blocks and packing, tile heuristics, and launching."""
