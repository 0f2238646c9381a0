"""The cast and its inverse on a large matrix, a tile of rows at a time, so that temporaries stay small."""

from collections.abc import Iterator

import torch

from . import cast, hadamard
from .formats import Format
from .parts import Parts, empty_parts
from .rounding import Rounding
from .tensor_scale import row_scales as scales_of_rows

# A CPU tile stays in cache between passes. Elsewhere a tile must be large enough to hide its launches.
_CPU_TILE_ELEMENTS = 1 << 19
_GPU_TILE_ELEMENTS = 1 << 22


def tile_rows(length: int, device: torch.device) -> int:
    return max(1, (_CPU_TILE_ELEMENTS if device.type == "cpu" else _GPU_TILE_ELEMENTS) // max(length, 1))


def row_tiles(rows: int, length: int, device: torch.device) -> Iterator[slice]:
    step = tile_rows(length, device)
    return (slice(start, start + step) for start in range(0, rows, step))


def rotate(x: torch.Tensor, size: int) -> torch.Tensor:
    """Rounded to the dtype of `x`."""
    out = x.new_empty(x.shape)
    for tile in row_tiles(len(x), x.shape[1], x.device):
        out[tile] = hadamard.rotate(x[tile], size)
    return out


def row_scales(x: torch.Tensor, fmt: Format) -> torch.Tensor:
    return torch.cat([scales_of_rows(rows, fmt) for rows in x.split(tile_rows(x.shape[1], x.device))])


def quantize(
    x: torch.Tensor,
    fmt: Format,
    rounding: Rounding,
    block_size: int,
    seed: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
) -> Parts:
    """The blocks. `tensor_scale` has a row for each of `x`."""
    parts = empty_parts(x, fmt, block_size)
    for tile in row_tiles(len(x), x.shape[1], x.device):
        own = None if tensor_scale is None else tensor_scale[tile]
        parts.at(tile).map(torch.Tensor.copy_, cast.quantize(x[tile], fmt, rounding, block_size, seed, tile.start, own))
    return parts


def dequantize(parts: Parts, fmt: Format, length: int, dtype: torch.dtype) -> torch.Tensor:
    out = parts.data.new_empty(len(parts.data), length, dtype=dtype)
    for tile in row_tiles(len(out), length, out.device):
        out[tile] = cast.dequantize(parts.at(tile), fmt, dtype)[:, :length]
    return out
