"""Grouped matmuls for any GPU, in plain Triton: along the blocks as in `portable`, and across them for backward."""

import functools

import torch
import triton
import triton.language as tl

from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ..common import blocks
from ..common.arguments import aligned_parts, with_rows_aligned
from ..common.heuristics import grouped_portable_tiles
from ..common.launch import Launch
from ..common.packing import load_blocks
from ..common.primitives import dot, narrow
from . import groups
from .portable import bind, checked_matmul


@triton.jit
def _across_blocks(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    weight: tl.tuple,
    first: tl.tensor,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """The input's rows times TILE_N of the weight's columns, from `first`."""
    data, scale, TENSOR_SCALE, first_row, data_stride, scale_stride, N, K = weight
    total = tl.zeros((x_rows.shape[0], TILE_N), tl.float32)
    for start in range(0, N, TILE_K):
        n = (start + tl.arange(0, TILE_K)).to(tl.int64)
        x = tl.load(x_rows + n[None, :], x_mask & (n[None, :] < N), 0.0)
        data_rows, scale_rows = data + n[:, None] * data_stride, scale + n[:, None] * scale_stride
        elements, scales = load_blocks(data_rows, scale_rows, n[:, None] < N, first, K, TILE_N, FMT, BLOCK, True)
        tensor_scale = None if TENSOR_SCALE is None else tl.load(TENSOR_SCALE + first_row + n, n < N, 0.0)[:, None]
        values = blocks.apply_scales(elements, scales, FMT, x.dtype, tensor_scale)
        total = dot(x, values.reshape(TILE_K, TILE_N), total)
    return total


@triton.jit(do_not_specialize=["M", "experts"])
def _grouped_portable(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    TENSOR_SCALE: tl.tensor,
    OFFSETS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    experts: tl.tensor,
    x_stride: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    SLOTS: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS_BLOCKS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    width = K if ACROSS_BLOCKS else N
    expert, first_m, end, tile = groups.locate(OFFSETS, tl.arange(0, SLOTS), experts, M, tl.cdiv(width, TILE_N), TILE_M)
    m, column = first_m.to(tl.int64) + tl.arange(0, TILE_M)[:, None], tile * TILE_N + tl.arange(0, TILE_N)
    first_row = expert.to(tl.int64) * N
    data, scale = DATA + first_row * data_stride, SCALE + first_row * scale_stride
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    if (first_m < end) & (expert < experts):
        if ACROSS_BLOCKS:
            weight = data, scale, TENSOR_SCALE, first_row, data_stride, scale_stride, N, K
            total = _across_blocks(X + m * x_stride, m < end, weight, tile * TILE_N, FMT, BLOCK, TILE_N, TILE_K)
        else:
            row = tl.minimum(column, N - 1).to(tl.int64)[:, None]
            data_rows, scale_rows = data + row * data_stride, scale + row * scale_stride
            sources = X + m * x_stride, m < end, data_rows, scale_rows, TENSOR_SCALE, first_row + row, K
            total = checked_matmul(sources, (0, tl.cdiv(K, TILE_K)), FMT, BLOCK, TILE_K)
    tl.store(Y + m * width + column[None, :], narrow(total, Y.dtype.element_ty), (m < end) & (column[None, :] < width))


@functools.lru_cache(maxsize=4096)
def _plan(
    device: torch.device, matmul: Matmul, experts: int, has_offsets: bool, across_blocks: bool, *strides: int
) -> Launch:
    m, n, k = matmul[:3]
    tiles = grouped_portable_tiles(experts, m, across_blocks)
    grid = (groups.most_row_tiles(m, experts, tiles.m, has_offsets) * triton.cdiv(k if across_blocks else n, tiles.n),)
    slots, bound = groups.group_slots(experts if has_offsets else 1), bind(tiles, matmul, strides)
    return Launch(_grouped_portable, grid, device, experts=experts, SLOTS=slots, ACROSS_BLOCKS=across_blocks, **bound)


def multiply(
    x: torch.Tensor, weight: Parts, offsets: torch.Tensor | None, matmul: Matmul, across_blocks: bool
) -> torch.Tensor:
    """For 16-bit inputs, and experts of [n, k]. The sum runs over k, or over n if `across_blocks`."""
    x, parts = with_rows_aligned(x), aligned_parts(weight.map(lambda part: part.flatten(0, 1)), 4)
    strides, out = (
        (t.stride(0) for t in (x, *parts.blocks)),
        x.new_empty(len(x), matmul.k if across_blocks else matmul.n),
    )
    launch = _plan(x.device, matmul, len(weight.data), offsets is not None, across_blocks, *strides)
    launch(x, *parts.for_kernel, offsets, out)
    return out
