"""Folds block scales into e4m3 elements, leaving one scale for each row.

Scales are powers of two, so the fold only moves exponents, and is exact until an element sinks among e4m3's
subnormals. A row is marked for repair unless every element stays within 2^-8.8 of its own block's largest magnitude.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..numerics.formats import Format, stored_lengths
from ..numerics.rounding import Rounding
from ..numerics.scales import exponent_carry
from . import blocks
from .launch import Launch
from .packing import load_blocks
from .primitives import as_float, let_next_kernel_start, wait_for_inputs, widen

# Where the peak of an e4m3 block lands when its scale is 9 binades under the row's largest.
LOWEST_PEAK = tl.constexpr(224 / 2**9)


class Folded(NamedTuple):
    elements: torch.Tensor
    """e4m3 bytes, [rows, padded length]."""
    row_scale: torch.Tensor
    marked: torch.Tensor
    """uint8, 1 for each row whose fold is not to be trusted."""


@triton.jit
def _fold_chunk(
    OUT: tl.tensor,
    elements: tl.tensor,
    scale: tl.tensor,
    top: tl.tensor,
    start: tl.tensor,
    PADDED: tl.constexpr,
    FMT: tl.constexpr,
    HEADROOM: tl.constexpr,
    RANGE: tl.constexpr,
) -> tl.tensor:
    """Stores part of a row, given the row's largest scale byte. Gives 1 for each block that spoils the row."""
    CHUNK: tl.constexpr = elements.shape[1] * elements.shape[2]
    FOLDED: tl.constexpr = blocks.E4M3.value
    shift = scale - top + HEADROOM
    factor = as_float(tl.maximum(127 + shift, 0) << 23)
    codes = blocks.encode(elements, factor, tl.full(factor.shape, True, tl.int1), FOLDED).reshape(1, CHUNK)
    column = start + tl.arange(0, CHUNK)[None, :]
    tl.store(OUT + column, codes.to(tl.uint8), column < PADDED)

    peak = blocks.peak_bits(elements)
    rounds = shift + FMT.emin - FMT.mantissa_bits < -9
    out_of_range = tl.abs(top + FMT.emax - 127) > RANGE
    spoils = (peak != 0) & (out_of_range | (rounds & (as_float(peak) * factor < LOWEST_PEAK)))
    return (spoils | (scale == 255) | (peak >= 0x7F800000)).to(tl.int32)


@triton.jit
def _finish_row(
    ROW_SCALE: tl.tensor, MARKED: tl.tensor, top: tl.tensor, marked: tl.tensor, HEADROOM: tl.constexpr
) -> None:
    # The clamp matters only to a marked or an all-zero row.
    tl.store(ROW_SCALE, as_float(tl.minimum(tl.maximum(top - HEADROOM, 64), 190) << 23))
    tl.store(MARKED, marked.to(tl.uint8))


@triton.jit(do_not_specialize=["rows"])
def _fold_packed(
    DATA: tl.tensor,
    SCALE: tl.tensor,
    OUT: tl.tensor,
    ROW_SCALE: tl.tensor,
    MARKED: tl.tensor,
    rows: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADROOM: tl.constexpr,
    RANGE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Programs past `rows` write rows of zeros."""
    wait_for_inputs()
    let_next_kernel_start()
    row = tl.program_id(0).to(tl.int64)
    here = tl.zeros((1, 1), tl.int64) + row
    data, scales, real = DATA + here * data_stride, SCALE + here * scale_stride, here < rows
    block = tl.arange(0, triton.next_power_of_2(PADDED // BLOCK))[None, :]
    top = tl.max(tl.load(scales + block, real & (block < PADDED // BLOCK), 0).to(tl.int32))
    spoiled = tl.zeros((1, CHUNK // BLOCK), tl.int32)
    for start in range(0, PADDED, CHUNK):
        elements, scale = load_blocks(data, scales, real, start, K, CHUNK, FMT, BLOCK)
        spoiled |= _fold_chunk(OUT + row * PADDED, elements, scale, top, start, PADDED, FMT, HEADROOM, RANGE)
    _finish_row(ROW_SCALE + row, MARKED + row, top, tl.max(spoiled), HEADROOM)


@triton.jit
def _load_dense(X: tl.tensor, start: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, CHUNK)
    return tl.load(X + column, column < K, 0.0).reshape(1, CHUNK // BLOCK, BLOCK)


@triton.jit
def _fold_dense(
    X: tl.tensor,
    EXACT: tl.tensor,
    OUT: tl.tensor,
    ROW_SCALE: tl.tensor,
    MARKED: tl.tensor,
    x_stride: tl.tensor,
    CARRY: tl.constexpr,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADROOM: tl.constexpr,
    RANGE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    row = tl.program_id(0).to(tl.int64)
    x, out = X + row * x_stride, OUT + row * PADDED
    if CHUNK >= PADDED:
        codes, scale = blocks.quantize(_load_dense(x, 0, K, BLOCK, CHUNK), FMT, CARRY)
        top = tl.max(scale)
        spoiled = _fold_chunk(out, blocks.decode(codes, FMT), scale, top, 0, PADDED, FMT, HEADROOM, RANGE)
    else:
        # The row does not fit in registers, so it is read twice, the second time from the cache.
        peak = tl.zeros((1, CHUNK // BLOCK), tl.int32)
        for start in range(0, PADDED, CHUNK):
            peak = tl.maximum(peak, blocks.peak_bits(widen(_load_dense(x, start, K, BLOCK, CHUNK))))
        top = blocks.choose_scales(tl.max(peak), FMT, CARRY)
        spoiled = tl.zeros((1, CHUNK // BLOCK), tl.int32)
        for start in range(0, PADDED, CHUNK):
            codes, scale = blocks.quantize(_load_dense(x, start, K, BLOCK, CHUNK), FMT, CARRY)
            spoiled |= _fold_chunk(out, blocks.decode(codes, FMT), scale, top, start, PADDED, FMT, HEADROOM, RANGE)
    marked = tl.max(spoiled)
    _finish_row(ROW_SCALE + row, MARKED + row, top, marked, HEADROOM)
    if marked != 0:
        for start in range(0, PADDED, 1024):
            column = start + tl.arange(0, 1024)
            exact = blocks.round_trip(_load_dense(x, start, K, BLOCK, 1024), FMT, CARRY)
            tl.store(EXACT + row * PADDED + column, exact.reshape(1024), column < PADDED)


def _chunk_and_warps(padded: int, dense: bool) -> tuple[int, int]:
    chunk = min(max(triton.next_power_of_2(padded), 512), 16384 if dense else 4096)
    return chunk, max(4, chunk // 2048)


@functools.lru_cache(maxsize=1024)
def _plan(
    kernel: object,
    device: torch.device,
    dtype: torch.dtype,
    programs: int,
    k: int,
    fmt: Format,
    block: int,
    **bound: int,
) -> Launch:
    padded = stored_lengths(k, Format.mxfp8_e4m3, block)[0]
    chunk, warps = _chunk_and_warps(padded, kernel is _fold_dense)
    return Launch(
        kernel,
        (programs,),
        device,
        K=k,
        PADDED=padded,
        FMT=fmt,
        BLOCK=block,
        HEADROOM=math.floor(math.log2(Format.mxfp8_e4m3.largest / fmt.largest)),
        # Rows this far from 1 could overflow between the two row scales, or round or saturate as float16.
        RANGE=14 if dtype == torch.float16 else 40,
        CHUNK=chunk,
        num_warps=warps,
        launch_pdl=True,
        **bound,
    )


def _empty(like: torch.Tensor, rows: int, k: int, block_size: int) -> Folded:
    elements = like.new_empty(rows, stored_lengths(k, Format.mxfp8_e4m3, block_size)[0], dtype=torch.uint8)
    return Folded(elements, like.new_empty(rows, dtype=torch.float32), elements.new_empty(rows))


def fold_packed(
    data: torch.Tensor, scale: torch.Tensor, fmt: Format, block_size: int, k: int, dtype: torch.dtype, padded_rows: int
) -> Folded:
    """Folds a packed matrix with aligned rows, adding rows of zeros up to `padded_rows`."""
    folded = _empty(data, padded_rows, k, block_size)
    bound = {"rows": data.shape[0], "data_stride": data.stride(0), "scale_stride": scale.stride(0)}
    _plan(_fold_packed, data.device, dtype, padded_rows, k, fmt, block_size, **bound)(data, scale, *folded)
    return folded


def fold_dense(x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int) -> tuple[Folded, torch.Tensor]:
    """Casts the contiguous rows of `x` and folds them. Also gives their exact values, written for marked rows only."""
    folded = _empty(x, x.shape[0], x.shape[1], block_size)
    exact = x.new_empty(folded.elements.shape)
    bound = {"x_stride": x.stride(0), "CARRY": exponent_carry(fmt, rounding)}
    _plan(_fold_dense, x.device, x.dtype, *x.shape, fmt, block_size, **bound)(x, exact, *folded)
    return folded, exact
