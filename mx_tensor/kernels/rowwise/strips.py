"""Cuts the groups of a grouped matmul into strips of rows, on the device, for `gemm_fp8_sm90` to take one by one.

A strip has up to four pieces. A group's pieces are shared out evenly, so that a few rows left over cost no whole strip.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ...numerics.settings import Matmul
from ..common.heuristics import FP8_PIECE, FP8_TILE
from ..common.launch import Launch
from ..common.primitives import let_next_kernel_start, wait_for_inputs
from ..gemm.groups import group_slots

PIECE, TILE_M, TILE_K = tl.constexpr(FP8_PIECE), tl.constexpr(FP8_TILE.m), tl.constexpr(FP8_TILE.k)

# The table holds the number of strips, then the bounds of the groups' rows, and then these fields for each strip.
FIRST, END, GROUP, STEPS, LEADS, X_ROW, X_COLUMN, W_ROW, W_COLUMN, FIELDS = map(tl.constexpr, range(10))
"""FIRST and END are rows of the output. The strip that LEADS is its group's first. The rest place its operands."""


@triton.jit
def bounds_in(TABLE: tl.tensor) -> tl.tensor:
    return TABLE + 1


@triton.jit
def strips_in(TABLE: tl.tensor, groups: tl.tensor) -> tl.tensor:
    return TABLE + 2 + groups


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _ends(OFFSETS: tl.tensor, group: tl.tensor, groups: tl.tensor, M: tl.tensor) -> tl.tensor:
    """They rise and stay inside the matrix, whatever the offsets are."""
    if OFFSETS is None:
        return tl.minimum(group + 1, groups) * (M // groups)
    else:
        offsets = tl.load(OFFSETS + group, (group >= 0) & (group < groups), 0)
        return tl.associative_scan(tl.minimum(tl.maximum(offsets, 0), M), 0, _larger)


@triton.jit(do_not_specialize=["M", "N", "groups", "steps", "w_rows", "w_columns"])
def _list_strips(
    OFFSETS: tl.tensor,
    STARTS: tl.tensor,
    Y: tl.tensor,
    TABLE: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    w_rows: tl.tensor,
    w_columns: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """A program lists one group. All of them clear the output's rows past the last offset."""
    wait_for_inputs()
    let_next_kernel_start()
    own, group = tl.program_id(0), tl.arange(0, SLOTS)
    starts, ends = _ends(OFFSETS, group - 1, groups, M), _ends(OFFSETS, group, groups, M)
    if own < groups:
        before = tl.sum(tl.where(group < own, tl.cdiv(ends - starts, TILE_M), 0))
        start, end = tl.max(tl.where(group == own, starts, 0)), tl.max(tl.where(group == own, ends, 0))
        # If no group has rows, the last gets an empty strip, since the matmul reads ahead.
        count = tl.maximum(tl.cdiv(end - start, TILE_M), ((own == groups - 1) & (before == 0)).to(tl.int32))
        pieces = tl.cdiv(end - start, PIECE)
        tl.store(bounds_in(TABLE) + own, start)
        if own == groups - 1:
            tl.store(bounds_in(TABLE) + groups, end)
            tl.store(TABLE, before + count)
        column = 0 if STARTS is None else tl.load(STARTS + own)
        own_steps = steps if STARTS is None else (tl.load(STARTS + own + 1) - column) // TILE_K
        for first in range(0, count, 32):
            index = first + tl.arange(0, 32)
            least, larger = pieces // count, pieces % count
            row = start + (index * least + tl.minimum(index, larger)) * PIECE
            fields, is_real = strips_in(TABLE, groups) + (before + index) * FIELDS, index < count
            tl.store(fields + FIRST, row, is_real)
            tl.store(fields + END, tl.minimum(row + (least + (index < larger).to(tl.int32)) * PIECE, end), is_real)
            tl.store(fields + GROUP, own, is_real)
            tl.store(fields + STEPS, own_steps, is_real)
            tl.store(fields + LEADS, (index == 0).to(tl.int32), is_real)
            tl.store(fields + X_ROW, row if STARTS is None else row - start, is_real)
            tl.store(fields + X_COLUMN, column, is_real)
            tl.store(fields + W_ROW, own * w_rows, is_real)
            tl.store(fields + W_COLUMN, own * w_columns + column, is_real)
    size = M.to(tl.int64) * N
    for first_value in range(tl.max(ends).to(tl.int64) * N + own * 2048, size, tl.num_programs(0) * 2048):
        place = first_value // 8 * 8 + tl.arange(0, 2048)
        tl.store(Y + place, 0.0, place < size // 8 * 8)


def most_strips(m: int, groups: int) -> int:
    return (m + min(groups, m) * (FP8_TILE.m - 1)) // FP8_TILE.m


@functools.lru_cache(maxsize=1024)
def plan(
    device: torch.device, matmul: Matmul, groups: int, weight_step: tuple[int, int], is_given: tuple[bool, bool]
) -> Callable[[torch.Tensor | None, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]:
    """Takes the offsets and the starts, as far as `is_given`. Gives the table and the output.

    Without offsets the groups are equal. A group's weights lie `weight_step` rows and columns past those before. If
    there are starts, the groups share the rows of both operands instead, and each sums from its start to the next.
    The output's n is a multiple of 8.
    """
    m, n, k, dtype = matmul[:4]
    sizes = {"M": m, "N": n, "groups": groups, "steps": triton.cdiv(k, FP8_TILE.k), "SLOTS": group_slots(groups)}
    steps = {"w_rows": weight_step[0], "w_columns": weight_step[1]}
    launch = Launch(_list_strips, (max(groups, 256),), device, **sizes, **steps, launch_pdl=True)
    length = 2 + groups + FIELDS.value * most_strips(m, groups)

    def list_strips(offsets: torch.Tensor | None, starts: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        table, out = (
            torch.empty(length, dtype=torch.int32, device=device),
            torch.empty(m, n, dtype=dtype, device=device),
        )
        launch(offsets, starts, out, table)
        return table, out

    return list_strips
