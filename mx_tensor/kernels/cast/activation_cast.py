"""Prepares the input of a matmul in one pass. It may rotate it, cast it to MX and back, and put it in operand order."""

import functools

import torch
import triton
import triton.language as tl

from ...numerics.e8m0 import exponent_carry
from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ..common import blocks
from ..common.hadamard import rotate
from ..common.launch import Launch
from ..common.permute import deal_to_threads, pair_up
from ..common.primitives import let_next_kernel_start, wait_for_inputs

_COLUMNS = 4096
# With up to this many programs, the time is that of one thread's instructions. Narrower tiles make up for a rotation's.
_FEW_PROGRAMS, _NARROW_COLUMNS = 8, 1024


@triton.jit(do_not_specialize=["rows", "tensor_scale_stride", "hurry"])
def _activation_cast(
    X: tl.tensor,
    TENSOR_SCALE: tl.tensor,
    OUT: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    out_length: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    tensor_scale_stride: tl.tensor,
    hurry: tl.tensor,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
    BLOCK: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
    RUN: tl.constexpr,
    HADAMARD: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cast((out_length - 1) // COLUMNS + 1, tl.int32)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wait_for_inputs()
    if hurry != 0:
        let_next_kernel_start()  # Not before the wait: `gemm_sm90` reads its weights as soon as it starts.
    x = tl.load(X + row * row_stride + column * column_stride, (row < rows) & (column < length), 0.0)
    x = rotate(x, HADAMARD)
    if FMT is not None:
        tensor_scale = None if TENSOR_SCALE is None else tl.load(TENSOR_SCALE + row * tensor_scale_stride)
        x = blocks.round_trip(x.reshape(1, COLUMNS // BLOCK, BLOCK), FMT, CARRY, tensor_scale).reshape(1, COLUMNS)
    if WEIGHT_BITS is not None:
        x = deal_to_threads(pair_up(x, WEIGHT_BITS), RUN, 2)
    tl.store(OUT + row * out_length + column, x, column < out_length)


def program_count(rows: int, length: int, columns: int = _COLUMNS) -> int:
    return rows * triton.cdiv(length, columns)


@functools.lru_cache(maxsize=1024)
def plan(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int],
    out_shape: tuple[int, int],
    strides: tuple[int, ...],
    fmt: Format | None,
    rounding: Rounding,
    block_size: int,
    weight_bits: int | None = None,
    run: int | None = None,
    hurry: bool = True,
    tensor_scale_stride: int = 0,
    *,
    hadamard: int | None,
) -> Launch:
    """Takes a matrix, its tensor scales or None, and its contiguous copy, which zeros pad to `out_shape`.

    With `weight_bits`, its columns are in the order in which wgmma gets such weights, of which a thread holds a `run`.
    With `hurry`, the next kernel starts while this one runs.
    """
    is_narrow = hadamard is not None and program_count(*out_shape) <= _FEW_PROGRAMS
    columns, warps = (_NARROW_COLUMNS, 4) if is_narrow else (_COLUMNS, 8)
    return Launch(
        _activation_cast,
        (program_count(*out_shape, columns),),
        device,
        rows=shape[0],
        length=shape[1],
        out_length=out_shape[1],
        row_stride=strides[0],
        column_stride=strides[1],
        tensor_scale_stride=tensor_scale_stride,
        hurry=int(hurry),
        FMT=fmt,
        CARRY=0 if fmt is None else exponent_carry(fmt, rounding),
        BLOCK=block_size,
        WEIGHT_BITS=weight_bits,
        RUN=run,
        HADAMARD=hadamard,
        COLUMNS=columns,
        num_warps=warps,
        launch_pdl=True,
    )


def cast(
    x: torch.Tensor,
    fmt: Format | None,
    rounding: Rounding,
    block_size: int,
    pad_to: int = 1,
    tensor_scale: torch.Tensor | None = None,
    *,
    hadamard: int | None,
) -> torch.Tensor:
    """A copy of the matrix `x`, rotated and through `fmt` if asked. Zeros pad its rows to a multiple of `pad_to`."""
    rows, length = x.shape
    padded = length + -length % pad_to
    out = x.new_empty((rows, padded))
    # The same arguments as `gemv_mma.shortcut` gives, so that the two find one Launch.
    own = {} if tensor_scale is None else {"tensor_scale_stride": tensor_scale.stride(0)}
    shapes = (rows, length), (rows, padded)
    launch = plan(x.device, x.dtype, *shapes, x.stride(), fmt, rounding, block_size, **own, hadamard=hadamard)
    launch(x, tensor_scale, out)
    return out if padded == length else out[:, :length]
