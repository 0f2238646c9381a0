"""The device functions that load a tile of a matrix, survey its lines, and cast and fold them."""

import math

import triton
import triton.language as tl

from ...numerics.formats import Format
from ..common import blocks, stochastic
from ..common.arguments import folded_format
from ..common.primitives import INTERPRETED, as_float, widen

_LARGEST_BITS = tl.constexpr(0x7FFFFFFF)
# The matmul multiplies its sums by two line scales, and must not overflow or underflow on the way.
_MOST_BINADES = tl.constexpr(60)
_stored_as = triton.constexpr_function(folded_format)


@triton.constexpr_function
def _headroom(fmt: Format) -> int:
    return math.floor(math.log2(_stored_as(fmt).largest / fmt.largest))


@triton.constexpr_function
def _last_place(fmt: Format) -> int:
    """The exponent of its smallest subnormal."""
    return fmt.emin - fmt.mantissa_bits


@triton.jit
def corner(tile: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ACROSS: tl.constexpr = (COLUMNS + TILE - 1) // TILE
    return tile // ACROSS * TILE, tile % ACROSS * TILE


@triton.jit
def load_tile(
    X: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ALONG: tl.constexpr,
) -> tl.tensor:
    """A tile of blocks, along the rows or down the columns. If WHOLE, no tile crosses the matrix's edge."""
    if ALONG:
        down = tl.arange(0, HEIGHT)[:, None, None]
        across = 16 * tl.arange(0, WIDTH // 16)[None, :, None] + tl.arange(0, 8)[None, None, :]
    else:
        # In this shape, and two columns at a time, each thread loads whole blocks and finds their peaks alone.
        down = tl.arange(0, BLOCK)[:, None, None] + BLOCK * tl.arange(0, HEIGHT // BLOCK)[None, :, None]
        across = tl.max_contiguous(tl.arange(0, WIDTH), 2)[None, None, :]
    # The masks must not be known when compiling. If the assembler can tell that two pairs of values are both zero, it
    # converts one to fp8, and takes the other from a register that it never wrote. Rounding only says how it aligns.
    ALIGNMENT: tl.constexpr = COLUMNS & -COLUMNS
    left = columns // ALIGNMENT * ALIGNMENT - column
    pointers = X + row.to(tl.int64) * COLUMNS + column + down.to(tl.int64) * COLUMNS + across
    first = tl.load(pointers) if WHOLE else tl.load(pointers, (down < rows - row) & (across < left), 0.0)
    if ALONG:
        # Two loads give a thread 16 values of a block, which halves the work that it repeats for each.
        inside = (down < rows - row) & (across + 8 < left)
        second = tl.load(pointers + 8) if WHOLE else tl.load(pointers + 8, inside, 0.0)
        return tl.join(first, second).permute(0, 1, 3, 2).reshape(HEIGHT, WIDTH // BLOCK, BLOCK)
    else:
        return first.permute(2, 1, 0)


@triton.jit
def complement(peak: tl.tensor) -> tl.tensor:
    """Its maximum finds the lowest peak but zero."""
    return tl.where(peak == 0, 0, _LARGEST_BITS - peak)


@triton.jit
def _line_peaks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each line's highest block peak, and the complement of its lowest but zero, so that both are maxima."""
    peak = blocks.peak_bits(widen(x))
    return tl.max(peak, 1), tl.max(complement(peak), 1)


@triton.jit
def note_peaks(x: tl.tensor, PEAKS: tl.tensor, first: tl.tensor, lines: tl.tensor) -> None:
    highest, lowest = _line_peaks(x)
    line = first + tl.arange(0, x.shape[0])
    tl.atomic_max(PEAKS + line, highest, line < lines, sem="relaxed")
    tl.atomic_max(PEAKS + lines + line, lowest, line < lines, sem="relaxed")


@triton.jit
def _line_scales(
    highest: tl.tensor, lowest: tl.tensor, FMT: tl.constexpr, CARRY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each line's scale byte, and whether folding keeps every element within 2^-8.8 of its block's peak."""
    STORED: tl.constexpr = _stored_as(FMT)
    top = blocks.choose_scales(highest, FMT, CARRY) - _headroom(FMT)
    top = tl.where(highest == 0, 127, top)
    is_exact = blocks.choose_scales(lowest, FMT, CARRY) - top + _last_place(FMT) >= _last_place(STORED)
    # In a float's bits, 224 is 1.75 * 2^7.
    stays_high = lowest - (3 << 21) >= (top + 7 + _last_place(STORED)) << 23
    return top, (is_exact | stays_high) & (tl.abs(top - 127) <= _MOST_BINADES)


@triton.jit
def fold_tile(
    x: tl.tensor,
    PEAKS: tl.tensor,
    SEED: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    LINE_SCALE: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    WHOLE: tl.constexpr,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
    end: tl.tensor = None,
    origin: tl.tensor = 0,
) -> None:
    """Without PEAKS, the tile holds whole lines. A group's lines stop at `end`, or begin at the place `origin`."""
    STORED: tl.constexpr = _stored_as(FMT)
    LINES: tl.constexpr = x.shape[0]
    BLOCKS: tl.constexpr = x.shape[1]
    BLOCK: tl.constexpr = x.shape[2]
    line = first + tl.arange(0, LINES)[:, None]
    if PEAKS is None:
        highest, lowest = _line_peaks(x)
        highest, lowest = highest[:, None], lowest[:, None]
    else:
        highest, lowest = tl.load(PEAKS + line, line < lines, 0), tl.load(PEAKS + lines + line, line < lines, 0)
    top, folds = _line_scales(highest, _LARGEST_BITS - lowest, FMT, CARRY)

    values = widen(x)
    scale = blocks.choose_scales(blocks.peak_bits(values), FMT, CARRY)
    # Only a block of zeros is deep enough to be clamped.
    shift = tl.where(folds, tl.maximum(scale - top, -30), 0)
    inverse, factor = blocks.scale_values(254 - scale), as_float((127 + shift) << 23)
    # Under a NaN scale, no code matters.
    valid = tl.full(scale.shape, True, tl.int1)
    if SEED is not None:
        # Rounded straight to what the fold can hold, since rounding that to nearest would bring a bias back.
        least_step = as_float((127 + _last_place(STORED) - shift) << 23)[:, :, None]
        noise = stochastic.uniform(SEED, first, start, LINES, BLOCKS, BLOCK)
        elements = stochastic.round_at_random(values * inverse[:, :, None], noise, FMT, least_step)
        codes = blocks.encode(elements, factor, valid, STORED)
    elif FMT == blocks.E4M3 and not INTERPRETED:
        # In float16, each instruction serves two values.
        halves = blocks.encode(values, inverse, valid, FMT).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        codes = (halves * factor.to(tl.float16)[:, :, None]).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = blocks.encode(blocks.decode(blocks.encode(values, inverse, valid, FMT), FMT), factor, valid, STORED)

    count = (length + BLOCK - 1) // BLOCK
    is_stored = True if WHOLE else line < ((lines + 15) // 16 * 16 if end is None else end)
    place, block = tl.arange(0, BLOCKS * BLOCK)[None, :], tl.arange(0, BLOCKS)[None, :]
    first_block, left = line.to(tl.int64) * count + start // BLOCK, BLOCKS if WHOLE else count - start // BLOCK
    codes = codes.to(tl.uint8).reshape(LINES, BLOCKS * BLOCK)
    tl.store(DATA + first_block * BLOCK + place, codes, (place < left * BLOCK) & is_stored)
    # A folded line has no use for these, and writing them a few bytes at a time is slow.
    tl.store(SCALE + first_block + block, scale.to(tl.uint8), (block < left) & ~folds & is_stored)
    if start == origin:
        tl.store(LINE_SCALE + line, as_float(tl.where(folds, top, 0) << 23), is_stored)
