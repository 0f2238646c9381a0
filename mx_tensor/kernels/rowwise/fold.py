"""Folds the block scales of both operands into e4m3 elements, leaving one scale for each row.

Scales are powers of two, so the fold only moves exponents, and is exact until an element sinks among e4m3's
subnormals. A row is marked for repair unless every element stays within 2^-8.8 of its own block's largest magnitude.
"""

import math
import typing
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...numerics.e8m0 import exponent_carry
from ...numerics.formats import Format
from ...numerics.settings import Matmul
from ..common import blocks
from ..common.heuristics import FP8_TILE
from ..common.launch import Launch, Region
from ..common.primitives import as_float, let_next_kernel_start, wait_for_inputs
from .fold_rows import fold_blocks, fold_dense, fold_words, headroom, survey

ROW_MULTIPLE = tl.constexpr(16)
"""Rows of zeros pad the weight to a multiple of this, as torch._scaled_mm asks of its right operand."""
# From this many rows, as experts have together, a survey takes many waves. Eight threads then share a row, not all.
_TALL = 2**15


class Folded(NamedTuple):
    """Where in the scratch tensor the results go."""

    inputs: Region
    """e4m3 bytes, [M, padded K]. For a packed weight, unwritten rows fill the matmul's last tile."""
    exact_inputs: Region
    """[M, padded K]: the input after its cast, written for marked rows only."""
    weights: Region | None
    """e4m3 bytes, [padded N, padded K]. None if the matmul folds them itself. The inputs are then dealt: in each
    four blocks, they take turns of four elements, as the threads that multiply them do."""
    row_scale: Region
    """float32, for the padded weight's rows and then the input's."""
    marked: Region
    """uint8, in the same order and then ROW_MULTIPLE zeros: 1 for each row whose fold is not to be trusted."""

    @property
    def input_scale(self) -> Region:
        rows = self.exact_inputs.shape[0]
        return Region(self.row_scale.offset + 4 * (self.row_scale.shape[0] - rows), (rows,), torch.float32)


@triton.jit
def padded_rows(N: tl.tensor) -> tl.tensor:
    return (N + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE


@triton.jit
def _finish(ROW_SCALE: tl.tensor, MARKED: tl.tensor, top: tl.tensor, marked: tl.tensor, FMT: tl.constexpr) -> None:
    # The clamp matters only to a marked or an all-zero row.
    tl.store(ROW_SCALE, as_float(tl.minimum(tl.maximum(top - headroom(FMT), 64), 190) << 23))
    tl.store(MARKED, marked.to(tl.uint8))


@triton.jit(do_not_specialize=["N"])
def _fold_weights(
    DATA: tl.tensor,
    SCALE: tl.tensor,
    WEIGHTS: tl.tensor,
    ROW_SCALE: tl.tensor,
    MARKED: tl.tensor,
    N: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    K: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    FLOAT16: tl.constexpr,
) -> None:
    """A program is one warp and takes one row, so it needs no barrier."""
    dtype: tl.constexpr = tl.float16 if FLOAT16 else tl.bfloat16
    PADDED: tl.constexpr = (K + BLOCK - 1) // BLOCK * BLOCK
    n = tl.program_id(0).to(tl.int64)
    data, scales, out = DATA + n * data_stride, SCALE + n * scale_stride, WEIGHTS + n * PADDED
    wait_for_inputs()
    let_next_kernel_start()  # Not before the wait: _fold_inputs reads its input as soon as it starts.
    if K % BLOCK == 0 and (FMT.bits == 4 or FMT == blocks.E4M3):
        top, marked = fold_words(data, scales, n < N, out, K, FMT, BLOCK, 2048, dtype)
    else:
        top, marked = fold_blocks(data, scales, n < N, out, K, FMT, BLOCK, 1024, dtype)
    _finish(ROW_SCALE + n, MARKED + n, top, marked, FMT)


@triton.jit(do_not_specialize=["M", "N"])
def _fold_inputs(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    INPUTS: tl.tensor,
    EXACT_INPUTS: tl.tensor,
    ROW_SCALE: tl.tensor,
    MARKED: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    FMT: tl.constexpr,
    X_FMT: tl.constexpr,
    CARRY: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SURVEY_ROWS: tl.constexpr,
    SURVEY_WIDTH: tl.constexpr,
    SCALE_VECTOR: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> None:
    """A program takes a row of the input.

    If the weight stays packed, the first programs survey SURVEY_ROWS of its rows each. Otherwise this kernel runs
    beside _fold_weights, and waits for it only so as not to finish first.
    """
    KEEP_PACKED: tl.constexpr = SURVEY_ROWS is not None
    let_next_kernel_start()
    program, weight_rows = tl.program_id(0).to(tl.int64), padded_rows(N)
    m = program - (tl.num_programs(0) - M)
    if KEEP_PACKED:
        wait_for_inputs()
        if m < 0:
            n = tl.minimum(program * SURVEY_ROWS + tl.arange(0, SURVEY_ROWS), weight_rows - 1)
            data = DATA + n[:, None] * data_stride
            scales = SCALE + n[:, None] * (scale_stride // SCALE_VECTOR) * SCALE_VECTOR
            tops, marks = survey(data, scales, n[:, None] < N, K, FMT, X.dtype.element_ty, SURVEY_WIDTH)
            _finish(ROW_SCALE + n, MARKED + n, tops, marks, FMT)
    if m >= 0:
        x, out, exact = X + m * x_stride, INPUTS + m * PADDED, EXACT_INPUTS + m * PADDED
        top, marked = fold_dense(x, out, exact, K, PADDED, X_FMT, CARRY, BLOCK, CHUNK, KEEP_PACKED, HADAMARD)
        _finish(ROW_SCALE + weight_rows + m, MARKED + weight_rows + m, top, marked, X_FMT)
    if m == M - 1:
        tl.store(MARKED + weight_rows + M + tl.arange(0, ROW_MULTIPLE), 0)
        wait_for_inputs()


class Fold(NamedTuple):
    """Called with the operands, whose rows are contiguous and aligned, it gives a new scratch tensor."""

    folded: Folded
    scratch_size: int
    fold_weights: Launch | None
    fold_inputs: Launch

    def __call__(self, x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        scratch = x.new_empty(self.scratch_size, dtype=torch.float32)
        if self.fold_weights is not None:
            self.fold_weights(data, scale, scratch=scratch)
        self.fold_inputs(x, data, scale, scratch=scratch)
        return scratch


def plan(device: torch.device, matmul: Matmul, strides: tuple[int, int, int], keep_packed: bool) -> Fold:
    """Rotates the input if the weight is, casts it and folds it, and the weight too unless `keep_packed`.

    `strides` are those of the rows of the input, the weight's data and its scales.
    """
    m, n, k, dtype, settings, _ = matmul
    fmt, block_size, activation = settings.weight, settings.block_size, typing.cast(Format, settings.activation)
    padded, weight_rows = k + -k % (FP8_TILE.k if keep_packed else block_size), n + -n % ROW_MULTIPLE.value
    inputs = Region(0, (m + -m % (FP8_TILE.m if keep_packed else 1), padded), torch.uint8)
    exact_inputs = Region(inputs.end, (m, padded), dtype)
    row_scale = Region(exact_inputs.end, (weight_rows + m,), torch.float32)
    marked = Region(row_scale.end, (weight_rows + m + ROW_MULTIPLE.value,), torch.uint8)
    weights = None if keep_packed else Region(marked.end, (weight_rows, padded), torch.uint8)

    span = triton.next_power_of_2(padded)
    chunk = min(max(span, 1024), 16384)
    warps = max(1, chunk // 2048)
    # A survey reads only scales, so a program takes as many rows as give it about half a chunk of them.
    survey_rows, survey_width = max(1, ROW_MULTIPLE.value * min(chunk, span) // span), span // 32
    vector = math.gcd(strides[2], triton.cdiv(k, 32), 16)
    if n >= _TALL:
        survey_width = max(min(survey_width, 8 * vector), survey_width // 8)
        survey_rows = max(survey_rows, 16 * 32 * warps // max(survey_width, 8))
    weight = {"N": n, "data_stride": strides[1], "scale_stride": strides[2], "K": k, "FMT": fmt, "BLOCK": block_size}
    fold_weights = weights and Launch(
        _fold_weights,
        (weight_rows,),
        device,
        *(weights, row_scale, marked),
        **weight,
        FLOAT16=dtype == torch.float16,
        num_warps=1,
        launch_pdl=True,
    )
    fold_inputs = Launch(
        _fold_inputs,
        (m + (triton.cdiv(weight_rows, survey_rows) if keep_packed else 0),),
        device,
        *(inputs, exact_inputs, row_scale, marked),
        **weight,
        M=m,
        x_stride=strides[0],
        PADDED=padded,
        X_FMT=activation,
        CARRY=exponent_carry(activation, settings.rounding),
        CHUNK=chunk,
        SURVEY_ROWS=survey_rows if keep_packed else None,
        SURVEY_WIDTH=survey_width if keep_packed else None,
        SCALE_VECTOR=vector if keep_packed else None,
        HADAMARD=settings.hadamard,
        num_warps=warps,
        launch_pdl=True,
    )
    folded = Folded(inputs, exact_inputs, weights, row_scale, marked)
    return Fold(folded, (weights or marked).end // 4, fold_weights, fold_inputs)
