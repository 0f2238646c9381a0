"""The custom ops of `row_col` for stacks of experts, on Hopper. Widths are multiples of 16, and there are rows.

An operand is a list. That of a matrix's rows is their `Lines`. That of its columns has the `Lines` of
`kernels.group_cast`, and then where each group starts in them.
"""

import functools
from typing import Any

import torch

from .. import kernels
from ..kernels.common.arguments import GROUP_SPAN, Lines, folded_format
from ..numerics.formats import Format, as_format
from ..numerics.rounding import as_rounding
from ..torch_internals import constant_when_compiled
from . import groups, row_col, row_col_twins
from .common.hardware import hardware_of
from .ops import custom_op, undispatched

_LONGEST_SURVEYED_ROW = 16384
_E4M3 = Format.mxfp8_e4m3


@constant_when_compiled
def serves(device: torch.device, dtype: torch.dtype, activation: str, weight: str, gradient: str) -> bool:
    if not hardware_of(device).architecture.wgmma or not row_col.serves(device, dtype, activation, weight, gradient):
        return False
    return folded_format(as_format(gradient)) is _E4M3


def can_survey(width: int, down: bool) -> bool:
    """Whether the read of a stack's rows in forward can also survey its columns, which saves backward a read."""
    return not down and width <= _LONGEST_SURVEYED_ROW


def _matmuls(device: torch.device) -> Any:
    return row_col_twins if device.type == "cpu" else kernels.grouped_folded


def _empty_rows(t: torch.Tensor, count: int, length: int, block_size: int) -> Lines:
    return Lines(
        *(t.new_empty(size, dtype=dtype) for size, dtype in row_col.layouts_of_lines(count, length, block_size))
    )


def _empty_columns(t: torch.Tensor, count: int, length: int, parts: int, block_size: int) -> Lines:
    data, block_scale = (t.new_empty(count, size, dtype=torch.uint8) for size in (length, length // block_size))
    return Lines(data, block_scale, t.new_empty(parts * count, dtype=torch.float32))


def _empty_groups(
    x: torch.Tensor, ends: torch.Tensor, seeds: object, fmt: str, rounding: str, size: int, rows: bool, columns: bool
) -> list[torch.Tensor]:
    (height, width), count = x.shape, ends.shape[0]
    parts = list(_empty_rows(x, height, width, size)) if rows else []
    if columns:
        length = groups.spread_length(height, count, GROUP_SPAN)
        parts += [*_empty_columns(x, width, length, count + 1, size), ends.new_empty(count + 1)]
    return parts


@custom_op(_empty_groups)
def fold_groups(
    x: torch.Tensor,
    ends: torch.Tensor,
    seeds: torch.Tensor | None,
    fmt: str,
    rounding: str,
    block_size: int,
    rows: bool,
    columns: bool,
) -> list[torch.Tensor]:
    """The rows of `x` and then its columns, as far as they are asked for."""
    if not columns:
        return undispatched(row_col.fold_both_ways, x)(x, seeds, fmt, rounding, block_size, rows, False)
    *parts, starts = _empty_groups(x, ends, seeds, fmt, rounding, block_size, rows, columns)
    along, down = Lines(*parts[:3]) if rows else None, Lines(*parts[-3:])
    x, ends, cast = x.contiguous(), ends.contiguous(), (as_format(fmt), as_rounding(rounding), block_size)

    def unfolded() -> None:
        starts.copy_(torch.nn.functional.pad(groups.spread_ends(ends, GROUP_SPAN, 1) * GROUP_SPAN, (1, 0)))
        if along is not None:
            row_col.fill_unfolded(along, x, *cast, None if seeds is None else seeds[:1])
        spread = groups.spread(x, ends, GROUP_SPAN, 1)
        row_col.fill_unfolded(down, spread.t(), *cast, None if seeds is None else seeds[1:])

    row_col.tuned_or(
        x.device, lambda: kernels.group_cast.fold_tokens(x, ends, seeds, cast, along, down, starts), unfolded
    )
    return [*parts, starts]


def _empty_peaks(stack: torch.Tensor, surveys: bool) -> torch.Tensor:
    return stack.new_empty(2 * stack.shape[0] * stack.shape[2] if surveys else 0, dtype=torch.int32)


def _empty_product(
    a: object, stack: torch.Tensor, ends: object, m: int, dtype: torch.dtype, down: bool, surveys: bool, *_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    return stack.new_empty(m, stack.shape[2 if down else 1], dtype=dtype), _empty_peaks(stack, surveys)


@custom_op(_empty_product)
def folded_by_stack(
    a: list[torch.Tensor],
    stack: torch.Tensor,
    ends: torch.Tensor,
    m: int,
    dtype: torch.dtype,
    down: bool,
    surveys: bool,
    peaks: torch.Tensor | None,
    seeds: torch.Tensor | None,
    fmt: str,
    rounding: str,
    block_size: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `m` rows of `a` times the stack, which is cast `down` the columns of its matrices, or else along their rows.

    If it `surveys`, the second result is the `peaks` that a later cast of the same stack down its columns can take.
    """
    stack, ends, left, (count, height, width) = stack.contiguous(), ends.contiguous(), Lines(*a), stack.shape
    cast, found = (as_format(fmt), as_rounding(rounding), block_size), _empty_peaks(stack, surveys)

    def tuned() -> torch.Tensor:
        if down:
            right = _empty_columns(stack, width, count * (height + -height % GROUP_SPAN), count, block_size)
            kernels.group_cast.fold_stack_columns(stack, seeds, cast, right, peaks)
        elif surveys:
            right = _empty_rows(stack, count * height, width, block_size)
            kernels.group_cast.fold_stack_rows(stack, seeds, cast, right, found.zero_())
        else:
            fold = undispatched(row_col.fold_both_ways, stack)
            right = Lines(*fold(stack.view(-1, width), seeds, fmt, rounding, block_size, True, False))
        operands = left.data, left.scale, right.data, right.scale
        out = _matmuls(stack.device).times_stack(*operands, ends, m, width if down else height, dtype, down)
        kernels.repair_groups.after_times_stack(left, right, ends, out, down)
        return out

    def portable() -> torch.Tensor:
        x = row_col.dequantized(left, _E4M3, m, dtype)[:, : height if down else width]
        seed = None if seeds is None else seeds[:1]
        return groups.times_rounded_stack(x, stack, ends, down, down, fmt, rounding, block_size, seed, None)

    return row_col.tuned_or(stack.device, tuned, portable), found


def _column_values(lines: Lines, starts: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    (count, length), blocks = lines.data.shape, lines.block_scale.shape[1]
    places = torch.arange(0, length, length // blocks, dtype=starts.dtype, device=starts.device)
    scale = lines.scale.view(-1, count)[torch.searchsorted(starts, places, right=True) - 1].t()
    return row_col.dequantized(lines._replace(scale=scale), _E4M3, count, dtype)


@custom_op(lambda a, b, dtype: a[0].new_empty(a[3].shape[0] - 1, a[0].shape[0], b[0].shape[0], dtype=dtype))
def folded_over_groups(a: list[torch.Tensor], b: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """`a[group].T @ b[group]` for each group, from the columns of two matrices with the same groups."""
    left, right, starts = Lines(*a[:3]), Lines(*b[:3]), a[3]
    count, m, n = len(starts) - 1, len(left.data), len(right.data)

    def tuned() -> torch.Tensor:
        operands = left.data, left.scale[: count * m], right.data, right.scale[: count * n]
        out = _matmuls(starts.device).sum_over_groups(*operands, starts, m, n, dtype)
        kernels.repair_groups.after_sum_over_groups(left, right, starts, out)
        return out

    def portable() -> torch.Tensor:
        values = functools.partial(_column_values, starts=starts, dtype=dtype)
        return groups.sum_over(values(left).t(), values(right).t(), starts[1:] // GROUP_SPAN, GROUP_SPAN, dtype)

    return row_col.tuned_or(starts.device, tuned, portable)
