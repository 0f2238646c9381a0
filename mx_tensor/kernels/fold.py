"""Folds the block scales of both operands into e4m3 elements, leaving one scale for each row.

Scales are powers of two, so the fold only moves exponents, and is exact until an element sinks among e4m3's
subnormals. A row is marked for repair unless every element stays within 2^-8.8 of its own block's largest magnitude.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..numerics.formats import Format
from ..numerics.rounding import Rounding
from ..numerics.scales import exponent_carry
from . import blocks
from .fold_rows import fold_blocks, fold_dense, fold_words, headroom, survey_fp4
from .launch import Launch
from .primitives import as_float, let_next_kernel_start, wait_for_inputs
from .tiles import FP8_TILE

ROW_MULTIPLE = tl.constexpr(16)
"""Rows of zeros pad the weight to a multiple of this, as torch._scaled_mm asks of its right operand."""


class Folded(NamedTuple):
    inputs: torch.Tensor
    """e4m3 bytes, [M, padded K]. For a packed weight, unwritten rows fill the product's last tile."""
    exact_inputs: torch.Tensor
    """[M, padded K]: the input after its cast, written for marked rows only."""
    weights: torch.Tensor | None
    """e4m3 bytes, [padded N, padded K]. None if the product folds them itself. The inputs are then dealt: in each
    four blocks, they take turns of four elements, as the threads that multiply them do."""
    row_scale: torch.Tensor
    """float32, for the padded weight's rows and then the input's."""
    marked: torch.Tensor
    """uint8, in the same order and then ROW_MULTIPLE zeros: 1 for each row whose fold is not to be trusted."""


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
            n = program * SURVEY_ROWS + tl.arange(0, SURVEY_ROWS)
            data, scales = DATA + n[:, None] * data_stride, SCALE + n[:, None] * scale_stride
            tops, marks = survey_fp4(data, scales, n[:, None] < N, K, FMT, X.dtype.element_ty)
            _finish(ROW_SCALE + n, MARKED + n, tops, marks, FMT)
    if m >= 0:
        x, out, exact = X + m * x_stride, INPUTS + m * PADDED, EXACT_INPUTS + m * PADDED
        top, marked = fold_dense(x, out, exact, K, PADDED, X_FMT, CARRY, BLOCK, CHUNK, KEEP_PACKED)
        _finish(ROW_SCALE + weight_rows + m, MARKED + weight_rows + m, top, marked, X_FMT)
    if m == M - 1:
        tl.store(MARKED + weight_rows + M + tl.arange(0, ROW_MULTIPLE), 0)
        wait_for_inputs()


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    m: int,
    n: int,
    k: int,
    padded: int,
    strides: tuple[int, int, int],
    fmt: Format,
    block_size: int,
    activation: Format,
    rounding: Rounding,
    keep_packed: bool,
) -> tuple[Launch, Launch]:
    span, weight_rows = triton.next_power_of_2(padded), n + -n % ROW_MULTIPLE.value
    chunk = min(max(span, 1024), 16384)
    # A survey reads only scales, so a program takes as many rows as give it about half a chunk of them.
    survey_rows = max(1, ROW_MULTIPLE.value * min(chunk, span) // span)
    weight = {"N": n, "data_stride": strides[1], "scale_stride": strides[2], "K": k, "FMT": fmt, "BLOCK": block_size}
    is_float16 = dtype == torch.float16
    fold_weights = Launch(
        _fold_weights, (weight_rows,), device, **weight, FLOAT16=is_float16, num_warps=1, launch_pdl=True
    )
    return fold_weights, Launch(
        _fold_inputs,
        (m + (weight_rows // survey_rows if keep_packed else 0),),
        device,
        **weight,
        M=m,
        x_stride=strides[0],
        PADDED=padded,
        X_FMT=activation,
        CARRY=exponent_carry(activation, rounding),
        CHUNK=chunk,
        SURVEY_ROWS=survey_rows if keep_packed else None,
        num_warps=max(1, chunk // 2048),
        launch_pdl=True,
    )


def fold(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    fmt: Format,
    block_size: int,
    activation: Format,
    rounding: Rounding,
    keep_packed: bool = False,
) -> Folded:
    """Casts `x` and folds it, and the weight too unless `keep_packed`. All rows are contiguous and aligned."""
    (m, k), n = x.shape, data.shape[0]
    padded, weight_rows = k + -k % (FP8_TILE.k if keep_packed else block_size), n + -n % ROW_MULTIPLE.value
    strides = x.stride(0), data.stride(0), scale.stride(0)
    settings = fmt, block_size, activation, rounding, keep_packed
    fold_weights, fold_inputs = _plan(x.device, x.dtype, m, n, k, padded, strides, *settings)
    # All are allocated before either launch: filling new memory, as deterministic mode does, must not come between.
    inputs = data.new_empty((m + -m % (FP8_TILE.m if keep_packed else 1), padded))
    exact_inputs = x.new_empty((m, padded))
    row_scale = data.new_empty(weight_rows + m, dtype=torch.float32)
    marked = data.new_empty(weight_rows + m + ROW_MULTIPLE.value)
    weights = None if keep_packed else data.new_empty((weight_rows, padded))
    if weights is not None:
        fold_weights(data, scale, weights, row_scale, marked)
    fold_inputs(x, data, scale, inputs, exact_inputs, row_scale, marked)
    return Folded(inputs, exact_inputs, weights, row_scale, marked)
