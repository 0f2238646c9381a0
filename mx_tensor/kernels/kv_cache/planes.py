"""The elements of packed keys or values as float16, without their scales.

A row is read as 16-bit words, since only those can be transposed on their way out of shared memory, as values must be.
Plane J is the Jth element of every word. A matmul takes each plane alone, so no element moves between registers.
"""

import triton
import triton.language as tl

from ..common.blocks import decode
from ..common.packing import load_fp6_quads
from ..common.primitives import nvidia_capability


@triton.constexpr_function
def plane_count(bits: int) -> int:
    return 4 if bits == 4 else 2


@triton.constexpr_function
def plane_unit(bits: int, emin: int, capability: int) -> float:
    """What a plane's 1 stands for. The PTX only moves the fields of a narrow code, which leaves float16's bias."""
    return 2.0 ** (14 + emin) if bits < 8 and capability else 1.0


@triton.constexpr_function
def plane_ptx(bits: int, mantissa_bits: int, index: int, capability: int) -> str:
    """From two words in $1 to two float16 in $0, or "" if the GPU has no short way. Planes share their first steps."""
    if not capability or ((bits, mantissa_bits) == (8, 3) and capability < 89):
        return ""
    to_high_bytes = ("0x2404", "0x3414")
    if bits == 6:
        steps = f"""shl.b32 a, $1, {10 - mantissa_bits - 6 * index}; and.b32 a, a, {0x1F001F << (10 - mantissa_bits)};
            shl.b32 b, $1, {10 - 6 * index}; lop3.b32 $0, a, b, 0x80008000, 0xF8;"""
    elif bits == 4:
        steps = "shr.b32 a, $1, 3; mov.b32 b, $1;" if index % 2 else "shl.b32 a, $1, 1; shl.b32 b, $1, 4;"
        steps += f"""and.b32 a, a, 0x0E0E0E0E; lop3.b32 a, a, b, 0x80808080, 0xF8;
            prmt.b32 $0, a, 0, {to_high_bytes[index // 2]};"""
    elif mantissa_bits == 2:
        steps = f"prmt.b32 $0, $1, 0, {to_high_bytes[index]};"
    elif mantissa_bits == 3:
        steps = f"prmt.b32 a, $1, 0, 0x3120; mov.b32 {{p, q}}, a; cvt.rn.f16x2.e4m3x2 $0, {'pq'[index]};"
    else:
        # Under the exponent of 16, a byte counts 64ths; flipping its top bit adds 2.
        steps = f"""xor.b32 a, $1, 0x80808080; prmt.b32 a, a, 0x4C, {("0x4240", "0x4341")[index]};
            mov.b32 b, 0x4C804C80; sub.f16x2 $0, a, b;"""
    return f"{{ .reg .b32 a, b; .reg .b16 p, q; {steps} }}"


@triton.jit
def load_words(
    DATA: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
    FMT: tl.constexpr,
    FROM: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Of TILE tokens from `first` on, COUNT of their BLOCKS, after the first FROM. In fp6 a word gets two codes."""
    at = DATA + tl.cast(first, tl.int64) * STRIDE + FROM * 4 * FMT.bits
    if FMT.bits == 6:
        # As one column of half blocks. Of a matrix, Triton would give neighbouring threads different tokens.
        place = tl.arange(0, TILE * 2 * COUNT)[:, None]
        token, half = place // (2 * COUNT), place % (2 * COUNT)
        is_held = (token < end - first) & (half < 2 * (BLOCKS - FROM))
        quads = load_fp6_quads(at + (token * STRIDE + half * 12), is_held, 0, 16, 16)
        return tl.interleave(quads.to(tl.int16), (quads >> 12).to(tl.int16)).reshape(TILE, 16 * COUNT)
    else:
        token, word = tl.arange(0, TILE)[:, None], tl.arange(0, COUNT * 2 * FMT.bits)[None, :]
        is_held = token < end - first
        if FROM + COUNT > BLOCKS:
            is_held &= word < (BLOCKS - FROM) * 2 * FMT.bits
        return tl.load(at.to(tl.pointer_type(tl.int16)) + (token * (STRIDE // 2) + word), is_held, 0)


@triton.jit
def plane(words: tl.tensor, INDEX: tl.constexpr, FMT: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = plane_ptx(FMT.bits, FMT.mantissa_bits, INDEX, nvidia_capability())
    if PTX == "":
        return decode(words.to(tl.int32) >> (INDEX * FMT.bits), FMT, True).to(tl.float16)
    else:
        return tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.float16, True, 2)
