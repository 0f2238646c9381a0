"""Casts a matrix along its rows and along its columns, and folds both results, in two reads of it.

Folding needs each line's largest scale before its first element is written. So a first kernel surveys the lines, rows
and columns alike, and a second casts them. Rows alone take one read, if a program can hold them. A line that cannot be
folded is stored as plain MX, with a line scale of 0.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...numerics.e8m0 import exponent_carry
from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ...torch_internals import allocator
from ..common import blocks, stochastic
from ..common.arguments import Lines, folded_format
from ..common.launch import Launch
from ..common.primitives import INTERPRETED, as_float, let_next_kernel_start, wait_for_inputs, widen

_LARGEST_BITS = tl.constexpr(0x7FFFFFFF)
# The matmul multiplies its sums by two line scales, and must not overflow or underflow on the way.
_MOST_BINADES = tl.constexpr(60)
_LONGEST_HELD_ROW = 16384
_NO_LINES = (None,) * len(Lines._fields)
_stored_as = triton.constexpr_function(folded_format)


@triton.constexpr_function
def _headroom(fmt: Format) -> int:
    return math.floor(math.log2(_stored_as(fmt).largest / fmt.largest))


@triton.constexpr_function
def _last_place(fmt: Format) -> int:
    """The exponent of its smallest subnormal."""
    return fmt.emin - fmt.mantissa_bits


@triton.jit
def _corner(tile: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ACROSS: tl.constexpr = (COLUMNS + TILE - 1) // TILE
    return tile // ACROSS * TILE, tile % ACROSS * TILE


@triton.jit
def _load_tile(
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
def _line_peaks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each line's highest block peak, and the complement of its lowest but zero, so that both are maxima."""
    peak = blocks.peak_bits(widen(x))
    return tl.max(peak, 1), tl.max(tl.where(peak == 0, 0, _LARGEST_BITS - peak), 1)


@triton.jit
def _note_peaks(x: tl.tensor, PEAKS: tl.tensor, first: tl.tensor, lines: tl.tensor) -> None:
    highest, lowest = _line_peaks(x)
    line = first + tl.arange(0, x.shape[0])
    tl.atomic_max(PEAKS + line, highest, line < lines, sem="relaxed")
    tl.atomic_max(PEAKS + lines + line, lowest, line < lines, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "columns"])
def _survey(
    X: tl.tensor,
    PEAKS: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALONG: tl.constexpr,
    DOWN: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    # Last tile first, since whatever wrote X left its end in the cache, and this leaves its start there.
    row, column = _corner(tl.num_programs(0) - 1 - tl.program_id(0), COLUMNS, TILE)
    x = _load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, True) if ALONG else None
    # The cache serves the second load.
    y = _load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, False) if DOWN else None
    if ALONG:
        _note_peaks(x, PEAKS, row, rows)
    if DOWN:
        _note_peaks(y, PEAKS + 2 * rows, column, COLUMNS)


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
def _fold_tile(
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
) -> None:
    """Without PEAKS, the tile holds whole lines."""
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

    count, is_stored = (length + BLOCK - 1) // BLOCK, True if WHOLE else line < (lines + 15) // 16 * 16
    place, block = tl.arange(0, BLOCKS * BLOCK)[None, :], tl.arange(0, BLOCKS)[None, :]
    first_block, left = line.to(tl.int64) * count + start // BLOCK, BLOCKS if WHOLE else count - start // BLOCK
    codes = codes.to(tl.uint8).reshape(LINES, BLOCKS * BLOCK)
    tl.store(DATA + first_block * BLOCK + place, codes, (place < left * BLOCK) & is_stored)
    # A folded line has no use for these, and writing them a few bytes at a time is slow.
    tl.store(SCALE + first_block + block, scale.to(tl.uint8), (block < left) & ~folds & is_stored)
    if start == 0:
        tl.store(LINE_SCALE + line, as_float(tl.where(folds, top, 0) << 23), is_stored)


@triton.jit(do_not_specialize=["rows", "columns"])
def _row_col_cast(
    X: tl.tensor,
    PEAKS: tl.tensor,
    SEEDS: tl.tensor,
    ROW_DATA: tl.tensor,
    ROW_BLOCK_SCALE: tl.tensor,
    ROW_SCALE: tl.tensor,
    COLUMN_DATA: tl.tensor,
    COLUMN_BLOCK_SCALE: tl.tensor,
    COLUMN_SCALE: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALONG: tl.constexpr,
    DOWN: tl.constexpr,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    row, column = _corner(tl.program_id(0), COLUMNS, TILE)
    x = _load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, True) if ALONG else None
    y = _load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, False) if DOWN else None
    if ALONG:
        _fold_tile(x, PEAKS, SEEDS, ROW_DATA, ROW_BLOCK_SCALE, ROW_SCALE, row, column, rows, COLUMNS, WHOLE, FMT, CARRY)
    if DOWN:
        _fold_tile(
            y, PEAKS + 2 * rows, None if SEEDS is None else SEEDS + 1, COLUMN_DATA, COLUMN_BLOCK_SCALE, COLUMN_SCALE,
            column, row, COLUMNS, rows, WHOLE, FMT, CARRY,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "columns"])
def _fold_held_rows(
    X: tl.tensor,
    SEED: tl.tensor,
    DATA: tl.tensor,
    BLOCK_SCALE: tl.tensor,
    SCALE: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
) -> None:
    """A program takes one row. With a few, their lanes would interleave, and Triton 3.6 would mix up their peaks."""
    wait_for_inputs()
    let_next_kernel_start()
    row = tl.program_id(0)
    x = _load_tile(X, row, 0, rows, columns, COLUMNS, False, 1, WIDTH, BLOCK, True)
    _fold_tile(x, None, SEED, DATA, BLOCK_SCALE, SCALE, row, 0, rows, COLUMNS, False, FMT, CARRY)


class Fold:
    """Fills the lines of a contiguous matrix that is not empty: its rows, its columns or both, as planned."""

    def __init__(self, device: torch.device, shape: tuple[int, int], cast: Launch, survey: Launch | None) -> None:
        self._cast: Any = cast
        self._survey: Any = survey
        self.launches = [cast] if survey is None else [survey, cast]
        self.peak_count = 2 * sum(shape)
        self._empty_peaks = allocator(device, (self.peak_count,), torch.int32)

    def __call__(self, x: torch.Tensor, seeds: torch.Tensor | None, rows: Lines | None, columns: Lines | None) -> None:
        """`seeds` has one for each of the two, to round at random."""
        if self._survey is None:
            return self._cast(x, seeds, *(rows or ()))
        self._survey(x, peaks := self._empty_peaks().zero_())
        self._cast(x, peaks, seeds, *(rows or _NO_LINES), *(columns or _NO_LINES))

    def at(self, stream: int, x: int, peaks: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        """By address, without seeds, once `launches` have their launchers. `peaks` is `peak_count` zeros in int32."""
        if self._survey is None:
            return self._cast.launcher.run(stream, x, None, *rows)
        self._survey.launcher.run(stream, x, peaks)
        self._cast.launcher.run(stream, x, peaks, None, *(rows or _NO_LINES), *(columns or _NO_LINES))


@functools.lru_cache(maxsize=1024)
def plan(
    device: torch.device,
    dtype: torch.dtype,
    is_stochastic: bool,
    shape: tuple[int, int],
    directions: tuple[bool, bool],
    settings: tuple[Format, Rounding, int],
) -> Fold:
    """The kernels are compiled for each length of a row."""
    (rows, columns), (fmt, rounding, block_size) = shape, settings
    cast = {"FMT": fmt, "CARRY": exponent_carry(fmt, rounding), "launch_pdl": True}
    if not directions[1] and columns <= _LONGEST_HELD_ROW:
        width = max(triton.next_power_of_2(columns), 256)
        held = {"rows": rows, "columns": columns, "COLUMNS": columns, "WIDTH": width, "BLOCK": block_size}
        grid = (triton.cdiv(rows, 16) * 16,)
        warps = max(width // 2048, 1)
        return Fold(device, shape, Launch(_fold_held_rows, grid, device, **held, **cast, num_warps=warps), None)
    # On an H100, larger tiles or more warps are up to a third slower. A tile holds whole blocks.
    tile = max(64, block_size)
    grid = (triton.cdiv(rows, tile) * triton.cdiv(columns, tile),)
    bound = {
        "rows": rows,
        "columns": columns,
        "COLUMNS": columns,
        "WHOLE": rows % tile == columns % tile == 0,
        "TILE": tile,
    }
    bound |= {"BLOCK": block_size, "ALONG": directions[0], "DOWN": directions[1], "num_warps": tile // 32}
    survey = Launch(_survey, grid, device, **bound, launch_pdl=True)
    return Fold(device, shape, Launch(_row_col_cast, grid, device, **bound, **cast), survey)
