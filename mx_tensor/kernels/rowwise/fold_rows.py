"""The device functions that fold one row. Each gives the row's largest scale byte, and whether to mark it."""

import math

import triton
import triton.language as tl

from ...numerics.formats import Format
from ..common import blocks
from ..common.hadamard import rotate
from ..common.packing import load_blocks
from ..common.permute import deal_to_threads
from ..common.primitives import INTERPRETED, as_float, opaque, widen
from .fold_words import DEEPEST, fold_sixteens

# Where the peak of an e4m3 block lands when its scale is 9 binades under the row's largest.
LOWEST_PEAK = tl.constexpr(224 / 2**9)


@triton.constexpr_function
def headroom(fmt: Format) -> int:
    """The binades by which the elements of a row's largest block rise."""
    return math.floor(math.log2(448 / fmt.largest))


@triton.jit
def _out_of_range(top: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Rows this far from 1 could overflow between the two row scales, or round or saturate as float16."""
    return tl.abs(top + FMT.emax - 127) > (14 if dtype == tl.float16 else 40)


@triton.jit
def _factors(scale: tl.tensor, top: tl.tensor, FMT: tl.constexpr) -> tl.tensor:
    return as_float(tl.maximum(127 + scale - top + headroom(FMT), 0) << 23)


@triton.jit
def _spoils(peak: tl.tensor, scale: tl.tensor, top: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """1 for each block that spoils its row, given its largest element."""
    rounds = scale - top + headroom(FMT) + FMT.emin - FMT.mantissa_bits < -9
    sinks = rounds & (peak * _factors(scale, top, FMT) < LOWEST_PEAK)
    special = (scale == 255) | ~(peak < float("inf"))
    return (special | ((peak != 0) & (sinks | _out_of_range(top, FMT, dtype)))).to(tl.int32)


@triton.jit
def _to_e4m3(elements: tl.tensor, factor: tl.tensor) -> tl.tensor:
    FOLDED: tl.constexpr = blocks.E4M3.value
    return blocks.encode(elements, factor, tl.full(factor.shape, True, tl.int1), FOLDED).to(tl.uint8)


@triton.jit
def _largest_scale(scales: tl.tensor, is_real: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))
    return tl.max(tl.load(scales + block, is_real & (block < BLOCKS), 0).to(tl.int32))


@triton.jit
def fold_blocks(
    data: tl.tensor,
    scales: tl.tensor,
    is_real: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A packed row of any format. One that is not real becomes zeros."""
    BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    top, row = _largest_scale(scales, is_real, BLOCKS), tl.zeros((1, 1), tl.int32)
    spoiled = tl.zeros((1, CHUNK // BLOCK), tl.int32)
    for start in range(0, K, CHUNK):
        elements, scale = load_blocks(data + row, scales + row, is_real, start, K, CHUNK, FMT, BLOCK)
        column = start + tl.arange(0, CHUNK)
        tl.store(out + column, _to_e4m3(elements, _factors(scale, top, FMT)).reshape(CHUNK), column < BLOCKS * BLOCK)
        spoiled |= _spoils(as_float(blocks.peak_bits(elements)), scale, top, FMT, dtype)
    return top, tl.max(spoiled) != 0


@triton.jit
def fold_words(
    data: tl.tensor,
    scales: tl.tensor,
    is_real: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As fold_blocks, but faster, for whole blocks of fp4 or e4m3. A NaN code stays one, and needs no mark."""
    GROUPS: tl.constexpr = CHUNK // 16
    WORDS: tl.constexpr = FMT.bits // 2
    top = _largest_scale(scales, is_real, K // BLOCK)
    spoiled = tl.zeros((CHUNK // BLOCK,), tl.int32)
    for first in range(0, K // 16, GROUPS):
        group = first + tl.arange(0, GROUPS)
        wanted = is_real & (group < K // 16)
        # A thread takes 16 codes at a time, so that it stores 16 bytes.
        word = tl.max_contiguous(group[:, None] * WORDS + tl.arange(0, WORDS)[None, :], (1, WORDS))
        words = tl.load(data.to(tl.pointer_type(tl.uint32)) + word, wanted[:, None], 0, eviction_policy="evict_first")
        depth = top - tl.load(scales + group // (BLOCK // 16), wanted, 0).to(tl.int32)
        folded, filled, vouches = fold_sixteens(words, depth, FMT)
        word = group[:, None] * 4 + tl.arange(0, 4)[None, :]
        tl.store(out.to(tl.pointer_type(tl.uint32)) + word, folded, group[:, None] < K // 16)
        standing = tl.where(filled, tl.where(vouches & ~_out_of_range(top, FMT, dtype), 2, 1), 0)
        spoiled |= tl.max(standing.reshape(CHUNK // BLOCK, BLOCK // 16), 1) == 1
    return top, (tl.max(spoiled) != 0) | (top == 255)


@triton.jit
def survey(
    data: tl.tensor,
    scales: tl.tensor,
    is_real: tl.tensor,
    K: tl.constexpr,
    FMT: tl.constexpr,
    dtype: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What fold_words would give for a column of rows in blocks of 32, nearly always from their scales alone.

    It misses a block of e4m3 whose codes are too small for its depth. The matmul marks those.
    """
    MAGNITUDES: tl.constexpr = 0x77777777 if FMT.bits == 4 else 0x7F7F7F7F
    BLOCKS: tl.constexpr = (K + 31) // 32
    highest, least = tl.zeros((scales.shape[0], WIDTH), tl.int32), tl.full((scales.shape[0], WIDTH), 255, tl.int32)
    for first in tl.static_range(0, BLOCKS, WIDTH):
        block = first + tl.arange(0, WIDTH)[None, :]
        scale = tl.load(scales + block, is_real & (block < BLOCKS), 0).to(tl.int32)
        highest, least = tl.maximum(highest, scale), tl.where(block < BLOCKS, tl.minimum(least, scale), least)
    top = opaque(tl.max(highest, 1))
    lowest = tl.where(_out_of_range(top, FMT, dtype), 256, top - DEEPEST)[:, None]
    marked = top == 255
    if tl.max((is_real & (tl.arange(0, WIDTH)[None, :] < BLOCKS) & (least < lowest)).to(tl.int32)) != 0:
        STEP: tl.constexpr = 128 if WIDTH > 128 else WIDTH
        for start in range(0, FMT.bits * BLOCKS, STEP):
            word = start + tl.arange(0, STEP)[None, :]
            inside = is_real & (word < FMT.bits * BLOCKS)
            too_deep = inside & (tl.load(scales + word // FMT.bits, inside, 0).to(tl.int32) < lowest)
            marked |= tl.max(tl.load(data.to(tl.pointer_type(tl.int32)) + word, too_deep, 0) & MAGNITUDES, 1) != 0
    return top, marked


@triton.jit
def _load_dense(
    x: tl.tensor, start: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr, HADAMARD: tl.constexpr
) -> tl.tensor:
    # Two loads give a thread 16 values of a block, which halves the work that it repeats for each.
    column = start + 16 * tl.arange(0, CHUNK // 16)[:, None] + tl.arange(0, 8)[None, :]
    halves = tl.join(tl.load(x + column, column < K, 0.0), tl.load(x + column + 8, column + 8 < K, 0.0))
    return rotate(halves.permute(0, 2, 1).reshape(1, CHUNK // BLOCK, BLOCK), HADAMARD)


@triton.jit
def _cast_and_fold(
    values: tl.tensor, peak: tl.tensor, top: tl.tensor, FMT: tl.constexpr, CARRY: tl.constexpr, DEALT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scale = blocks.choose_scales(peak, FMT, CARRY)
    inverse, factor = blocks.scale_values(254 - scale), _factors(scale, top, FMT)
    # A block with NaN spoils its row, so its codes do not matter.
    codes = blocks.encode(widen(values), inverse, tl.full(scale.shape, True, tl.int1), FMT)
    if FMT == blocks.E4M3 and not INTERPRETED:
        # In float16, each instruction serves two values.
        elements = codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        folded = (elements * factor.to(tl.float16)[:, :, None]).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        folded = _to_e4m3(blocks.decode(codes, FMT), factor)
    folded = folded.reshape(1, folded.numel)
    spoils = _spoils(as_float(peak) * inverse, scale, top, FMT, values.dtype)
    return deal_to_threads(folded, 32, 4) if DEALT else folded, spoils


@triton.jit
def fold_dense(
    x: tl.tensor,
    out: tl.tensor,
    exact: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    DEALT: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Casts a dense row and folds it. If it is marked, also writes its values after the cast to `exact`."""
    column = tl.arange(0, CHUNK)[None, :]
    if CHUNK >= PADDED:
        values = _load_dense(x, 0, K, BLOCK, CHUNK, HADAMARD)
        peak = blocks.peak_bits(widen(values))
        top = blocks.choose_scales(tl.max(peak), FMT, CARRY)
        folded, spoiled = _cast_and_fold(values, peak, top, FMT, CARRY, DEALT)
        tl.store(out + column, folded, column < PADDED)
    else:
        # The row does not fit in registers, so it is read twice, the second time from the cache.
        peak = tl.zeros((1, CHUNK // BLOCK), tl.int32)
        for start in range(0, PADDED, CHUNK):
            peak = tl.maximum(peak, blocks.peak_bits(widen(_load_dense(x, start, K, BLOCK, CHUNK, HADAMARD))))
        top = blocks.choose_scales(tl.max(peak), FMT, CARRY)
        spoiled = tl.zeros((1, CHUNK // BLOCK), tl.int32)
        for start in range(0, PADDED, CHUNK):
            values = _load_dense(x, start, K, BLOCK, CHUNK, HADAMARD)
            folded, spoils = _cast_and_fold(values, blocks.peak_bits(widen(values)), top, FMT, CARRY, DEALT)
            tl.store(out + start + column, folded, start + column < PADDED)
            spoiled |= spoils
    marked = tl.max(spoiled) != 0
    if marked:
        for start in range(0, PADDED, 1024):
            place = start + tl.arange(0, 1024)
            rounded = blocks.round_trip(_load_dense(x, start, K, BLOCK, 1024, HADAMARD), FMT, CARRY)
            tl.store(exact + place, rounded.reshape(1024), place < PADDED)
    return top, marked
