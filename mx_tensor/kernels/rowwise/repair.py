"""Recomputes the outputs of a folded matmul that depend on a marked row, with no word to the host.

Each program looks at all the marks, and nearly always exits there. Otherwise the programs share out jobs: to gather
the marked rows in a run of one operand's rows, and multiply them, in 16 bits, by one tile of the other operand.
"""

import torch
import triton
import triton.language as tl

from ...numerics.settings import Matmul
from ..common.launch import Launch, sm_count
from ..common.primitives import let_next_kernel_start, narrow, wait_for_inputs, widen
from .exact import exact_matmul
from .fold import Folded, padded_rows
from .strips import bounds_in

RUN = tl.constexpr(1024)
TILE = tl.constexpr(64)
# For an expert. More would repair it sooner, but each costs time when there is nothing to repair.
_FEWEST_PROGRAMS = 4


@triton.jit
def _any_marked(MARKED: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """It reads whole vectors, and so may see a mark nearby."""
    seen = tl.zeros((2048,), tl.int32)
    for first in range(start // 16, tl.cdiv(end, 16), 512):
        word = first * 4 + tl.arange(0, 2048)
        # Past the L1 cache, since this may come before the wait.
        words = MARKED.to(tl.pointer_type(tl.int32)) + word
        seen |= tl.load(words, word < tl.cdiv(end, 16) * 4, 0, cache_modifier=".cg")
    return tl.max(seen) != 0


@triton.jit
def _nth_marked(marks: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Where TILE consecutive marks lie, from the `first` on. Past the last mark it gives RUN."""
    seen = tl.cumsum(marks, 0)
    place = tl.full((TILE,), RUN, tl.int32)
    for lane in range(tl.minimum(tl.sum(marks) - first, TILE)):
        place = tl.where(tl.arange(0, TILE) == lane, tl.sum((seen <= first + lane).to(tl.int32)), place)
    return place


@triton.jit(do_not_specialize=["M"])
def _repair(
    DATA: tl.tensor,
    SCALE: tl.tensor,
    BIAS: tl.tensor,
    TABLE: tl.tensor,
    Y: tl.tensor,
    X_FOLDED: tl.tensor,
    X_EXACT: tl.tensor,
    ROW_SCALE: tl.tensor,
    MARKED: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    KEEP_PACKED: tl.constexpr,
) -> None:
    """With KEEP_PACKED the matmul was `gemm_fp8_sm90`, whose input is dealt. The grid's second axis is the expert."""
    dtype: tl.constexpr = Y.dtype.element_ty
    let_next_kernel_start()
    # Our own matmul lets this kernel start only once the fold's marks are written, and for fp4 it adds none.
    EARLY: tl.constexpr = KEEP_PACKED and FMT.bits == 4
    if not EARLY:
        wait_for_inputs()
    weight_rows = padded_rows(N * tl.num_programs(1))
    X_SCALE, X_MARKED = ROW_SCALE + weight_rows, MARKED + weight_rows
    if TABLE is None:
        has_marks = _any_marked(MARKED, 0, weight_rows + M)
    else:
        expert = tl.program_id(1)
        start = tl.load(bounds_in(TABLE) + expert, cache_modifier=".cg")
        M = tl.load(bounds_in(TABLE) + expert + 1, cache_modifier=".cg") - start
        has_marks = _any_marked(MARKED, expert * N, (expert + 1) * N) | _any_marked(X_MARKED, start, start + M)
        first_row, first_n = start.to(tl.int64), expert.to(tl.int64) * N
        DATA, SCALE, MARKED = DATA + first_n * data_stride, SCALE + first_n * scale_stride, MARKED + first_n
        X_FOLDED, X_EXACT, Y = X_FOLDED + first_row * PADDED, X_EXACT + first_row * PADDED, Y + first_row * N
        X_SCALE, X_MARKED = X_SCALE + start, X_MARKED + start
    input_jobs = tl.cdiv(M, RUN) * tl.cdiv(N, TILE)
    jobs = tl.where(has_marks, input_jobs + tl.cdiv(N, RUN) * tl.cdiv(M, TILE), 0)
    if EARLY and (jobs > 0 or tl.program_id(0) + tl.program_id(1) == 0):
        # One program outlasts the matmul in any case.
        wait_for_inputs()

    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        of_input = job < input_jobs
        index, tiles = job - tl.where(of_input, 0, input_jobs), tl.cdiv(tl.where(of_input, N, M), TILE)
        run = (index // tiles).to(tl.int64) * RUN
        tile = (index % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
        row = run + tl.arange(0, RUN)
        marks = tl.load(tl.where(of_input, X_MARKED, MARKED) + row, row < tl.where(of_input, M, N), 0).to(tl.int32)
        for first in range(0, tl.sum(marks), TILE):
            place = _nth_marked(marks, first)
            gathered = tl.where(place < RUN, run + place, tl.maximum(M, N))
            m, n = tl.where(of_input, gathered, tile), tl.where(of_input, tile, gathered)
            # Where both rows are marked, the input's job alone writes, so that no result depends on timing.
            use_m = (m < M) & (of_input | (tl.load(X_MARKED + m, m < M, 0) == 0))
            weight_row = tl.minimum(n, N - 1)[:, None]
            data, scales = DATA + weight_row * data_stride, SCALE + weight_row * scale_stride
            x_row, x_mask = m[:, None] * PADDED, use_m[:, None]
            if of_input:
                total = exact_matmul(X_EXACT + x_row, x_mask, data, scales, K, FMT, BLOCK, dtype)
            else:
                x_scale = tl.load(X_SCALE + m[:, None], x_mask, 0.0)
                total = exact_matmul(X_FOLDED + x_row, x_mask, data, scales, K, FMT, BLOCK, dtype, x_scale, KEEP_PACKED)
            if BIAS is not None:
                total += widen(tl.load(BIAS + n, n < N, 0.0))[:, None]
            tl.store(Y + m[None, :] * N + n[:, None], narrow(total, dtype), use_m[None, :] & (n[:, None] < N))


def plan(device: torch.device, folded: Folded, matmul: Matmul, strides: tuple[int, int], experts: int = 0) -> Launch:
    """Takes the weight's data and scales, whose row strides are given, the bias, the table of strips and the output."""
    (m, n, k), run, tile = matmul[:3], RUN.value, TILE.value
    jobs = triton.cdiv(m, run) * triton.cdiv(n, tile) + triton.cdiv(n, run) * triton.cdiv(m, tile)
    return Launch(
        _repair,
        (min(jobs, max(2 * sm_count(device) // max(experts, 1), _FEWEST_PROGRAMS)), max(experts, 1)),
        device,
        *(folded.inputs, folded.exact_inputs, folded.row_scale, folded.marked),
        M=m,
        N=n,
        data_stride=strides[0],
        scale_stride=strides[1],
        K=k,
        PADDED=folded.inputs.shape[1],
        FMT=matmul.settings.weight,
        BLOCK=matmul.settings.block_size,
        KEEP_PACKED=folded.weights is None,
        num_stages=1,
        launch_pdl=True,
    )
