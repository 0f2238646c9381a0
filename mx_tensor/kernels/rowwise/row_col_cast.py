"""Casts a matrix along its rows and along its columns, and folds both results, in two reads of it.

Folding needs each line's largest scale before its first element is written. So a first kernel surveys the lines, rows
and columns alike, and a second casts them. Rows alone take one read, if a program can hold them. A line that cannot be
folded is stored as plain MX, with a line scale of 0.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...numerics.e8m0 import exponent_carry
from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ...torch_internals import allocator
from ..common.arguments import Lines
from ..common.launch import Launch
from ..common.primitives import let_next_kernel_start, wait_for_inputs
from .line_tiles import corner, fold_tile, load_tile, note_peaks

_LONGEST_HELD_ROW = 16384
NO_LINES = (None,) * len(Lines._fields)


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
    row, column = corner(tl.num_programs(0) - 1 - tl.program_id(0), COLUMNS, TILE)
    x = load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, True) if ALONG else None
    # The cache serves the second load.
    y = load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, False) if DOWN else None
    if ALONG:
        note_peaks(x, PEAKS, row, rows)
    if DOWN:
        note_peaks(y, PEAKS + 2 * rows, column, COLUMNS)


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
    row, column = corner(tl.program_id(0), COLUMNS, TILE)
    x = load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, True) if ALONG else None
    y = load_tile(X, row, column, rows, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, False) if DOWN else None
    if ALONG:
        fold_tile(x, PEAKS, SEEDS, ROW_DATA, ROW_BLOCK_SCALE, ROW_SCALE, row, column, rows, COLUMNS, WHOLE, FMT, CARRY)
    if DOWN:
        fold_tile(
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
    x = load_tile(X, row, 0, rows, columns, COLUMNS, False, 1, WIDTH, BLOCK, True)
    fold_tile(x, None, SEED, DATA, BLOCK_SCALE, SCALE, row, 0, rows, COLUMNS, False, FMT, CARRY)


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
        self._cast(x, peaks, seeds, *(rows or NO_LINES), *(columns or NO_LINES))

    def at(self, stream: int, x: int, peaks: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        """By address, without seeds, once `launches` have their launchers. `peaks` is `peak_count` zeros in int32."""
        if self._survey is None:
            return self._cast.launcher.run(stream, x, None, *rows)
        self._survey.launcher.run(stream, x, peaks)
        self._cast.launcher.run(stream, x, peaks, None, *(rows or NO_LINES), *(columns or NO_LINES))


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
