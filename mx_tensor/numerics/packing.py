"""Codes to bytes and back, along the last axis.

A row of codes is one little-endian bit string: fp4 has the even element in the low nibble, and fp6 has
four codes at bits 0, 6, 12 and 18 of three bytes.
"""

import torch


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 codes of `bits` bits each, as bytes."""
    if bits == 4:
        return codes[..., 0::2] | (codes[..., 1::2] << 4)
    if bits == 6:
        a, b, c, d = (codes[..., i::4] for i in range(4))
        return torch.stack([a | (b << 6), (b >> 2) | (c << 4), (c >> 4) | (d << 2)], -1).flatten(-2)
    return codes


def unpack_pairs(data: torch.Tensor, bits: int) -> torch.Tensor:
    """One int32 for every two codes, the first in its low `bits` bits. Pairs halve the cost of a table lookup."""
    if bits == 4:
        return data.to(torch.int32)
    if bits == 6:
        wide = data.to(torch.int32)
        triple = wide[..., 0::3].add(wide[..., 1::3], alpha=1 << 8).add_(wide[..., 2::3], alpha=1 << 16)
        # Spreading the two pairs over the halves of an int64 interleaves them without a strided write.
        spread = triple.to(torch.int64)
        return spread.add_(spread >> 12, alpha=(1 << 32) - (1 << 12)).view(torch.int32)
    if not data.is_contiguous() or data.storage_offset() % 2:
        data = data.clone(memory_format=torch.contiguous_format)
    return data.view(torch.uint16).to(torch.int32)
