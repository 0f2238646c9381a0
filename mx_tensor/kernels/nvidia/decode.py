"""Decodes weights two to a register, straight into the operand layout of NVIDIA's tensor cores.

A sum does not care for the order of its terms, so the weights stay in whatever order is cheapest to decode and the
input is put in that order instead. Two things decide it:

- Below 8 bits, a register holds elements i and i + 4 of eight, which are half a word apart.
- The four threads that share a row of the operand take WIDTH elements each, in turn. Each is given a whole run of
  memory instead, of one or two blocks, so that it reads 16 bytes at a time and few scales.

This decode is fast, not complete: it gives the bits of `blocks.apply_scales` over `headroom`, or else Inf or NaN. The
caller multiplies its total by that headroom, and if the total is not finite, computes it again exactly.

Below 8 bits a block's one factor holds both its scale and the exponent's missing bias. The headroom is what makes room
there for scales above 2. NVFP4 needs no second pass: its elements times their e4m3 scales are exact in 16 bits.
"""

import triton
import triton.language as tl

from ...numerics.formats import Format
from ..common import blocks
from ..common.permute import join4
from ..common.primitives import INTERPRETED, as_bits, as_float, narrow, nvidia_capability, widen


@triton.constexpr_function
def headroom(fmt: Format, is_bfloat16: bool) -> int:
    """In binades. float16 has none to spare for the OCP formats: small weights would lose bits."""
    return 12 if fmt.has_tensor_scale else 24 if fmt.bits < 8 and is_bfloat16 else 0


@triton.jit
def _shift_left(words: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return words << BY if BY >= 0 else words >> -BY


@triton.jit
def _merge(ones: tl.tensor, zeros: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Each bit from `ones` where MASK has a one, and from `zeros` elsewhere."""
    mask = tl.cast(MASK, tl.uint32)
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
def halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.constexpr_function
def _multiply_ptx(is_bfloat16: bool, capability: int) -> str:
    if is_bfloat16 and capability < 90:
        # Before Hopper, bfloat16 has only the fused form. Adding -0 changes nothing.
        return "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
    return "mul.bf16x2 $0, $1, $2;" if is_bfloat16 else "mul.f16x2 $0, $1, $2;"


@triton.jit
def _multiply(pairs: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The product of two words of pairs, as values of `dtype`."""
    if INTERPRETED:
        return narrow(widen(halves(pairs, dtype)) * widen(halves(factors, dtype)), dtype)
    else:
        multiply: tl.constexpr = _multiply_ptx(dtype == tl.bfloat16, nvidia_capability())
        return halves(tl.inline_asm_elementwise(multiply, "=r,r,r", [pairs, factors], tl.uint32, True, 1), dtype)


@triton.jit
def repeat(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each column of a matrix, a power of two of times."""
    if TIMES == 1:
        return tile
    else:
        return repeat(tl.interleave(tile, tile), TIMES // 2)


@triton.jit
def factors(scale: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """For each scale byte, the word by which its block's codes are multiplied. Inf where it cannot be held."""
    scale = scale.to(tl.uint32)
    if FMT.bits == 8:
        return tl.maximum(scale * 0x800080, 0x400040) if dtype == tl.bfloat16 else scale << 23
    elif dtype == tl.bfloat16:
        # A scale under the headroom would lose bits. It wraps around, and so gives Inf too.
        return (tl.minimum(scale - headroom(FMT, True), 129 - FMT.emin) + (126 + FMT.emin)) * 0x800080
    else:
        factor = as_float(tl.minimum(scale + (14 + FMT.emin), 255) << 23).to(tl.float16)
        return factor.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


_LIFT_PTX = tl.constexpr("{ .reg .pred p; setp.eq.u32 p, $2, 0; mov.b32 $0, $1; @p max.u32 $0, $0, $3; }")


@triton.jit
def lift_zeros(scale: tl.tensor, codes: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """A block of zeros has scale byte 0, but no bits to lose, so it gets the LEAST. `codes` is the or of its words."""
    return tl.inline_asm_elementwise(
        _LIFT_PTX, "=&r,r,r,r", [scale, codes, tl.cast(LEAST, tl.uint32)], tl.uint32, True, 1
    )


_TWO_E4M3_PTX = tl.constexpr(
    """{ .reg .b32 both; .reg .b16 p, q; mov.b32 {p, q}, $2; cvt.rn.f16x2.e4m3x2 both, p;
    mov.b32 {p, q}, both; cvt.f32.f16 $0, p; cvt.f32.f16 $1, q; }"""
)


@triton.jit
def e4m3_factors(scales: tl.tensor, BYTE: tl.constexpr, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """As `factors`, for the first or the second of the two NVFP4 scales in each integer."""
    if nvidia_capability() >= 89:
        value = tl.inline_asm_elementwise(_TWO_E4M3_PTX, "=f,=f,r", [scales], (tl.float32,) * 2, True, 1)[BYTE]
    else:
        value = blocks.e4m3_scale_values(scales >> (8 * BYTE))
    if dtype == tl.bfloat16:
        bits = as_bits(value * 2.0 ** (126 - headroom(FMT, True)))
        return pick(bits, bits, 0x3232)
    else:
        return (value * 2.0 ** (14 - headroom(FMT, False))).to(tl.float16).to(tl.uint16, bitcast=True).to(
            tl.uint32
        ) * 0x10001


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
def decode_fours(words: tl.tensor, factor: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Four values from each word of 8-bit codes and its factor."""
    if INTERPRETED:
        a, b = blocks.decode(words, FMT), blocks.decode(words >> 8, FMT)
        c, d = blocks.decode(words >> 16, FMT), blocks.decode(words >> 24, FMT)
    else:
        ptx: tl.constexpr = _bytes_to_float32_ptx(FMT.is_integer, FMT.mantissa_bits)
        a, b, c, d = tl.inline_asm_elementwise(ptx, "=f,=f,=f,=f,r", [words], (tl.float32,) * 4, True, 1)
    if dtype == tl.bfloat16:
        # The top half of an element's float32 is its exact bfloat16. Scale byte 255 comes out as Inf.
        pairs = tl.interleave(pick(as_bits(a), as_bits(b), 0x7632), pick(as_bits(c), as_bits(d), 0x7632))
        return _multiply(pairs, repeat(factor, 2), dtype)
    else:
        return narrow(join4(a, b, c, d) * repeat(as_float(factor), 4), dtype)


@triton.jit
def decode_eights(
    early: tl.tensor, late: tl.tensor, factor: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Eight values, paired up, for each factor. For fp4, `early` and `late` are both the word itself."""
    a, b = _two_pairs(early, 0, FMT, dtype)
    c, d = _two_pairs(late, 16 - 2 * FMT.bits, FMT, dtype)
    return _multiply(join4(a, b, c, d), repeat(factor, 4), dtype)


_SATURATED_PTX = tl.constexpr(
    """{ .reg .b32 bias, limit; mov.b32 bias, 0x7E807E80; mov.b32 limit, 0x7F7F7F7F;
    mul.bf16x2 $0, $1, bias; mul.bf16x2 $0, $0, $2; min.NaN.xorsign.abs.bf16x2 $0, $0, limit; }"""
)


@triton.jit
def saturated_pairs(
    words: tl.tensor, scales: tl.tensor, AT: tl.constexpr, FMT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A complete decode, for Hopper, of two fp4 codes in each half word. It takes pairs of scales in bfloat16."""
    first, second = _two_pairs(words, AT, FMT, tl.bfloat16)
    first = tl.inline_asm_elementwise(_SATURATED_PTX, "=&r,r,r", [first, scales], tl.uint32, True, 1)
    second = tl.inline_asm_elementwise(_SATURATED_PTX, "=&r,r,r", [second, scales], tl.uint32, True, 1)
    return halves(first, tl.bfloat16), halves(second, tl.bfloat16)


@triton.jit
def fp6_windows(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From three words, two early and two late ones, which hold the same two codes of two groups of four.

    An early word has the first two of each group at bit 0 of its halves, and a late one the last two at bit 4.
    """
    early = tl.interleave(pick(first, second, 0x4310), pick(second, third, 0x6532))
    return early, tl.interleave(pick(first, second, 0x5421), pick(second, third, 0x7643))


@triton.jit
def pick(low: tl.tensor, high: tl.tensor, choice: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two words, chosen by the last four hex digits of choice."""
    if INTERPRETED:
        both = low.to(tl.uint32).to(tl.uint64) | (high.to(tl.uint64) << 32)
        picked = tl.zeros(low.shape, tl.uint32)
        for place in tl.static_range(4):
            byte = (tl.cast(choice, tl.uint64) >> (4 * place)) & 7
            picked |= ((both >> (8 * byte)) & 0xFF).to(tl.uint32) << (8 * place)
        return picked
    else:
        arguments = [low, high, tl.cast(choice, tl.uint32)]
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.uint32, True, 1)
