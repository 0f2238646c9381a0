"""Casts and the product in plain torch, a tile of rows at a time, so that temporaries stay small."""

import itertools
from collections.abc import Iterator

import torch

from ...numerics import cast
from ...numerics.formats import Format, block_size_of, stored_lengths
from ...numerics.rounding import Rounding
from . import cpu_decode

# A CPU tile stays in cache between passes. Elsewhere a tile must be large enough to hide its launches.
_CPU_TILE_ELEMENTS = 1 << 19
_GPU_TILE_ELEMENTS = 1 << 22
# BLAS needs this many rows of the weight at once to reach its speed on a long input.
_BLAS_ROWS = 256


def _tile_rows(length: int, device: torch.device) -> int:
    return max(1, (_CPU_TILE_ELEMENTS if device.type == "cpu" else _GPU_TILE_ELEMENTS) // max(length, 1))


def row_tiles(rows: int, length: int, device: torch.device) -> Iterator[slice]:
    step = _tile_rows(length, device)
    return (slice(start, start + step) for start in range(0, rows, step))


def quantize(
    x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int, seed: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, length = x.shape
    data, scale = (x.new_empty(rows, n, dtype=torch.uint8) for n in stored_lengths(length, fmt, block_size))
    for tile in row_tiles(rows, length, x.device):
        data[tile], scale[tile] = cast.quantize(x[tile], fmt, rounding, block_size, seed, tile.start)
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
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    wide, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    rows = max(_tile_rows(k, x.device), min(m, _BLAS_ROWS))
    if x.is_cpu and cpu_decode.is_ordinary(data, scale, fmt, x.dtype):
        wide = cpu_decode.reorder(wide, fmt, scale.shape[1], block_size_of(data, scale, fmt))
        weights = cpu_decode.tiles(data, scale, fmt, rows)
        if x.dtype == torch.float16:  # The other dtypes hold every normal value exactly.
            weights = (weight.half() for weight in weights)
    else:
        parts = zip(data.split(rows), scale.split(rows), strict=True)
        weights = (cast.dequantize(*part, fmt, x.dtype)[:, :k] for part in parts)
    biases = itertools.repeat(None) if bias is None else bias.split(rows)
    for weight, tile_bias, tile_out in zip(weights, biases, out.split(rows, 1), strict=False):
        tile_out.copy_(torch.nn.functional.linear(wide, weight.to(dtype), tile_bias))
    return out
