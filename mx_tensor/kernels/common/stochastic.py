"""Stochastic rounding, as device functions: twins of those in mx_tensor.numerics.stochastic."""

import triton
import triton.language as tl

from ...numerics import stochastic
from .primitives import INTERPRETED, as_bits, as_float

FIRST_MULTIPLIER = tl.constexpr(stochastic.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(stochastic.SECOND_MULTIPLIER)
COLUMN_STEP = tl.constexpr(stochastic.COLUMN_STEP)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * FIRST_MULTIPLIER
    return (words ^ (words >> 13)) * SECOND_MULTIPLIER


@triton.jit
def uniform(
    SEED: tl.tensor,
    first_row: tl.tensor,
    start: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """For a tile of blocks whose first column is `start`."""
    seed = tl.load(SEED)
    row = first_row + tl.arange(0, ROWS)[:, None, None]
    column = start + BLOCK * tl.arange(0, BLOCKS)[None, :, None] + tl.arange(0, BLOCK)[None, None, :]
    key = _mix(_mix((row ^ seed).to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    words = _mix(key + column.to(tl.uint32) * COLUMN_STEP)
    return as_float((words >> 9) | 0x3F800000) - (1 - 2.0**-24)


@triton.jit
def round_at_random(values: tl.tensor, noise: tl.tensor, FMT: tl.constexpr, least_step: tl.tensor = None) -> tl.tensor:
    """With `least_step`, a power of two, only its multiples come out."""
    if INTERPRETED:
        magnitude = tl.where(tl.abs(values) < FMT.largest, tl.abs(values), FMT.largest)
    else:
        magnitude = tl.minimum(tl.abs(values), FMT.largest)
    step = tl.maximum(as_float(as_bits(magnitude) & 0x7F800000), 2.0**FMT.emin) * (1 / (1 << FMT.mantissa_bits))
    if least_step is not None:
        step = tl.maximum(step, least_step)
    steps = magnitude * as_float((254 << 23) - as_bits(step))
    whole = tl.floor(steps)
    rounded = tl.where(steps - whole > noise, whole + 1, whole) * step
    return as_float(as_bits(rounded) | (as_bits(values) >> 31 << 31))
