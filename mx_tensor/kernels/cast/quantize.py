"""The cast and its inverse, each in a single pass. Offsets are 64-bit."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ...numerics.e8m0 import exponent_carry
from ...numerics.formats import Format
from ...numerics.parts import Parts, block_size_of, empty_parts
from ...numerics.rounding import Rounding
from ...numerics.tensor_scale import LEAST
from ..common import blocks
from ..common.arguments import aligned_parts
from ..common.hadamard import rotate
from ..common.launch import Launch
from ..common.packing import load_blocks, store_codes
from ..common.primitives import as_bits, as_float, let_next_kernel_start, narrow, wait_for_inputs, widen
from ..common.stochastic import uniform

_LEAST = tl.constexpr(LEAST)


@triton.jit
def _tile(rows: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's matrix in the batch, its first row and its first column."""
    program = tl.program_id(0)
    across, down = tl.cast((length - 1) // COLUMNS + 1, tl.int32), tl.cast((rows - 1) // ROWS + 1, tl.int32)
    row = (program // across % down).to(tl.int64) * ROWS
    return (program // across // down).to(tl.int64), row, (program % across).to(tl.int64) * COLUMNS


@triton.jit
def _row_scales(
    X: tl.tensor,
    OUT: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TOP: tl.constexpr,
    HADAMARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, first_row, _ = _tile(rows, 1, ROWS, COLUMNS)
    row = first_row + tl.arange(0, ROWS)
    starts, peaks = X + batch * batch_stride + row[:, None] * row_stride, tl.zeros((ROWS, COLUMNS), tl.int32)
    wait_for_inputs()
    let_next_kernel_start()
    for start in range(0, length, COLUMNS):
        column = (start + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
        x = tl.load(starts + column * column_stride, (row[:, None] < rows) & (column < length), 0.0)
        magnitude = as_bits(widen(rotate(x, HADAMARD))) & 0x7FFFFFFF
        peaks = tl.maximum(peaks, tl.where(magnitude < 0x7F800000, magnitude, 0))
    scale = tl.div_rn(as_float(tl.max(peaks, 1)), tl.full((ROWS,), TOP, tl.float32))
    tl.store(OUT + batch * rows + row, tl.maximum(scale, _LEAST), row < rows)


@triton.jit
def _quantize(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    SEED: tl.tensor,
    TENSOR_SCALE: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DOWN_COLUMNS: tl.constexpr,
    data_stride: tl.tensor,
    HADAMARD: tl.constexpr,
) -> None:
    batch, first_row, start = _tile(rows, length, ROWS, COLUMNS)
    row = first_row + tl.arange(0, ROWS)[:, None]
    matrix = X + batch * batch_stride + start * column_stride
    columns_left = tl.minimum(length - start, COLUMNS).to(tl.int32)
    if DOWN_COLUMNS:
        # In this shape, and two rows at a time, each thread loads whole blocks and finds their peaks alone.
        across = tl.max_contiguous(first_row + tl.arange(0, ROWS), 2)[None, None, :]
        column = tl.arange(0, BLOCK)[:, None, None] + BLOCK * tl.arange(0, COLUMNS // BLOCK)[None, :, None]
        pointers = matrix + across + column.to(tl.int64) * column_stride
        x = tl.load(pointers, (across < rows) & (column < columns_left), 0.0).permute(2, 1, 0)
    else:
        column = tl.arange(0, COLUMNS)[None, :]
        pointers = matrix + row * row_stride + column.to(tl.int64) * column_stride
        x = tl.load(pointers, (row < rows) & (column < columns_left), 0.0).reshape(ROWS, COLUMNS // BLOCK, BLOCK)
    noise = None if SEED is None else uniform(SEED, batch * rows + first_row, start, ROWS, COLUMNS // BLOCK, BLOCK)
    out_row, count = batch * rows + row, (length - 1) // BLOCK + 1
    tensor_scale = None if TENSOR_SCALE is None else tl.load(TENSOR_SCALE + out_row, row < rows, 1.0)
    codes, scale = blocks.quantize(rotate(x, HADAMARD), FMT, CARRY, noise, tensor_scale)
    store_codes(
        DATA + out_row * data_stride,
        row < rows,
        start,
        tl.cast(count, tl.int64) * BLOCK,
        codes.reshape(ROWS, COLUMNS),
        FMT.bits,
    )
    block = start // BLOCK + tl.arange(0, COLUMNS // BLOCK)[None, :]
    tl.store(SCALE + out_row * count + block, scale.to(tl.uint8), (row < rows) & (block < count))


@triton.jit
def _dequantize(
    DATA: tl.tensor,
    SCALE: tl.tensor,
    TENSOR_SCALE: tl.tensor,
    OUT: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> None:
    length = tl.cast(length, tl.int64)  # Rounded up to whole blocks, it may no longer fit 32 bits.
    _, first_row, start = _tile(rows, length, ROWS, COLUMNS)
    row = first_row + tl.arange(0, ROWS)[:, None]
    tensor_scale = None if TENSOR_SCALE is None else tl.load(TENSOR_SCALE + row, row < rows, 1.0)
    elements, scale = load_blocks(
        DATA + row * data_stride, SCALE + row * scale_stride, row < rows, start, length, COLUMNS, FMT, BLOCK
    )
    if HADAMARD is None:
        values = blocks.apply_scales(elements, scale, FMT, OUT.dtype.element_ty, tensor_scale)
    else:
        values = rotate(blocks.apply_scales(elements, scale, FMT, tl.float32, tensor_scale), HADAMARD)
        values = narrow(blocks.saturated(values, OUT.dtype.element_ty), OUT.dtype.element_ty)
    values = values.reshape(ROWS, COLUMNS)
    column = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(OUT + row * length + column, values, (row < rows) & (column < length))


def _tile_shape(length: int, grain: int, down_columns: bool | None) -> tuple[int, int]:
    """Rows and columns of a program's tile: long in the direction in which the dense tensor is contiguous.

    `down_columns` is None for dequantize, which is faster with half the tile.
    """
    if down_columns is None and length > 1024:
        return (2, 2048) if -length % 2048 <= length // 8 else (4, 1024)
    if down_columns:
        return (256, 64) if grain <= 64 else (128, 128)
    return (32, 128) if length <= 1024 else (8, 1024)


@functools.lru_cache(maxsize=1024)
def _plan(
    kernel: object, device: torch.device, variant: object, batch: int, rows: int, length: int, **bound: Any
) -> Launch:
    """`variant` tells apart the calls whose tensors have other types."""
    height, width = _tile_shape(length, max(bound["BLOCK"], bound["HADAMARD"] or 0), bound.get("DOWN_COLUMNS"))
    grid = (batch * triton.cdiv(rows, height) * triton.cdiv(length, width),)
    return Launch(kernel, grid, device, rows=rows, length=length, ROWS=height, COLUMNS=width, **bound)


def row_scales(x: torch.Tensor, fmt: Format, hadamard: int | None = None) -> torch.Tensor:
    """The tensor scale that each row would have alone."""
    out, x = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32), _as_batch_of_matrices(x)
    _plan_row_scales(x.device, x.dtype, x.shape, x.stride(), fmt, hadamard)(x, out)
    return out


@functools.lru_cache(maxsize=1024)
def _plan_row_scales(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    fmt: Format,
    hadamard: int | None,
) -> Launch:
    batch, rows, length = shape
    height, width = (32, 128) if length <= 1024 or strides[2] != 1 else (1, 4096)
    bound = dict(zip(("batch_stride", "row_stride", "column_stride"), strides, strict=True), rows=rows, length=length)
    top, grid = fmt.largest * fmt.scale_type.largest, (batch * triton.cdiv(rows, height),)
    constants = {"TOP": top, "HADAMARD": hadamard, "ROWS": height, "COLUMNS": width}
    return Launch(_row_scales, grid, device, **bound, **constants, launch_pdl=True)


def quantize(
    x: torch.Tensor,
    fmt: Format,
    rounding: Rounding,
    block_size: int,
    seed: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
    hadamard: int | None = None,
) -> Parts:
    """Casts `x` along its last axis, to contiguous blocks. `tensor_scale` is contiguous, with one for each row."""
    parts = empty_parts(x, fmt, block_size)
    x = _as_batch_of_matrices(x)
    batch_stride, row_stride, column_stride = x.stride()
    launch = _plan(
        _quantize,
        x.device,
        (x.dtype, seed is None),
        *x.shape,
        batch_stride=batch_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        data_stride=parts.data.shape[-1],
        FMT=fmt,
        CARRY=exponent_carry(fmt, rounding),
        BLOCK=block_size,
        DOWN_COLUMNS=row_stride == 1 and column_stride != 1,
        HADAMARD=hadamard,
    )
    launch(x, *parts, seed, tensor_scale)
    return parts


def _as_batch_of_matrices(x: torch.Tensor) -> torch.Tensor:
    """A 3-d view of `x` with as many rows as its strides allow. Only if there is no such view is it copied."""
    for batch_dims in range(x.ndim):
        try:
            return x.view(x.shape[:batch_dims].numel(), -1, x.shape[-1])
        except RuntimeError:
            continue
    return x.reshape(1, -1, x.shape[-1])


def dequantize(parts: Parts, fmt: Format, length: int, dtype: torch.dtype, hadamard: int | None = None) -> torch.Tensor:
    """The first `length` values of each row of a packed matrix."""
    data, scale, tensor_scale = aligned_parts(parts, 4).for_kernel
    out = data.new_empty(data.shape[0], length, dtype=dtype)
    strides = data.stride(0), scale.stride(0)
    plan_dequantize(data.device, dtype, out.shape, strides, fmt, block_size_of(parts, fmt), hadamard)(
        data, scale, tensor_scale, out
    )
    return out


def plan_dequantize(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, int],
    fmt: Format,
    block: int,
    hadamard: int | None = None,
) -> Launch:
    """Takes `Parts.for_kernel`, with rows of data at multiples of 4 bytes, and the contiguous output of `shape`."""
    bound = {"data_stride": strides[0], "scale_stride": strides[1], "FMT": fmt, "BLOCK": block, "HADAMARD": hadamard}
    return _plan(_dequantize, device, dtype, 1, *shape, **bound)
