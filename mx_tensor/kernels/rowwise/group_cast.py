"""`row_col_cast` for a matrix whose rows are in groups: the tokens of each expert, or the matrices of a stack.

Each group's part of a column is a line of its own, with its own blocks and scale. The parts lie one after another,
each padded with zeros to whole spans. Tiles are laid over those padded columns, so that none holds two groups.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ...numerics.e8m0 import exponent_carry
from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ..common.arguments import GROUP_SPAN, Lines
from ..common.launch import Launch
from ..common.primitives import as_bits, let_next_kernel_start, wait_for_inputs, widen
from ..gemm.groups import group_slots
from .line_tiles import complement, corner, fold_tile, load_tile, note_peaks
from .row_col_cast import NO_LINES

SPAN = tl.constexpr(GROUP_SPAN)
Cast = tuple[Format, Rounding, int]


@triton.jit(do_not_specialize=["rows", "groups", "spans"])
def _lay_out_groups(
    ENDS: tl.tensor,
    STARTS: tl.tensor,
    SPANS: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    spans: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Writes where each group starts, and for each span what `_place` reads. A program takes a group.

    The rows past the last group are one more, and the program after that marks the spans that are left over.
    """
    wait_for_inputs()
    let_next_kernel_start()
    group, slot = tl.program_id(0), tl.arange(0, SLOTS)
    # Clamped, so that no offsets can lead outside the matrices.
    firsts = tl.minimum(tl.maximum(tl.load(ENDS + slot - 1, (slot > 0) & (slot <= groups), 0), 0), rows)
    ends = tl.minimum(tl.maximum(tl.where(slot < groups, tl.load(ENDS + slot, slot < groups, 0), rows), firsts), rows)
    counts, is_own = tl.maximum((ends - firsts + SPAN - 1) // SPAN, 1), (slot == group) & (group <= groups)
    start = tl.minimum(tl.sum(tl.where(slot < group, counts, 0)), spans)
    stop = tl.where(group <= groups, tl.minimum(start + tl.sum(tl.where(is_own, counts, 0)), spans), spans)
    first, end = tl.sum(tl.where(is_own, firsts, 0)), tl.sum(tl.where(is_own, ends, 0))
    tl.store(STARTS + group, start * SPAN, group <= groups)
    field = tl.arange(0, 4)[None, :]
    entry = tl.where(field == 0, tl.where(group <= groups, group, -1), start * SPAN)
    entry = tl.where(field == 2, first, tl.where(field == 3, end, entry))
    for run in range(start, stop, 32):
        span = run + tl.arange(0, 32)[:, None]
        tl.store(SPANS + 4 * span + field, entry, span < stop)


@triton.jit
def _place(SPANS: tl.tensor, place: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For a place in the padded columns: its group or -1, where that starts in them, its row, and the group's end.

    Without SPANS, each group has HEIGHT rows.
    """
    if SPANS is None:
        PADDED: tl.constexpr = (HEIGHT + SPAN - 1) // SPAN * SPAN
        group = place // PADDED
        origin, first, end = group * PADDED, group * HEIGHT, (group + 1) * HEIGHT
    else:
        entry = SPANS + place // SPAN * 4
        group, origin, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    return group, origin, first + place - origin, end


@triton.jit
def _survey_tile(
    X: tl.tensor,
    ROW_PEAKS: tl.tensor,
    COLUMN_PEAKS: tl.tensor,
    at: tl.tuple,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group, row, column, end, rows, columns = at
    x = None if ROW_PEAKS is None else load_tile(X, row, column, end, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, True)
    y = load_tile(X, row, column, end, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, False)
    if ROW_PEAKS is not None:
        # The next group's rows were loaded as zeros, which change no peak.
        note_peaks(x, ROW_PEAKS, row, rows)
    note_peaks(y, COLUMN_PEAKS + group * 2 * COLUMNS, column, COLUMNS)


@triton.jit(do_not_specialize=["rows", "columns"])
def _survey_groups(
    X: tl.tensor,
    SPANS: tl.tensor,
    ROW_PEAKS: tl.tensor,
    COLUMN_PEAKS: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    # Last tile first, as in the survey of a whole matrix.
    place, column = corner(tl.num_programs(0) - 1 - tl.program_id(0), COLUMNS, TILE)
    group, _, row, end = _place(SPANS, place, HEIGHT)
    at = group, row, column, end, rows, columns
    if (row + TILE <= end) & (column + TILE <= COLUMNS):
        _survey_tile(X, ROW_PEAKS, COLUMN_PEAKS, at, COLUMNS, True, TILE, BLOCK)
    elif row < end:
        _survey_tile(X, ROW_PEAKS, COLUMN_PEAKS, at, COLUMNS, False, TILE, BLOCK)


@triton.jit
def _cast_tile(
    X: tl.tensor,
    ROW_PEAKS: tl.tensor,
    COLUMN_PEAKS: tl.tensor,
    SEEDS: tl.tensor,
    ROW_DATA: tl.tensor,
    ROW_BLOCK_SCALE: tl.tensor,
    ROW_SCALE: tl.tensor,
    of_columns: tl.tuple,
    at: tl.tuple,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
) -> None:
    DATA, BLOCK_SCALE, SCALE, length, origin, place = of_columns
    group, row, column, end, rows, columns = at
    x = None if ROW_PEAKS is None else load_tile(X, row, column, end, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, True)
    y = load_tile(X, row, column, end, columns, COLUMNS, WHOLE, TILE, TILE, BLOCK, False)
    if ROW_PEAKS is not None:
        fold_tile(
            x, ROW_PEAKS, SEEDS, ROW_DATA, ROW_BLOCK_SCALE, ROW_SCALE, row, column, rows, COLUMNS, WHOLE, FMT, CARRY,
            end,
        )  # fmt: skip
    fold_tile(
        y, COLUMN_PEAKS + group * 2 * COLUMNS, None if SEEDS is None else SEEDS + 1, DATA, BLOCK_SCALE,
        SCALE + group * COLUMNS, column, place, COLUMNS, length, WHOLE, FMT, CARRY, None, origin,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "columns", "length"])
def _cast_groups(
    X: tl.tensor,
    SPANS: tl.tensor,
    ROW_PEAKS: tl.tensor,
    COLUMN_PEAKS: tl.tensor,
    SEEDS: tl.tensor,
    ROW_DATA: tl.tensor,
    ROW_BLOCK_SCALE: tl.tensor,
    ROW_SCALE: tl.tensor,
    COLUMN_DATA: tl.tensor,
    COLUMN_BLOCK_SCALE: tl.tensor,
    COLUMN_SCALE: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    place, column = corner(tl.program_id(0), COLUMNS, TILE)
    group, origin, row, end = _place(SPANS, place, HEIGHT)
    of_columns = COLUMN_DATA, COLUMN_BLOCK_SCALE, COLUMN_SCALE, length, origin, place
    at = group, row, column, end, rows, columns
    # Only the tiles at a group's edges pay for masks.
    if (row + TILE <= end) & (column + TILE <= COLUMNS):
        _cast_tile(
            X, ROW_PEAKS, COLUMN_PEAKS, SEEDS, ROW_DATA, ROW_BLOCK_SCALE, ROW_SCALE, of_columns, at,
            COLUMNS, True, TILE, BLOCK, FMT, CARRY,
        )  # fmt: skip
    elif group >= 0:
        _cast_tile(
            X, ROW_PEAKS, COLUMN_PEAKS, SEEDS, ROW_DATA, ROW_BLOCK_SCALE, ROW_SCALE, of_columns, at,
            COLUMNS, False, TILE, BLOCK, FMT, CARRY,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "columns"])
def _fold_rows_and_survey(
    X: tl.tensor,
    SEED: tl.tensor,
    DATA: tl.tensor,
    BLOCK_SCALE: tl.tensor,
    SCALE: tl.tensor,
    COLUMN_PEAKS: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
) -> None:
    """A program holds one row at a time, and takes as many as make a block of each column."""
    DOWN: tl.constexpr = (HEIGHT + BLOCK - 1) // BLOCK
    wait_for_inputs()
    let_next_kernel_start()
    group, start = tl.program_id(0) // DOWN, tl.program_id(0) % DOWN * BLOCK
    peak = tl.zeros((1, WIDTH // BLOCK, BLOCK), tl.float32)
    # If it pipelines this loop, Triton 3.6 works the scales out twice, the second time with an add.s16x2.
    for step in range(0, tl.minimum(-start + HEIGHT, BLOCK)):
        row = group * HEIGHT + start + step
        x = load_tile(X, row, 0, rows, columns, COLUMNS, False, 1, WIDTH, BLOCK, True)
        fold_tile(x, None, SEED, DATA, BLOCK_SCALE, SCALE, row, 0, rows, COLUMNS, False, FMT, CARRY)
        peak = tl.maximum(peak, tl.abs(widen(x)), propagate_nan=tl.PropagateNan.ALL)
    # Atomics are not vectors, so neighbouring threads should take neighbouring columns.
    column, bits = tl.max_contiguous(tl.arange(0, WIDTH), 1), as_bits(peak).reshape(WIDTH)
    peaks = COLUMN_PEAKS + group * 2 * COLUMNS + column
    tl.atomic_max(peaks, bits, column < COLUMNS, sem="relaxed")
    tl.atomic_max(peaks + COLUMNS, complement(bits), column < COLUMNS, sem="relaxed")


@functools.lru_cache(maxsize=1024)
def _plan_layout(device: torch.device, rows: int, groups: int, spans: int) -> Launch:
    bound = {"rows": rows, "groups": groups, "spans": spans, "SLOTS": group_slots(groups + 1)}
    return Launch(_lay_out_groups, (groups + 2,), device, **bound, num_warps=1, launch_pdl=True)


@functools.lru_cache(maxsize=1024)
def _plan_tiles(
    device: torch.device, variant: Sequence[object], shape: tuple[int, int], height: int, length: int, cast: Cast
) -> tuple[Launch, Launch]:
    """The survey and the cast. `variant` tells apart the calls whose tensors differ in dtype, or in which are given."""
    (rows, columns), (fmt, rounding, block_size) = shape, cast
    tile = max(64, block_size)
    grid = (length // tile * triton.cdiv(columns, tile),)
    bound = {"rows": rows, "columns": columns, "HEIGHT": height, "COLUMNS": columns, "TILE": tile, "BLOCK": block_size}
    bound |= {"num_warps": tile // 32, "launch_pdl": True}
    own = {"length": length, "FMT": fmt, "CARRY": exponent_carry(fmt, rounding)}
    return Launch(_survey_groups, grid, device, **bound), Launch(_cast_groups, grid, device, **bound, **own)


@functools.lru_cache(maxsize=1024)
def _plan_rows(device: torch.device, variant: Sequence[object], shape: tuple[int, int, int], cast: Cast) -> Launch:
    (groups, height, columns), (fmt, rounding, block_size) = shape, cast
    width, grid = max(triton.next_power_of_2(columns), 256), (groups * triton.cdiv(height, block_size),)
    bound = {"rows": groups * height, "columns": columns, "HEIGHT": height, "COLUMNS": columns, "WIDTH": width}
    bound |= {"BLOCK": block_size, "CARRY": exponent_carry(fmt, rounding), "num_warps": max(width // 2048, 1)}
    return Launch(_fold_rows_and_survey, grid, device, **bound, FMT=fmt, launch_pdl=True)


def fold_tokens(
    x: torch.Tensor,
    ends: torch.Tensor,
    seeds: torch.Tensor | None,
    cast: Cast,
    rows: Lines | None,
    columns: Lines,
    starts: torch.Tensor,
) -> None:
    """Fills the last three. `x` is contiguous, with a multiple of 16 columns, and its groups stop at `ends`.

    The columns have scales for one more group, which is the rows past the last end.
    """
    (height, width), groups, length = x.shape, len(ends), columns.data.shape[1]
    spans, count = ends.new_empty(length // GROUP_SPAN, 4), 2 * (groups + 1) * width
    peaks = ends.new_zeros(count + (0 if rows is None else 2 * height))
    _plan_layout(x.device, height, groups, len(spans))(ends, starts, spans)
    survey, fold = _plan_tiles(x.device, (x.dtype, seeds is None, rows is None), x.shape, 0, length, cast)
    sources = x, spans, None if rows is None else peaks[count:], peaks
    survey(*sources)
    fold(*sources, seeds, *(rows or NO_LINES), *columns)


def fold_stack_columns(
    stack: torch.Tensor, seeds: torch.Tensor | None, cast: Cast, columns: Lines, peaks: torch.Tensor | None
) -> None:
    """`stack` is contiguous, with widths that are multiples of 16. `peaks` saves a read of it."""
    (groups, height, width), variant = stack.shape, (stack.dtype, seeds is None)
    survey, fold = _plan_tiles(stack.device, variant, (groups * height, width), height, columns.data.shape[1], cast)
    if peaks is None:
        survey(stack, None, None, peaks := stack.new_zeros(2 * groups * width, dtype=torch.int32))
    fold(stack, None, None, peaks, seeds, *NO_LINES, *columns)


def fold_stack_rows(
    stack: torch.Tensor, seeds: torch.Tensor | None, cast: Cast, rows: Lines, peaks: torch.Tensor
) -> None:
    """In one read, which also leaves in `peaks`, given as zeros, what `fold_stack_columns` takes."""
    _plan_rows(stack.device, (stack.dtype, seeds is None), stack.shape, cast)(stack, seeds, *rows, peaks)
