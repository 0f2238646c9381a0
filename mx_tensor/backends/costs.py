"""How long each route takes on Hopper, in microseconds. Only their order matters.

The constants are fitted to times on an H200, as docs/development.md says. Each estimate counts whole waves of tiles,
because a last wave that is nearly empty is what most often decides between two routes.
"""

from ..kernels import tiles
from ..kernels.tiles import FP8_TILE, ceil_div
from .hardware import Hardware


def _throttled(microseconds: float) -> float:
    """A kernel that decodes as it multiplies draws more power than cuBLAS, so over a long run its clock falls more."""
    return microseconds * (1 + min(0.1, microseconds / 2500))


def microseconds(backend: str, m: int, n: int, k: int, bits: int, hardware: Hardware, casts_input: bool) -> float:
    processors, weight_pass = hardware.processors, n * k * 4.8e6 / hardware.bandwidth
    # cuBLAS picks its own tiles, so part of its time goes by the amount of work and part by waves.
    work, waves = m * n * k / 7.6e6 / processors, ceil_div(ceil_div(m, 128) * ceil_div(n, 128), processors)
    if backend == "dequantize":
        staging = 1 + 0.7e-6 * m * k if casts_input else 0
        return 4.2 + staging + 0.25e-6 * m * k + 0.89 * weight_pass + 1.9 * work + 0.55 * waves * (1 + k / 1024)
    if backend == "scaled_mm":
        folding = 0.46e-6 * m * k + (0.37 + 0.032 * bits) * weight_pass
        return 5.1 + folding + 0.37 * work + waves * (3 + 1.63 * k / 1024)
    if backend == "triton_fp8":
        waves = ceil_div(tiles.program_count(FP8_TILE, m, n), processors)
        return _throttled(1.6 + 0.63e-6 * m * k + waves * (3.9 + 0.79 * ceil_div(k, FP8_TILE.k)))
    return _throttled(tiles.microseconds(tiles.many_rows_tiles(m, n, k, bits, processors), m, n, k, bits, processors))
