"""Recomputes the tiles of a block-scaled matmul that hold a scale at either end of the range.

Triton's emulation reads scale byte 0 as zero, and nothing block-scaled saturates as `dequantize` does. So we trust
neither libraries nor instructions with those scales, or with NaN. A program looks at its tile's scales, and nearly
always exits there.
"""

import torch
import triton
import triton.language as tl

from ..common import blocks
from ..common.arguments import Operand
from ..common.packing import load_blocks
from ..common.primitives import dot, nvidia_capability
from .dot_scaled import TILE_M, TILE_N, launch, store_tile, tile_rows

STEP = tl.constexpr(32)


@triton.jit
def _has_extremes(
    data_rows: tl.tensor, scale_rows: tl.tensor, K: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    LARGEST: tl.constexpr = 127 + dtype.exponent_bias - FMT.emax
    WORDS: tl.constexpr = FMT.bits  # of a block
    count, too_large, has_zero = tl.cdiv(K, 32), 0, 0
    for first in range(0, count, 64):
        block = first + tl.arange(0, 64)[None, :]
        scale = tl.load(scale_rows + block, block < count, 127).to(tl.int32)
        too_large |= (tl.max(scale) > LARGEST).to(tl.int32)
        has_zero |= (tl.min(scale) == 0).to(tl.int32)
    # Blocks of zeros have scale byte 0 too. They are common, and come out right.
    magnitudes = tl.zeros((data_rows.shape[0], 32), tl.int32)
    for start in range(0, count * WORDS * has_zero, 32):
        word = start + tl.arange(0, 32)[None, :]
        is_zero = tl.load(scale_rows + word // WORDS, word < count * WORDS, 127) == 0
        magnitudes |= tl.load(data_rows.to(tl.pointer_type(tl.int32)) + word, is_zero, 0)
    if FMT.bits == 8 and FMT.mantissa_bits == 2 and nvidia_capability() == 90:
        # Hopper's emulation also reads the Inf and NaN of e5m2 as numbers.
        for start in range(0, K, 128):
            column = start + tl.arange(0, 128)[None, :]
            too_large |= (tl.max(tl.load(data_rows + column, column < K, 0).to(tl.int32) & 0x7F) >= 0x7C).to(tl.int32)
    return (too_large | tl.max(magnitudes & (0x7F7F7F7F if FMT.bits == 8 else 0x77777777))) != 0


@triton.jit
def _values(
    data_rows: tl.tensor, scale_rows: tl.tensor, start: tl.tensor, K: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    elements, scale = load_blocks(data_rows, scale_rows, True, start, K, STEP, FMT, 32)
    return blocks.apply_scales(elements, scale, FMT, dtype).reshape(data_rows.shape[0], STEP)


@triton.jit(do_not_specialize=["M"])
def _scale_fixup(
    A: tl.tensor,
    A_SCALE: tl.tensor,
    B: tl.tensor,
    B_SCALE: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    a_stride: tl.tensor,
    a_scale_stride: tl.tensor,
    b_stride: tl.tensor,
    b_scale_stride: tl.tensor,
    A_FMT: tl.constexpr,
    B_FMT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = Y.dtype.element_ty
    m, n = tile_rows(M, N)
    a_row, b_row = tl.minimum(m, M - 1)[:, None], tl.minimum(n, N - 1)[:, None]
    a, a_scales = A + a_row * a_stride, A_SCALE + a_row * a_scale_stride
    b, b_scales = B + b_row * b_stride, B_SCALE + b_row * b_scale_stride
    if _has_extremes(a, a_scales, K, A_FMT, dtype) | _has_extremes(b, b_scales, K, B_FMT, dtype):
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in range(0, K, STEP):
            inputs, weights = _values(a, a_scales, start, K, A_FMT, dtype), _values(b, b_scales, start, K, B_FMT, dtype)
            total = dot(inputs, weights.T, total)
        store_tile(Y, total, BIAS, m, n, M, N)


def recompute(out: torch.Tensor, a: Operand, b: Operand, bias: torch.Tensor | None, k: int) -> None:
    """`out` is contiguous, and the rows of each operand's data start at multiples of 4 bytes."""
    launch(_scale_fixup, out, a, b, bias, k)
