"""Tile sizes for the fused kernels, by rule. The rules come from sweeps on an H200; nothing is tuned at run time.

The input's row count only picks a bucket and a split, and the split is a run-time argument, so a layer compiles
at most eight variants.
"""

from typing import NamedTuple

FEW_ROWS = 8
MAX_SPLIT = 8


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    """Columns that a warp sums in one step."""
    warps: int
    stages: int
    split: int = 1
    """Programs that share the summed axis."""


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def few_rows_tiles(m: int, n: int, processors: int) -> Tiles:
    if m == 1:
        return Tiles(1, 16, 256, 4, 3)
    # Taller tiles read the input fewer times, but only pay if there are still enough to fill the GPU.
    return Tiles(4 if m <= 4 else 8, 32 if n >= 24 * processors else 16, 256, 4, 3)


def many_rows_tiles(m: int, n: int, k: int, bits: int, processors: int) -> Tiles:
    # `resident` is how many programs run well on a processor at once, given their registers and shared memory.
    if m <= 16:
        tiles, resident = (Tiles(16, 64, 256, 4, 3), 4) if bits == 4 else (Tiles(16, 64, 256, 4, 4), 2)
    elif m <= 32:
        tall = bits == 4 and n >= 64 * processors
        tiles = Tiles(32, 128, 256, 8, 3) if tall else Tiles(32, 64, 256, 4, 3)
        resident = 3 if bits == 4 and not tall else 2
    elif m <= 64 or bits == 6:
        # fp6 needs steps of 256 columns, and shared memory holds those for no more than 64 rows.
        tall = n * k >= 128 * 2048 * processors
        tiles, resident = Tiles(64, 128, 256, 8, 3) if tall else Tiles(64, 64, 256, 4, 3), 1
        if bits == 4 and n >= 192 * processors:
            tiles, resident = Tiles(64, 128, 128, 4, 4), 2
    else:
        tall = bits == 4 and _ceil_div(m, 128) * n >= 192 * processors
        tiles, resident = Tiles(128, 128 if tall else 64, 128, 4, 3), 2

    # As many parts as run at once, each of two steps or more, and no more than it takes to make the longest that short.
    steps = _ceil_div(k, tiles.k)
    room = resident * processors // (_ceil_div(m, tiles.m) * _ceil_div(n, tiles.n))
    longest = _ceil_div(steps, max(1, min(room, MAX_SPLIT, steps // 2)))
    return tiles._replace(split=_ceil_div(steps, longest))
