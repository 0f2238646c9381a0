"""Loads and stores of packed rows, as device functions.

`rows` is a column of pointers to the first byte of each row, `start` the index of the first code, and `end` that
of the row's last block's end. Rows start at multiples of 4 bytes.
"""

import triton
import triton.language as tl

from .blocks import decode
from .permute import join4, split4


@triton.jit
def _fp6_quads(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """Three words hold four groups of four codes. Gives a word for each group, with the group in its low 24 bits."""
    straddles_first = ((first >> 24) & 0xFF) | (second << 8)
    straddles_second = ((second >> 16) & 0xFFFF) | (third << 16)
    return join4(first, straddles_first, straddles_second, third >> 8)


@triton.jit
def load_fp6_quads(
    rows: tl.tensor, row_mask: tl.tensor, start: tl.tensor, end: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """COUNT codes of each row, four in the low 24 bits of each integer."""
    index = start // 16 + tl.arange(0, COUNT // 16)[None, :]
    words, mask = rows.to(tl.pointer_type(tl.int32)) + 3 * index, (index < end // 16) & row_mask
    return _fp6_quads(tl.load(words, mask, 0), tl.load(words + 1, mask, 0), tl.load(words + 2, mask, 0))


@triton.jit
def load_codes(
    rows: tl.tensor, row_mask: tl.tensor, start: tl.tensor, end: tl.tensor, COUNT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """COUNT codes of each row, each in the low bits of an integer."""
    if BITS == 6:
        quads = load_fp6_quads(rows, row_mask, start, end, COUNT)
        return join4(quads, quads >> 6, quads >> 12, quads >> 18)
    else:
        index = start // (8 // BITS) + tl.arange(0, COUNT * BITS // 8)[None, :]
        data = tl.load(rows + index, (index < end // 16 * (2 * BITS)) & row_mask, 0)
        return tl.interleave(data, data >> 4) if BITS == 4 else data


@triton.jit
def load_blocks(
    data_rows: tl.tensor,
    scale_rows: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    COUNT: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    PORTABLE: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of blocks, as float32 elements and int32 scale bytes. Elements from `length` on are zero."""
    blocks = (length + BLOCK - 1) // BLOCK
    block = start // BLOCK + tl.arange(0, COUNT // BLOCK)[None, :]
    scale = tl.load(scale_rows + block, (block < blocks) & row_mask, 0).to(tl.int32)
    elements = decode(load_codes(data_rows, row_mask, start, blocks * BLOCK, COUNT, FMT.bits), FMT, PORTABLE)
    # Foreign data may hold anything in the padding of a short block.
    elements = tl.where(start + tl.arange(0, COUNT)[None, :] < length, elements, 0.0)
    return elements.reshape(scale.shape[0], COUNT // BLOCK, BLOCK), scale


@triton.jit
def store_codes(
    rows: tl.tensor, row_mask: tl.tensor, start: tl.tensor, end: tl.tensor, codes: tl.tensor, BITS: tl.constexpr
) -> None:
    """Packs and stores a matrix of codes, each in the low byte of an int32."""
    ROWS: tl.constexpr = codes.shape[0]
    COUNT: tl.constexpr = codes.shape[1]
    first, sixteens = rows + start // 16 * (2 * BITS), tl.minimum(end - start, COUNT).to(tl.int32) // 16
    if BITS == 6:
        a, b, c, d = split4(codes & 0xFF)
        a, b, c, d = split4(a + b * (1 << 6) + c * (1 << 12) + d * (1 << 18))
        # Shapes are powers of two, so every fourth word is a filler that is not stored.
        words = join4(a | (b << 24), (b >> 8) | (c << 16), (c >> 16) | (d << 8), a)
        slot = tl.arange(0, COUNT // 4)[None, :]
        mask = row_mask & (slot // 4 < sixteens) & (slot % 4 < 3)
        tl.store(first.to(tl.pointer_type(tl.int32)) + (slot - slot // 4), words, mask)
    else:
        if BITS == 4:
            low, high = codes.reshape(ROWS, COUNT // 2, 2).split()
            data = low + high * 16
        else:
            data = codes
        index = tl.arange(0, COUNT * BITS // 8)[None, :]
        tl.store(first + index, data.to(tl.uint8), row_mask & (index < sixteens * (2 * BITS)))
