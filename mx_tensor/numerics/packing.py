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
    """One int32 for every two codes of a matrix, the first in its low bits. Pairs halve the cost of a lookup."""
    if bits == 4:
        return data.to(torch.int32)
    if bits == 6:
        a, b, c = data.to(torch.int32).unflatten(1, (-1, 3)).unbind(2)
        return torch.stack([a | ((b & 0xF) << 8), (b >> 4) | (c << 4)], 2).flatten(1)
    return as_uint16(data).to(torch.int32)


def as_uint16(data: torch.Tensor) -> torch.Tensor:
    """A matrix of bytes as 16-bit words, copied only if they are not aligned."""
    if data.stride(1) != 1 or data.stride(0) % 2 or data.storage_offset() % 2:
        data = data.new_empty(data.shape).copy_(data)
    return data.view(torch.uint16)
