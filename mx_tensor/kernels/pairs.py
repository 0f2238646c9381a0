"""Decodes weights two to a register, straight into the operand layout of Hopper's tensor cores.

A sum does not care for the order of its terms, so the weights stay in whatever order is cheapest to decode and the
input is put in that order instead. Two things decide it:

- Below 8 bits, a register holds elements i and i + 4 of eight, which are half a word apart.
- The four threads that share a row of the operand take WIDTH elements each, in turn. Each is given a whole run of
  memory instead (one block, or two of fp6), so that it reads 16 bytes at a time and few scales.

This decode is fast, not complete: it gives the bits of `blocks.apply_scales`, or else Inf or NaN. A caller that
finds a total that is not finite computes it again with that function.
"""

import triton
import triton.language as tl

from . import blocks
from .packing import join4, split4
from .primitives import INTERPRETED, as_bits, as_float, narrow, widen


@triton.constexpr_function
def run_length(bits: int) -> int:
    """The fewest whole blocks that fill a multiple of 16 bytes, in elements."""
    return 64 if bits == 6 else 32


@triton.jit
def pair_up(tile: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Reorders each eight columns of a matrix so that those which share a register are adjacent."""
    if BITS < 8:
        tile = tile.reshape(tile.shape[0], tile.shape[1] // 8, 2, 4).permute(0, 1, 3, 2).reshape(tile.shape)
    return tile


@triton.jit
def deal_to_threads(tile: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Reorders each four runs of columns so that they take turns."""
    RUN: tl.constexpr = run_length(BITS)
    runs = tile.reshape(tile.shape[0], tile.shape[1] // (4 * RUN), 4, RUN // WIDTH, WIDTH)
    return runs.permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def column_after_reordering(column: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Where pair_up and then deal_to_threads put a column."""
    RUN: tl.constexpr = run_length(BITS)
    if BITS < 8:
        column = column // 8 * 8 + column % 4 * 2 + column // 4 % 2
    return column // (4 * RUN) * (4 * RUN) + (column % RUN // WIDTH * 4 + column // RUN % 4) * WIDTH + column % WIDTH


@triton.jit
def _shift_left(words: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return words << BY if BY >= 0 else words >> -BY


@triton.jit
def _merge(ones: tl.tensor, zeros: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Each bit from `ones` where MASK has a one, and from `zeros` elsewhere."""
    mask = tl.full((), MASK, tl.uint32)
    if INTERPRETED:
        return (ones & mask) | (zeros & (mask ^ 0xFFFFFFFF))
    else:
        # Left to itself, the compiler folds this into the masks around it and needs more instructions.
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", [ones, zeros, mask], tl.uint32, True, 1
        )


@triton.jit
def _two_pairs(
    words: tl.tensor, AT: tl.constexpr, FMT: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From two adjacent codes at bit AT of each half word, two pairs of `dtype` that lack only the exponent's bias."""
    BITS: tl.constexpr = FMT.bits
    FIELD: tl.constexpr = dtype.fp_mantissa_width - FMT.mantissa_bits
    MAGNITUDES: tl.constexpr = (((1 << (BITS - 1)) - 1) << FIELD) * 0x10001
    SIGNS: tl.constexpr = 0x80008000
    signs, magnitudes = _shift_left(words, 16 - 2 * BITS - AT), _shift_left(words, FIELD - BITS - AT)
    if FIELD >= BITS and MAGNITUDES & (SIGNS >> BITS) == 0:
        # Both codes fit in a half word with their signs moved out, which saves a shift.
        both = _merge(signs, magnitudes, SIGNS | (SIGNS >> BITS))
        return (both << BITS) & (SIGNS | MAGNITUDES), both & (SIGNS | MAGNITUDES)
    else:
        first = _merge(_shift_left(words, 16 - BITS - AT), _shift_left(words, FIELD - AT), SIGNS)
        return first & (SIGNS | MAGNITUDES), _merge(signs, magnitudes, SIGNS) & (SIGNS | MAGNITUDES)


@triton.jit
def _halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def _multiply(pairs: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The product of two words of pairs, as values of `dtype`."""
    if INTERPRETED:
        return narrow(widen(_halves(pairs, dtype)) * widen(_halves(factors, dtype)), dtype)
    else:
        multiply: tl.constexpr = "mul.bf16x2 $0, $1, $2;" if dtype == tl.bfloat16 else "mul.f16x2 $0, $1, $2;"
        return _halves(tl.inline_asm_elementwise(multiply, "=r,r,r", [pairs, factors], tl.uint32, True, 1), dtype)


@triton.jit
def _repeat(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = tile.shape[0]
    COUNT: tl.constexpr = tile.shape[1]
    return tile[:, :, None].broadcast_to(ROWS, COUNT, TIMES).reshape(ROWS, COUNT * TIMES)


@triton.jit
def _factor_pairs(scale: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Each scale times the missing bias, twice in a word. Inf where `dtype` cannot hold that."""
    if dtype == tl.bfloat16:
        return tl.minimum(scale + (126 + FMT.emin), 255) * 0x800080
    else:
        factor = as_float(tl.minimum(scale + (14 + FMT.emin), 255) << 23).to(tl.float16)
        return factor.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.constexpr_function
def _bytes_to_float32_ptx(is_integer: bool, mantissa_bits: int) -> str:
    """PTX that decodes the four bytes of $4 by way of float16, which holds every 8-bit element."""
    if is_integer:
        # Under the exponent of 16, a byte counts 64ths; flipping its top bit adds 2.
        to_pairs = """xor.b32 b, $4, 0x80808080; mov.b32 offset, 0x4C804C80;
            prmt.b32 a, b, 0x4C, 0x4140; sub.f16x2 a, a, offset;
            prmt.b32 b, b, 0x4C, 0x4342; sub.f16x2 b, b, offset;"""
    else:
        kind = "e4m3x2" if mantissa_bits == 3 else "e5m2x2"
        to_pairs = f"mov.b32 {{p, q}}, $4; cvt.rn.f16x2.{kind} a, p; cvt.rn.f16x2.{kind} b, q;"
    return f"""{{ .reg .b32 a, b, offset; .reg .b16 p, q; {to_pairs}
        mov.b32 {{p, q}}, a; cvt.f32.f16 $0, p; cvt.f32.f16 $1, q;
        mov.b32 {{p, q}}, b; cvt.f32.f16 $2, p; cvt.f32.f16 $3, q; }}"""


@triton.jit
def _scaled_bytes(words: tl.tensor, scale: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a, b = blocks.decode(words, FMT), blocks.decode(words >> 8, FMT)
        c, d = blocks.decode(words >> 16, FMT), blocks.decode(words >> 24, FMT)
    else:
        ptx: tl.constexpr = _bytes_to_float32_ptx(FMT.is_integer, FMT.mantissa_bits)
        a, b, c, d = tl.inline_asm_elementwise(ptx, "=f,=f,=f,=f,r", [words], (tl.float32,) * 4, True, 1)
    if dtype == tl.bfloat16:
        # The top half of an element's float32 is its exact bfloat16. Scale byte 255 comes out as Inf.
        pairs = tl.interleave(_pick(as_bits(a), as_bits(b), 0x7632), _pick(as_bits(c), as_bits(d), 0x7632))
        return _multiply(pairs, _repeat(tl.maximum(scale * 0x800080, 0x400040), 16), dtype)
    else:
        return narrow(join4(a, b, c, d) * _repeat(as_float(scale << 23), 32), dtype)


@triton.jit
def _transpose_spans(tile: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Reads a tile as a flat series of DOWN x ACROSS grids of spans of SPAN values, and transposes each grid."""
    grids = tile.reshape(tile.numel // (DOWN * ACROSS * SPAN), DOWN, ACROSS, SPAN)
    return grids.permute(0, 2, 1, 3).reshape(tile.shape)


@triton.jit
def _fp6_windows(words: tl.tensor, GRID: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From twelve words in each sixteen, words that hold the same two codes of two groups of four.

    The first result has the early two of each group at bit 0 of its halves, and the second the late two at bit 4.
    """
    # Triton splits a tensor with consecutive runs in consecutive threads. Unless the runs are first put in the order
    # of the threads that will multiply them, they pass through shared memory once more.
    a, b, c, d = split4(_transpose_spans(words, GRID[0], GRID[1], 16 * GRID[2]))
    w0, w4, w8, _ = split4(a)
    w1, w5, w9, _ = split4(b)
    w2, w6, w10, _ = split4(c)
    w3, w7, w11, _ = split4(d)
    first, second, third = join4(w0, w3, w6, w9), join4(w1, w4, w7, w10), join4(w2, w5, w8, w11)
    early = tl.interleave(_pick(first, second, 0x4310), _pick(second, third, 0x6532))
    late = tl.interleave(_pick(first, second, 0x5421), _pick(second, third, 0x7643))
    return _transpose_spans(early, GRID[1], GRID[0], 8 * GRID[2]), _transpose_spans(late, GRID[1], GRID[0], 8 * GRID[2])


@triton.jit
def decode_words(
    words: tl.tensor, scale: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr, WIDTH: tl.constexpr, GRID: tl.constexpr
) -> tl.tensor:
    """Dequantizes rows of 32-bit words, in blocks of 32, into operand order.

    Shapes are powers of two, so a run of fp6 comes as its twelve words and four that are ignored. GRID
    is the transposition (down, across, runs in a span) that takes such runs from memory order to thread order.
    """
    words, scale = words.to(tl.uint32), scale.to(tl.uint32)
    if FMT.bits == 8:
        values = _scaled_bytes(words, scale, FMT, dtype)
    else:
        if FMT.bits == 4:
            early, late = words, words
        else:
            early, late = _fp6_windows(words, GRID)
        a, b = _two_pairs(early, 0, FMT, dtype)
        c, d = _two_pairs(late, 16 - 2 * FMT.bits, FMT, dtype)
        values = _multiply(join4(a, b, c, d), _repeat(_factor_pairs(scale, FMT, dtype), 16), dtype)
    return deal_to_threads(values, FMT.bits, WIDTH)


@triton.jit
def _pick(low: tl.tensor, high: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of two words, chosen by the hex digits of BYTES."""
    if INTERPRETED:
        both = low.to(tl.uint32).to(tl.uint64) | (high.to(tl.uint64) << 32)
        picked = tl.zeros(low.shape, tl.uint32)
        for place in tl.static_range(4):
            picked |= ((both >> (8 * ((BYTES >> (4 * place)) & 7))) & 0xFF).to(tl.uint32) << (8 * place)
        return picked
    else:
        arguments = [low, high, tl.full((), BYTES, tl.uint32)]
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.uint32, True, 1)
