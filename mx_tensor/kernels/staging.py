"""Prepares the input of a product in one pass: casts it to MX and back, puts it in operand order, or both."""

import functools

import torch
import triton
import triton.language as tl

from ..numerics.formats import Format
from ..numerics.rounding import Rounding
from ..numerics.scales import exponent_carry
from . import blocks
from .launch import Launch
from .pairs import deal_to_threads, pair_up
from .primitives import let_next_kernel_start, wait_for_inputs

WGMMA_WIDTH = tl.constexpr(2)
COLUMNS = tl.constexpr(1024)
_ORDER_SPAN = 256  # four runs of the longest kind


@triton.jit
def _stage(
    X: tl.tensor,
    OUT: tl.tensor,
    length: tl.tensor,
    out_length: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FMT: tl.constexpr,
    CARRY: tl.constexpr,
    BLOCK: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
) -> None:
    let_next_kernel_start()
    across = tl.cast((out_length - 1) // COLUMNS + 1, tl.int32)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wait_for_inputs()
    x = tl.load(X + row * row_stride + column * column_stride, column < length, 0.0)
    if FMT is not None:
        x = blocks.round_trip(x.reshape(1, COLUMNS // BLOCK, BLOCK), FMT, CARRY).reshape(1, COLUMNS)
    if WEIGHT_BITS is not None:
        x = deal_to_threads(pair_up(x, WEIGHT_BITS), WEIGHT_BITS, WGMMA_WIDTH)
    tl.store(OUT + row * out_length + column, x, column < out_length)


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    shape: torch.Size,
    stride: tuple[int, int],
    fmt: Format | None,
    rounding: Rounding,
    block_size: int,
    weight_bits: int | None,
) -> tuple[Launch, tuple[int, int]]:
    rows, length = shape
    out_length = length if weight_bits is None else length + -length % _ORDER_SPAN
    launch = Launch(
        _stage,
        (rows * triton.cdiv(out_length, COLUMNS.value),),
        device,
        length=length,
        out_length=out_length,
        row_stride=stride[0],
        column_stride=stride[1],
        FMT=fmt,
        CARRY=0 if fmt is None else exponent_carry(fmt, rounding),
        BLOCK=block_size,
        WEIGHT_BITS=weight_bits,
        num_warps=2,
        launch_pdl=True,
    )
    return launch, (rows, out_length)


def stage(
    x: torch.Tensor, fmt: Format | None, rounding: Rounding, block_size: int, weight_bits: int | None = None
) -> torch.Tensor:
    """A contiguous copy of the matrix `x`, through `fmt` if that is given.

    With `weight_bits`, its rows are padded with zeros and put in the order in which wgmma gets such weights.
    """
    launch, shape = _plan(x.device, x.dtype, x.shape, x.stride(), fmt, rounding, block_size, weight_bits)
    out = x.new_empty(shape)
    launch(x, out)
    return out
