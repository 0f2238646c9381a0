"""Tile sizes and split-K for the fused kernels, by rule. Nothing is tuned at run time, and nothing here needs Triton.

Sizes and the split are run-time arguments of `gemm_sm90`, so all layers of a format share its few variants.
"""

from typing import NamedTuple

MAX_SPLIT = 8
_SHARED_BYTES = 228 * 1024


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    """Columns that a warp sums in one step."""
    warps: int
    stages: int
    registers: int
    """The most that a thread may use."""
    split: int = 1
    """Of split-K: the programs that share the summed axis."""
    whole: int = 0
    """The first columns of tiles, which are not split. They fill whole waves, and the split ones share the last."""

    @property
    def pieces(self) -> int:
        """A tensor's sides are powers of two, so a tile of another height is three."""
        return 1 if self.m % 3 else 3

    @property
    def unsplit(self) -> "Tiles":
        return self._replace(split=1, whole=0)


FP8_TILE = Tiles(256, 128, 128, 4, 4, 168)
"""Of `gemm_fp8_sm90`. Tensor cores sum fp8 products in about 14 bits, so every 128 move to a float32 total."""
FP8_PIECE = 64
"""Input rows for each of its wgmma instructions."""

GEMV_TILE = Tiles(8, 16, 256, 4, 2, 128)
"""Of `gemv_mma`, whose layouts fix its n, k and stages."""

ACROSS_TILE = Tiles(128, 128, 64, 4, 5, 255)
"""Of `grouped_across_sm90`. A warp takes 32 columns. Two programs share an SM, and hide each other's ends."""

DOT_SCALED_TILE = Tiles(128, 128, 128, 8, 3, 255)
"""With fewer rows, Triton emulates the block-scaled instructions of sm_100. More would not fit sm_120's memory."""

# By the bits of a weight: the tiles of `gemm_sm90`, and the microseconds that an SM takes over 1024 columns,
# for each wave of programs and for each program. docs/development.md says how they are fitted.
CANDIDATES = {
    4: {
        Tiles(8, 64, 256, 4, 3, 128): (1.2, 1.15),
        Tiles(16, 64, 256, 4, 2, 128): (1.3, 1.15),
        Tiles(32, 64, 256, 4, 2, 128): (1.3, 1.2),
        Tiles(64, 64, 256, 4, 2, 168): (2.05, 0.9),
        Tiles(64, 128, 256, 8, 2, 128): (2.15, 2.15),
        Tiles(128, 64, 128, 4, 3, 255): (2.4, 1.7),
        Tiles(192, 128, 128, 8, 3, 255): (0, 7.75),
        Tiles(256, 128, 128, 8, 3, 255): (0, 9.35),
    },
    6: {
        Tiles(8, 64, 256, 4, 3, 128): (2.0, 1.5),
        Tiles(16, 64, 256, 4, 2, 128): (2.0, 1.5),
        Tiles(32, 64, 256, 4, 2, 128): (2.5, 1.5),
        Tiles(64, 64, 256, 4, 2, 168): (2.3, 2.6),
        Tiles(128, 64, 128, 4, 2, 168): (6.5, 1.7),
        Tiles(256, 128, 128, 8, 3, 255): (0, 11.35),
    },
    8: {
        Tiles(8, 64, 256, 4, 2, 128): (0.9, 2.0),
        Tiles(16, 64, 256, 4, 2, 128): (0.9, 2.05),
        Tiles(32, 64, 256, 4, 2, 128): (1.4, 1.9),
        Tiles(64, 64, 256, 4, 2, 168): (2.05, 1.5),
        Tiles(128, 64, 128, 4, 2, 168): (3.35, 1.75),
        Tiles(128, 128, 128, 8, 4, 255): (0, 6.65),
        Tiles(192, 128, 128, 8, 3, 255): (0, 8.35),
        Tiles(256, 128, 128, 8, 3, 255): (0, 9.95),
    },
}

# By the bits of a weight and the height of a tile: the microseconds of `gemm_fp8_sm90` for a tile, and for a step.
_FP8_TIMES = {
    4: {128: (1.04, 0.45), 192: (1.39, 0.57), 256: (2.02, 0.68)},
    8: {128: (1.04, 0.59), 192: (1.39, 0.72), 256: (2.02, 0.83)},
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def prefers_gemv(m: int, n: int, k: int) -> bool:
    """From three rows on, `gemv_mma` wins only where the other kernel's extra launches are much of the time."""
    most_weights = 25 * 2**20 if m <= GEMV_TILE.m else 6 * 2**20 if m <= 2 * GEMV_TILE.m else 0
    return m <= 2 or n * k <= most_weights


def gemv_tiles(m: int, n: int, k: int, bits: int, sm_count: int) -> Tiles:
    # More warps help if they all run at once, and all have columns to sum.
    resident = 2 if m <= 4 or bits == 4 else 1
    wide = ceil_div(n, GEMV_TILE.n) <= resident * sm_count and -k % 2048 <= k // 4
    registers = 168 if bits == 8 and not wide else 128
    return GEMV_TILE._replace(m=2 if m <= 2 else 4 if m <= 4 else 8, warps=8 if wide else 4, registers=registers)


def portable_tiles(m: int, n: int, k: int, sm_count: int) -> Tiles:
    # With 64 rows and four warps, Triton would use wgmma or tcgen05, and for the latter it fails to compile the kernel.
    tiles = Tiles(16 if m <= 16 else 32, 64, 128, 4, 2, 255) if m <= 32 else Tiles(64, 32, 128, 2, 2, 255)
    # Decoding is bound by arithmetic, so an SM wants many warps.
    wanted = ceil_div(16 * sm_count, tiles.warps * program_count(tiles, m, n))
    return tiles._replace(split=max(1, min(wanted, MAX_SPLIT, k // (2 * tiles.k))))


def loads_own_words(bits: int) -> bool:
    """TMA is slow with the 48-byte runs of fp6."""
    return bits == 6


def word_slots(stages: int) -> int:
    """A step's weights move to registers as it starts, which frees their slot a step before the input's.

    With two stages the next step is requested before that, so it needs a slot of its own.
    """
    return max(2, stages - 1)


def _shared_bytes(tiles: Tiles, bits: int) -> int:
    """Of a program of `gemm_sm90`, with what the driver reserves."""
    words = 0 if loads_own_words(bits) else word_slots(tiles.stages) * tiles.n * bits // 8
    return tiles.k * (tiles.stages * 2 * tiles.m + words) + 1100


def resident_programs(tiles: Tiles, bits: int) -> int:
    """How many programs of `gemm_sm90` an SM holds, given its 64K registers and 228 KB of shared memory."""
    return min(2**16 // (32 * tiles.warps * tiles.registers), _SHARED_BYTES // _shared_bytes(tiles, bits))


def ballast_kb(tiles: Tiles, bits: int) -> int:
    """Unused shared memory that holds an SM to `resident_programs`, for a kernel that needs fewer registers.

    Programs start while the kernel before them ends, and would otherwise crowd onto the first SMs to come free.
    """
    return max(0, (_SHARED_BYTES // (resident_programs(tiles, bits) + 1) - _shared_bytes(tiles, bits)) // 1024 + 2)


def program_count(tiles: Tiles, m: int, n: int) -> int:
    return ceil_div(m, tiles.m) * (tiles.whole + (ceil_div(n, tiles.n) - tiles.whole) * tiles.split)


def microseconds(tiles: Tiles, m: int, n: int, k: int, bits: int, sm_count: int) -> float:
    """An estimate for `gemm_sm90`, with the activation cast and split-K's reduction."""
    per_wave, per_program = CANDIDATES[bits][tiles.unsplit]
    width = n - tiles.whole * tiles.n
    total = 1.25 + m * k / 2.8e6 + (1.25 + tiles.split * m * width / 650e3 if tiles.split > 1 else 0)
    for part, columns_of_output in ((tiles.unsplit, n - width), (tiles._replace(whole=0), width)):
        load = ceil_div(program_count(part, m, columns_of_output), sm_count)
        waves = ceil_div(load, resident_programs(tiles, bits))
        columns = ceil_div(ceil_div(k, tiles.k), part.split) * tiles.k
        multiply = columns / 1024 * (waves * per_wave + load * per_program)
        total += multiply + load * tiles.m * tiles.n / 8700 + 0.6 * waves
    # Once the input is a few MB, the L2 cache feeds the programs no more than 7.5 TB/s. Narrow tiles reach that.
    read = ceil_div(m, tiles.m) * ceil_div(n, tiles.n) * k * (2 * tiles.m + tiles.n * bits / 8)
    return max(total, read / 7.5e6) if m * k > 2.5e6 else total


def gemm_choices(m: int, n: int, k: int, bits: int, sm_count: int) -> list[Tiles]:
    choices: list[Tiles] = []
    for tiles in CANDIDATES[bits]:
        # Tiles of under 64 rows are for inputs that fit in one, since each would decode the weights again.
        if min(m, 64) <= tiles.m < 2 * max(m, 8):
            choices.append(tiles)
            down, programs = ceil_div(m, tiles.m), program_count(tiles, m, n)
            slots = resident_programs(tiles, bits) * sm_count
            # A split pays only while all its programs run at once. The reduction has a row of programs for each row.
            for whole in {0, (programs - 1) // slots * slots // down if m < 2**16 else 0}:
                most = min(slots // (programs - whole * down), MAX_SPLIT, ceil_div(k, tiles.k))
                choices += [tiles._replace(split=split, whole=whole) for split in range(2, most + 1)]
    return choices


def gemm_tiles(m: int, n: int, k: int, bits: int, sm_count: int) -> Tiles:
    return min(gemm_choices(m, n, k, bits, sm_count), key=lambda tiles: microseconds(tiles, m, n, k, bits, sm_count))


def _rows_of_a_group(experts: int, m: int) -> float:
    """What few groups exceed, if rows go to experts at random. A second tile would decode the weights again."""
    mean = max(m / experts, 1)
    return mean + 2 * mean**0.5


def grouped_tiles(experts: int, m: int, n: int, bits: int, sm_count: int) -> Tiles:
    """The lowest tile of `gemm_sm90` that holds a group, and of those the widest that fills the GPU."""
    wanted = min(_rows_of_a_group(experts, m), max(tiles.m for tiles in CANDIDATES[bits]))
    height = min(tiles.m for tiles in CANDIDATES[bits] if tiles.m >= wanted)
    narrow, *others = (tiles for tiles in CANDIDATES[bits] if tiles.m == height)
    groups = max(min(experts, m), m // height)
    return next((tiles for tiles in others if groups * ceil_div(n, tiles.n) >= 2 * sm_count), narrow)


def grouped_portable_tiles(experts: int, m: int, across_blocks: bool) -> Tiles:
    """Across blocks, a tile is as wide as the largest block."""
    rows = _rows_of_a_group(experts, m)
    if across_blocks:
        return Tiles(16, 128, 32, 4, 2, 255) if rows <= 32 else Tiles(128, 128, 32, 8, 3, 255)
    return portable_tiles(int(rows), 1, 1, 1)


def fp8_microseconds(tiles: Tiles, m: int, n: int, k: int, bits: int, sm_count: int) -> float:
    """An estimate for `gemm_fp8_sm90` alone."""
    per_tile, per_step = _FP8_TIMES[bits][tiles.m]
    return ceil_div(program_count(tiles, m, n), sm_count) * (per_tile + per_step * ceil_div(k, tiles.k))


def fp8_tiles(m: int, n: int, k: int, bits: int, sm_count: int, is_grouped: bool = False) -> Tiles:
    choices = [FP8_TILE._replace(m=height) for height in _FP8_TIMES[bits]]
    return FP8_TILE if is_grouped else min(choices, key=lambda t: fp8_microseconds(t, m, n, k, bits, sm_count))


def fp8_output_slots(tiles: Tiles, bits: int) -> int:
    """How many pieces of its output `gemm_fp8_sm90` has room for in shared memory."""
    left = _SHARED_BYTES - 4096 - tiles.stages * tiles.k * (tiles.m + tiles.n * bits // 8)
    return min(tiles.m // FP8_PIECE, left // (2 * FP8_PIECE * tiles.n))
