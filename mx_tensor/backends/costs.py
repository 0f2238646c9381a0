"""How long each route takes on Hopper, in microseconds. Only their order matters.

The constants are fitted to times on an H200, as docs/development.md says. Each estimate counts whole waves of tiles,
because a last wave that is nearly empty is what most often decides between two routes.
"""

from ..kernels.common import heuristics
from ..kernels.common.heuristics import FP8_TILE, ceil_div
from .hardware import Hardware


def microseconds(backend: str, m: int, n: int, k: int, bits: int, hardware: Hardware, casts_input: bool) -> float:
    processors, weight_pass, inputs = hardware.processors, n * k * 4.8e6 / hardware.bandwidth, m * k / 1e6
    # cuBLAS picks its own tiles, so part of its time goes by the amount of work and part by waves.
    work, waves = m * n * k / 7.6e6 / processors, ceil_div(ceil_div(m, 128) * ceil_div(n, 128), processors)
    if backend == "dequantize":
        staging = 0.81 + 1.32 * inputs if casts_input else 0
        wide_waves = ceil_div(ceil_div(m, 128) * ceil_div(n, 256), processors)
        return 2.2 + staging + 0.96 * weight_pass + 1.91 * work + 1.62 * waves + 0.74 * wide_waves * k / 1024
    if backend == "scaled_mm":
        # One warp folds a whole row, so long rows take long however few they are.
        folding = 0.45 * inputs + 0.76 * weight_pass + 0.56 * k / 1024
        return 2.49 + folding + 0.59 * work + waves * (1.83 + 1.44 * k / 1024)
    if backend == "triton_fp8":
        waves = ceil_div(heuristics.program_count(FP8_TILE, m, n), processors)
        return 1.85 + 0.48 * inputs + waves * (3.78 + 0.81 * ceil_div(k, FP8_TILE.k))
    fused = heuristics.microseconds(heuristics.many_rows_tiles(m, n, k, bits, processors), m, n, k, bits, processors)
    # Decoding while multiplying draws more power than cuBLAS, so the clock falls with the amount of work.
    return 0.97 * fused + 0.21 * work + (0.18 * inputs if casts_input else 0)
