"""What a backend's cost means: microseconds where we have timed the kernels, and elsewhere a rank by rule.

The estimates are fitted to times on an H100, as docs/development.md says. Each counts whole waves of tiles, because a
last wave that is nearly empty is what most often decides between two backends.
"""

import math

from ...kernels.common.heuristics import ceil_div
from ...numerics.settings import Matmul
from ..common.hardware import Hardware

# The ranks. A backend takes one only for as many rows as it suits, and otherwise is a last resort.
GEMV, VENDOR_BLOCK_SCALED, PORTABLE, BLOCK_SCALED, ROWWISE, DEQUANTIZE = range(1, 7)
LAST_RESORT = math.inf

HOST_MARGIN = 4.0
"""What the fused kernels may lose on the device and still be picked. An eager call of another takes the host over
twice as long, and a model with layers that small waits for the host. Graphs take the same route, for the same bits."""


def is_timed(hardware: Hardware) -> bool:
    return hardware.architecture.wgmma and not hardware.only_portable_because


def terms_of(matmul: Matmul, hardware: Hardware) -> tuple[int, int, int, float, float, float, int]:
    """m, n and k; millions of inputs; a pass over the weight; the work; and waves of 128 x 128 tiles.

    cuBLAS picks its own tiles, so part of its time goes by the work, and part by the waves.
    """
    m, n, k = (max(size, 1) for size in matmul[:3])
    waves = ceil_div(ceil_div(m, 128) * ceil_div(n, 128), hardware.sm_count)
    return (m, n, k, m * k / 1e6, n * k * 4.8e6 / hardware.bandwidth, m * n * k / 7.6e6 / hardware.sm_count, waves)
