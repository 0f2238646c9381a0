"""What a backend's cost means: microseconds where we have timed the kernels, and elsewhere a rank by rule.

The estimates are fitted to times on an H200, as docs/development.md says. Each counts whole waves of tiles, because a
last wave that is nearly empty is what most often decides between two backends.
"""

import math
from typing import NamedTuple

from ...kernels.common.heuristics import ceil_div
from ..common.hardware import Hardware
from .backend import Matmul

# The ranks. A backend takes one only for as many rows as it suits, and otherwise is a last resort.
GEMV, VENDOR_BLOCK_SCALED, PORTABLE, BLOCK_SCALED, ROWWISE, DEQUANTIZE = range(1, 7)
LAST_RESORT = math.inf


def is_timed(hardware: Hardware) -> bool:
    return hardware.architecture.wgmma and not hardware.only_portable_because


class Terms(NamedTuple):
    """What the estimates are made of."""

    m: int
    n: int
    k: int
    inputs: float
    """In millions."""
    weight_pass: float
    work: float
    """cuBLAS picks its own tiles, so part of its time goes by this, and part by `waves` of 128 x 128."""
    waves: int


def terms_of(matmul: Matmul, hardware: Hardware) -> Terms:
    m, n, k = (max(size, 1) for size in matmul[:3])
    waves = ceil_div(ceil_div(m, 128) * ceil_div(n, 128), hardware.sm_count)
    return Terms(m, n, k, m * k / 1e6, n * k * 4.8e6 / hardware.bandwidth, m * n * k / 7.6e6 / hardware.sm_count, waves)
