"""The twin of `numerics.nan`, in one pass over integers of any strides."""

import functools
import math

import torch
import triton
import triton.language as tl

from ...numerics.nan import NanTest
from ..common.launch import Launch

TILE = tl.constexpr(2048)


@triton.jit
def _find_nan(
    WORDS: tl.tensor,
    FOUND: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    MAGNITUDE: tl.constexpr,
    GAP: tl.constexpr,
    UNSIGNED: tl.constexpr,
    FLIP: tl.constexpr,
) -> None:
    """`sizes` and `strides` begin with the innermost axis."""
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    rest, pointers = index, WORDS
    for axis in tl.static_range(len(sizes) - 1):
        pointers += rest % sizes[axis] * strides[axis]
        rest //= sizes[axis]
    words = tl.load(pointers + rest * strides[len(sizes) - 1], index < count, 0).to(tl.int64) ^ FLIP
    sums = (words & MAGNITUDE) + GAP
    if UNSIGNED:
        sums &= words
    if tl.max(((sums & ~tl.full((), MAGNITUDE, tl.int64)) != 0).to(tl.int32)) != 0:
        tl.store(FOUND, True)


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], test: NanTest
) -> Launch:
    count = math.prod(shape)
    constants = {name.upper(): value for name, value in test._asdict().items()}
    grid = (triton.cdiv(count, TILE.value),)
    return Launch(
        _find_nan, grid, device, count=count, sizes=shape[::-1], strides=strides[::-1], **constants, num_warps=8
    )


def find(words: torch.Tensor, test: NanTest, found: torch.Tensor) -> None:
    """Sets `found` if there is a NaN in `words`, which has at least one dimension and is not empty."""
    _plan(words.device, words.dtype, tuple(words.shape), words.stride(), test)(words, found)
