"""Casts and the product in plain torch, a tile of rows at a time, so that temporaries stay small."""

from collections.abc import Iterator

import torch

from ..numerics import cast
from ..numerics.formats import Format, stored_lengths
from ..numerics.rounding import Rounding

# A CPU tile stays in cache between passes. Elsewhere a tile must be large enough to hide its launches.
_CPU_TILE_ELEMENTS = 1 << 18
_GPU_TILE_ELEMENTS = 1 << 22
# BLAS needs this many rows of the weight at once to reach its speed on a long input.
_BLAS_ROWS = 256


def row_tiles(rows: int, length: int, device: torch.device, at_least: int = 1) -> Iterator[slice]:
    elements = _CPU_TILE_ELEMENTS if device.type == "cpu" else _GPU_TILE_ELEMENTS
    step = max(at_least, elements // max(length, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def quantize(x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, length = x.shape
    data, scale = (x.new_empty(rows, n, dtype=torch.uint8) for n in stored_lengths(length, fmt, block_size))
    for tile in row_tiles(rows, length, x.device):
        data[tile], scale[tile] = cast.quantize(x[tile], fmt, rounding, block_size)
    return data, scale


def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: Format, length: int, dtype: torch.dtype) -> torch.Tensor:
    out = data.new_empty(len(data), length, dtype=dtype)
    for tile in row_tiles(len(data), length, data.device):
        out[tile] = cast.dequantize(data[tile], scale[tile], fmt, dtype)[:, :length]
    return out


def linear(
    x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, fmt: Format
) -> torch.Tensor:
    (m, k), n = x.shape, len(data)
    out = x.new_empty(m, n)
    # CPUs have no 16-bit product, or one that flushes subnormals.
    wide = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_cpu else x
    for tile in row_tiles(n, k, x.device, at_least=min(m, _BLAS_ROWS)):
        weight = cast.dequantize(data[tile], scale[tile], fmt, x.dtype)[:, :k].to(wide.dtype)
        out[:, tile] = torch.nn.functional.linear(wide, weight, None if bias is None else bias[tile].to(wide.dtype))
    return out
