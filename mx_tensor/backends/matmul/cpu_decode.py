"""Decodes weights for a matmul on a CPU, with a few vectorised integer passes in place of table lookups.

Codes under 8 bits repeat their positions in 16-bit words every few columns. The codes at one position form a plane,
which is a shift and a mask away from float16. Interleaving the planes would cost more than all the rest, so the
columns stay plane by plane, and the input is reordered to match.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from ...numerics.cast import steps_of
from ...numerics.e8m0 import ONE
from ...numerics.formats import Format
from ...numerics.packing import as_uint16
from ...numerics.parts import Parts
from ...numerics.tensor_scale import multiplier


def is_ordinary(parts: Parts, fmt: Format, dtype: torch.dtype) -> bool:
    """Whether a weight has no NaN, no Inf, and nothing that saturates `dtype` or overflows on the way."""
    (data, scale), limit = parts.blocks, min(torch.finfo(dtype).max, 2.0**100)
    if parts.tensor_scale is not None:
        # A NaN scale needs no care here, since no element is Inf.
        return float(multiplier(parts.tensor_scale).amax()) * fmt.scale_type.largest * fmt.largest <= limit
    if 2.0 ** (int(scale.amax()) - ONE + fmt.emax + 1) > limit:
        return False
    if fmt.bits < 8 or fmt.is_integer:
        return True
    largest_code = int(torch.tensor(fmt.largest, device="cpu").to(fmt.storage_dtype).view(torch.uint8))
    return int(data.view(torch.int8).amax()) <= largest_code and int(data.amax()) <= 0x80 + largest_code


def _plane_count(fmt: Format) -> int:
    return 1 if fmt.bits == 8 else 16 // math.gcd(16, fmt.bits)


def reorder(x: torch.Tensor, fmt: Format, blocks: int, block_size: int) -> torch.Tensor:
    """The columns of a matrix, padded with zeros, in the order of the tiles."""
    x = F.pad(x, (0, blocks * block_size - x.shape[1]))
    return x if fmt.bits == 8 else x.unflatten(1, (blocks, -1, _plane_count(fmt))).transpose(1, 3).flatten(1)


def tiles(parts: Parts, fmt: Format, rows: int) -> Iterator[torch.Tensor]:
    """The float32 values of an ordinary weight, `rows` at a time. Each tile overwrites the one before."""
    unit = 2.0**-fmt.mantissa_bits if fmt.is_integer else 2.0 ** (14 + fmt.emin)
    data, scale = parts.blocks
    factors = steps_of(scale, fmt, parts.tensor_scale).mul_(unit)[:, :, None]
    decoder = functools.cache(lambda height: _decoder(fmt, height, data.shape[1], scale.shape[1]))
    source = data.view(torch.int8) if fmt.bits == 8 else as_uint16(data).view(torch.int16)
    for words, tile_factors in zip(source.split(rows), factors.split(rows), strict=True):
        yield decoder(words.shape[0])(words, tile_factors)


def _decoder(fmt: Format, rows: int, row_bytes: int, blocks: int) -> Callable[..., torch.Tensor]:
    """A tile is so small that making its buffers, views and constants anew would take as long as decoding it."""
    bits, count = fmt.bits, _plane_count(fmt)
    width = row_bytes * 8 // bits // count
    codes = torch.empty(rows, count * width, dtype=torch.int16, device="cpu")
    values = torch.empty_like(codes, dtype=torch.float32)
    planes = codes.split(width, 1)
    words = codes.new_empty(count * bits // 16, rows, width)
    word_planes, spill = words.unbind(), codes.new_empty(rows, width)
    # Within a plane the blocks take turns, so that a row of scales lines up with each stretch of it.
    by_block = words.view(-1, rows, width // blocks, blocks).permute(1, 3, 2, 0) if bits < 8 else words
    exponents = torch.arange(15, dtype=torch.int16, device="cpu")
    shifts, powers, low_masks = exponents.unbind(), (2**exponents).unbind(), (2**exponents - 1).unbind()
    sign_and_fields = codes.new_tensor(-0x8000 | (((1 << (bits - 1)) - 1) << (10 - fmt.mantissa_bits)))
    exponent_gap = 6 + fmt.mantissa_bits - bits
    unscaled = codes if fmt.is_integer else codes.view(torch.float16)

    def decode(source: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        if bits == 8:
            codes.copy_(source)
            if not fmt.is_integer:
                codes.mul_(powers[8 - exponent_gap]).bitwise_and_(sign_and_fields)
            values.copy_(unscaled).view(rows, blocks, -1).mul_(factors)
            return values
        by_block.copy_(source.view(by_block.shape))
        # Each code goes to the top of a word. In torch, multiplying is faster than shifting left.
        for index, plane in enumerate(planes):
            word, last_bit = divmod((index + 1) * bits - 1, 16)
            torch.mul(word_planes[word], powers[15 - last_bit], out=plane)
            if last_bit + 1 < bits:
                torch.bitwise_right_shift(word_planes[word - 1], shifts[last_bit + 1], out=spill)
                plane.add_(spill.bitwise_and_(low_masks[15 - last_bit]))
        # The shift lines the fields up with float16's and repeats the sign, whose copies the mask removes.
        codes.bitwise_right_shift_(shifts[exponent_gap]).bitwise_and_(sign_and_fields)
        values.copy_(unscaled).view(rows, -1, blocks).mul_(factors.mT)
        return values

    return decode
