"""Folds fp4 and e4m3 codes a word at a time. Taken one by one, they cost more to compute than to move.

A block's depth is the number of binades by which its scale lies under its row's largest.
"""

import triton
import triton.language as tl

from ..common import blocks
from ..common.primitives import INTERPRETED, as_float
from ..nvidia.decode import pick

DEEPEST = tl.constexpr(14)
"""Below this depth, only a block of zeros is kept."""


@triton.jit
def fp4_table(depth: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The e4m3 bytes of fp4's magnitudes, 0 to 1.5 and 2 to 6, times 2^(6 - depth). All are exact."""
    depth = tl.minimum(depth.to(tl.uint32), DEEPEST)
    # The last three depths reach the subnormals.
    low = tl.where(depth < 12, 0x6C686000 - depth * 0x08080800, 0x0C080400 >> (depth & 3))
    return low, tl.where(depth < 14, 0x7C787470 - depth * 0x08080808, 0x0C080604)


@triton.jit
def fp4_to_e4m3(words: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two words of e4m3 for each word of fp4, by its fp4_table."""
    magnitudes, shifted = words & 0x77777777, words << 4
    first = pick(low, high, magnitudes) | (pick(shifted, words, 0x5140) & 0x80808080)
    return tl.interleave(first, pick(low, high, magnitudes >> 16) | (pick(shifted, words, 0x7362) & 0x80808080))


@triton.jit
def lower_e4m3(words: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """Divides the four codes of each word by 2^depth, rounding to nearest."""
    # Unsigned, since a row of zeros may have any scales, and so depths below 0.
    depth = tl.minimum(depth.to(tl.uint32), DEEPEST).to(tl.int32)
    if INTERPRETED:
        FMT: tl.constexpr = blocks.E4M3.value
        lowered = tl.zeros(words.shape, tl.uint32)
        for place in tl.static_range(0, 32, 8):
            values = blocks.decode(words >> place, FMT)
            codes = blocks.encode(values[:, :, None], as_float((127 - depth) << 23), depth >= 0, FMT)
            lowered |= tl.where(values != values, 0x7F, codes.reshape(words.shape) & 0xFF).to(tl.uint32) << place
        return lowered
    else:
        ptx: tl.constexpr = """{ .reg .b16 p, q; .reg .b32 a, b; mov.b32 {p, q}, $1;
            cvt.rn.f16x2.e4m3x2 a, p; mul.f16x2 a, a, $2; cvt.rn.satfinite.e4m3x2.f16x2 p, a;
            cvt.rn.f16x2.e4m3x2 b, q; mul.f16x2 b, b, $2; cvt.rn.satfinite.e4m3x2.f16x2 q, b;
            mov.b32 $0, {p, q}; }"""
        return tl.inline_asm_elementwise(ptx, "=r,r,r", [words, (15 - depth) * 0x04000400], tl.uint32, True, 1)


@triton.jit
def vouching_carries(words: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """Sets the top bit of each e4m3 code that lands on LOWEST_PEAK, whose code is 0x2E, or above."""
    return (words & 0x7F7F7F7F) + (tl.maximum(0x80 - 0x2E - 8 * depth, 0) * 0x01010101).to(tl.uint32)


@triton.jit
def _has_bits(words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    return tl.max(words & MASK, 1) != 0


@triton.jit
def fold_sixteens(words: tl.tensor, depth: tl.tensor, FMT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of 16 codes: four words of e4m3, whether any is not zero, and whether they vouch for their block."""
    if FMT.bits == 4:
        low, high = fp4_table(depth[:, None])
        return fp4_to_e4m3(words, low, high), _has_bits(words, 0x77777777), depth <= DEEPEST
    else:
        vouches = (depth == 0) | _has_bits(vouching_carries(words, depth[:, None]), 0x80808080)
        return lower_e4m3(words, depth[:, None]), _has_bits(words, 0x7F7F7F7F), vouches
