"""`repair_lines` for the grouped matmuls of training, each group of which is a matmul of two `Lines`.

The groups have too many scales for every program to count, so a first kernel counts each group's jobs. All the
programs of the second share those out, since one group often has them all: a last block of a single token may be small.
"""

import functools

import torch
import triton
import triton.language as tl

from ..common import blocks
from ..common.arguments import Lines
from ..common.launch import Launch, sm_count
from ..common.primitives import let_next_kernel_start, wait_for_inputs
from ..gemm.groups import extent, group_slots
from .repair_lines import TILE, count_jobs, do_job


@triton.jit
def _left_lines(BOUNDS: tl.tensor, group: tl.tensor, M: tl.tensor, SUMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a group's scales of the left operand start, as do its rows of the output, and how many they are."""
    if SUMS:
        return group * M, M
    else:
        return extent(BOUNDS, group, M)


@triton.jit(do_not_specialize=["M", "N"])
def _count_group_jobs(
    A_SCALE: tl.tensor,
    B_SCALE: tl.tensor,
    BOUNDS: tl.tensor,
    JOBS: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    SUMS: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    group = tl.program_id(0)
    first, lines = _left_lines(BOUNDS, group, M, SUMS)
    a_jobs, jobs = count_jobs(A_SCALE + first, B_SCALE + group * N, lines, N, 1)
    tl.store(JOBS + 2 * group, a_jobs)
    tl.store(JOBS + 2 * group + 1, jobs)


@triton.jit(do_not_specialize=["M", "N", "groups", "a_stride", "b_stride", "b_step"])
def _repair_groups(
    A: tl.tensor,
    A_BLOCK_SCALE: tl.tensor,
    A_SCALE: tl.tensor,
    B: tl.tensor,
    B_BLOCK_SCALE: tl.tensor,
    B_SCALE: tl.tensor,
    BOUNDS: tl.tensor,
    JOBS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    groups: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    b_step: tl.tensor,
    SUMS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """If it SUMS over the groups, BOUNDS has their starts, and otherwise the ends of their rows.

    The strides of the lines, and the step from one matrix of a stack to the next, are in blocks.
    """
    FMT: tl.constexpr = blocks.E4M3.value
    wait_for_inputs()
    let_next_kernel_start()
    slot = tl.arange(0, SLOTS)
    counts = tl.load(JOBS + 2 * slot + 1, slot < groups, 0)
    totals = tl.cumsum(counts, 0)
    for job in range(tl.program_id(0), tl.sum(counts), tl.num_programs(0)):
        group, before = tl.sum((totals <= job).to(tl.int32)), tl.sum(tl.where(totals <= job, counts, 0))
        first, lines = _left_lines(BOUNDS, group, M, SUMS)
        if SUMS:
            start = tl.load(BOUNDS + group) // BLOCK
            a_start, b_start, count = start, start, tl.load(BOUNDS + group + 1) // BLOCK - start
        else:
            a_start, b_start, count = first.to(tl.int64) * a_stride, group.to(tl.int64) * b_step, a_stride
        left = A + a_start * BLOCK, A_BLOCK_SCALE + a_start, A_SCALE + first, a_stride
        right = B + b_start * BLOCK, B_BLOCK_SCALE + b_start, B_SCALE + group * N, b_stride
        out = Y + first.to(tl.int64) * N
        do_job(-before + job, tl.load(JOBS + 2 * group), left, right, None, out, lines, N, count, FMT, BLOCK)


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device, dtype: torch.dtype, sums: bool, groups: int, m: int, n: int, block_size: int, *strides: int
) -> tuple[Launch, Launch]:
    bound = {"M": m, "N": n, "SUMS": sums, "launch_pdl": True}
    own = dict(zip(("a_stride", "b_stride", "b_step"), strides, strict=True), groups=groups, BLOCK=block_size)
    own |= {"SLOTS": group_slots(groups), "num_stages": 1}
    count = Launch(_count_group_jobs, (groups,), device, **bound, num_warps=8)
    grid = (min(groups * triton.cdiv(m, TILE.value) * triton.cdiv(n, TILE.value), 2 * sm_count(device)),)
    return count, Launch(_repair_groups, grid, device, **bound, **own)


def _repair(a: Lines, b: Lines, bounds: torch.Tensor, out: torch.Tensor, groups: int, b_step: int) -> None:
    a_stride, b_stride = a.block_scale.shape[1], b.block_scale.shape[1]
    sizes = groups, *out.shape[-2:], a.data.shape[1] // a_stride, a_stride, b_stride, b_step
    count, repair = _plan(out.device, out.dtype, out.ndim == 3, *sizes)
    count(a.scale, b.scale, bounds, jobs := bounds.new_empty(2 * groups))
    repair(*a, *b, bounds, jobs, out)


def after_times_stack(a: Lines, b: Lines, ends: torch.Tensor, out: torch.Tensor, b_is_columns: bool) -> None:
    """All the lines are in e4m3, and everything is contiguous."""
    blocks_in_line, groups = b.block_scale.shape[1], len(ends)
    _repair(a, b, ends, out, groups, blocks_in_line // groups if b_is_columns else blocks_in_line * out.shape[1])


def after_sum_over_groups(a: Lines, b: Lines, starts: torch.Tensor, out: torch.Tensor) -> None:
    _repair(a, b, starts, out, len(out), 0)
