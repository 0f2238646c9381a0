"""Recomputes, in 16 bits, the outputs of a matmul of two `Lines` that depend on a line which was not folded.

Each program counts such lines, and mostly exits there. Otherwise the programs share out jobs: TILE of those lines
from one operand, times TILE consecutive lines of the other. Where both lines are unfolded, two jobs write
the same bits.
"""

import functools

import torch
import triton
import triton.language as tl

from ...numerics.formats import Format
from ..common import blocks
from ..common.launch import Launch, sm_count
from ..common.primitives import dot, let_next_kernel_start, wait_for_inputs
from ..gemm.dot_scaled import store_tile

TILE = tl.constexpr(64)
STEP = tl.constexpr(128)
RUN = tl.constexpr(256)


@triton.jit
def _count_unfolded(LINE_SCALE: tl.tensor, lines: tl.tensor, PADDING: tl.constexpr) -> tl.tensor:
    seen = tl.zeros((8192,), tl.int32)
    for start in range(0, lines, 8192):
        line = start + tl.arange(0, 8192)
        seen += (tl.load(LINE_SCALE + line, line < tl.cdiv(lines, PADDING) * PADDING, 1.0) == 0).to(tl.int32)
    return tl.sum(seen)


@triton.jit
def _unfolded_from(LINE_SCALE: tl.tensor, lines: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Which lines are the `first` unfolded one and those after it. Past the last, it gives `lines` or more."""
    rank, place, before = first + tl.arange(0, TILE), tl.zeros((TILE,), tl.int32), 0
    for start in range(0, lines, RUN):
        line = start + tl.arange(0, RUN)
        marks = (tl.load(LINE_SCALE + line, line < lines, 1.0) == 0).to(tl.int32)
        place += tl.sum(((before + tl.cumsum(marks, 0))[None, :] <= rank[:, None]).to(tl.int32), 1)
        before += tl.sum(marks)
    return place


@triton.jit
def _values(
    operand: tl.tuple,
    line: tl.tensor,
    line_scale: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    DATA, SCALE, _, stride = operand
    column, block = start + tl.arange(0, STEP)[None, :], start // BLOCK + tl.arange(0, STEP // BLOCK)[None, :]
    codes = tl.load(DATA + line * stride * BLOCK + column, column < count * BLOCK, 0)
    scale = tl.load(SCALE + line * stride + block, (line_scale == 0) & (block < count), 0).to(tl.int32)
    factor = tl.where(line_scale == 0, blocks.scale_values(scale), line_scale)[:, :, None]
    elements = blocks.decode(codes, FMT).reshape(TILE, STEP // BLOCK, BLOCK)
    return blocks.scaled(elements, factor, FMT, tl.bfloat16).reshape(TILE, STEP)


@triton.jit
def count_jobs(
    A_SCALE: tl.tensor, B_SCALE: tl.tensor, M: tl.tensor, N: tl.tensor, PADDING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those for the left operand's lines, and all. The scales may be read up to a multiple of PADDING."""
    a_jobs = tl.cdiv(_count_unfolded(A_SCALE, M, PADDING), TILE) * tl.cdiv(N, TILE)
    return a_jobs, a_jobs + tl.cdiv(_count_unfolded(B_SCALE, N, PADDING), TILE) * tl.cdiv(M, TILE)


@triton.jit
def do_job(
    job: tl.tensor,
    a_jobs: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    BIAS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    count: tl.tensor,
    A_FMT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An operand is its three parts, and the stride of its lines in blocks. `count` blocks are summed."""
    B_FMT: tl.constexpr = blocks.E4M3.value
    A_SCALE, B_SCALE, of_a = left[2], right[2], job < a_jobs
    index, tiles = job - tl.where(of_a, 0, a_jobs), tl.cdiv(tl.where(of_a, N, M), TILE)
    gathered = _unfolded_from(tl.where(of_a, A_SCALE, B_SCALE), tl.where(of_a, M, N), index // tiles * TILE)
    tile = index % tiles * TILE + tl.arange(0, TILE)
    m, n = tl.where(of_a, gathered, tile).to(tl.int64), tl.where(of_a, tile, gathered).to(tl.int64)
    a_line, b_line = tl.minimum(m, M - 1)[:, None], tl.minimum(n, N - 1)[:, None]
    a_scale, b_scale = tl.load(A_SCALE + a_line), tl.load(B_SCALE + b_line)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in tl.range(0, count * BLOCK, STEP, num_stages=3):
        a = _values(left, a_line, a_scale, start, count, A_FMT, BLOCK)
        total = dot(a, _values(right, b_line, b_scale, start, count, B_FMT, BLOCK).T, total)
    store_tile(Y, total, BIAS, m, n, M, N)


@triton.jit(do_not_specialize=["M", "N", "count"])
def _repair_lines(
    A: tl.tensor,
    A_BLOCK_SCALE: tl.tensor,
    A_SCALE: tl.tensor,
    B: tl.tensor,
    B_BLOCK_SCALE: tl.tensor,
    B_SCALE: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    count: tl.tensor,
    A_FMT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    a_jobs, jobs = count_jobs(A_SCALE, B_SCALE, M, N, 16)
    left, right = (A, A_BLOCK_SCALE, A_SCALE, count), (B, B_BLOCK_SCALE, B_SCALE, count)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        do_job(job, a_jobs, left, right, BIAS, Y, M, N, count, A_FMT, BLOCK)


@functools.lru_cache(maxsize=1024)
def plan(
    device: torch.device, dtype: torch.dtype, has_bias: bool, m: int, n: int, count: int, fmt: Format, block_size: int
) -> Launch:
    """Takes the parts of lines in `fmt` and of lines in e4m3, each of `count` blocks, the bias and the output.

    All are contiguous.
    """
    grid = (min(triton.cdiv(m, TILE.value) * triton.cdiv(n, TILE.value), 2 * sm_count(device)),)
    bound = {"M": m, "N": n, "count": count, "A_FMT": fmt, "BLOCK": block_size}
    return Launch(_repair_lines, grid, device, **bound, num_stages=1, launch_pdl=True)
