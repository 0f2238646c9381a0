"""Grouped products for any GPU, in plain Triton: along the blocks as in `portable`, and across them for backward."""

import functools

import torch
import triton
import triton.language as tl

from ...numerics.formats import Format
from ..common import blocks
from ..common.heuristics import grouped_portable_tiles
from ..common.launch import Launch, with_rows_aligned
from ..common.packing import load_blocks
from ..common.primitives import dot, narrow
from . import groups
from .portable import checked_product


@triton.jit
def _across_blocks(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    weight: tl.tuple,
    first: tl.tensor,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """The input's rows times WIDTH of the weight's columns, from `first`."""
    data, scale, data_stride, scale_stride, N, K = weight
    total = tl.zeros((x_rows.shape[0], WIDTH), tl.float32)
    for start in range(0, N, STEP):
        n = (start + tl.arange(0, STEP)).to(tl.int64)
        x = tl.load(x_rows + n[None, :], x_mask & (n[None, :] < N), 0.0)
        data_rows, scale_rows = data + n[:, None] * data_stride, scale + n[:, None] * scale_stride
        elements, scales = load_blocks(data_rows, scale_rows, n[:, None] < N, first, K, WIDTH, FMT, BLOCK, True)
        total = dot(x, blocks.apply_scales(elements, scales, FMT, x.dtype).reshape(STEP, WIDTH), total)
    return total


@triton.jit(do_not_specialize=["M", "experts"])
def _grouped_portable(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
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
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    width = K if ACROSS_BLOCKS else N
    expert, first_m, end, tile = groups.locate(OFFSETS, tl.arange(0, SLOTS), experts, M, tl.cdiv(width, WIDTH), TILE_M)
    m, column = first_m.to(tl.int64) + tl.arange(0, TILE_M)[:, None], tile * WIDTH + tl.arange(0, WIDTH)
    data, scale = DATA + expert.to(tl.int64) * N * data_stride, SCALE + expert.to(tl.int64) * N * scale_stride
    total = tl.zeros((TILE_M, WIDTH), tl.float32)
    if (first_m < end) & (expert < experts):
        if ACROSS_BLOCKS:
            weight = data, scale, data_stride, scale_stride, N, K
            total = _across_blocks(X + m * x_stride, m < end, weight, tile * WIDTH, FMT, BLOCK, WIDTH, STEP)
        else:
            row = tl.minimum(column, N - 1).to(tl.int64)[:, None]
            sources = X + m * x_stride, m < end, data + row * data_stride, scale + row * scale_stride, K
            total = checked_product(sources, (0, tl.cdiv(K, STEP)), FMT, BLOCK, STEP)
    tl.store(Y + m * width + column[None, :], narrow(total, Y.dtype.element_ty), (m < end) & (column[None, :] < width))


@functools.lru_cache(maxsize=4096)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    has_offsets: bool,
    sizes: tuple[int, int, int, int],
    strides: tuple[int, int, int],
    settings: tuple[Format, int, bool],
) -> Launch:
    (experts, m, n, k), (fmt, block_size, across_blocks) = sizes, settings
    tiles = grouped_portable_tiles(experts, m, across_blocks)
    return Launch(
        _grouped_portable,
        (groups.most_row_tiles(m, experts, tiles.m, has_offsets) * triton.cdiv(k if across_blocks else n, tiles.n),),
        device,
        M=m,
        N=n,
        K=k,
        experts=experts,
        x_stride=strides[0],
        data_stride=strides[1],
        scale_stride=strides[2],
        SLOTS=groups.group_slots(experts if has_offsets else 1),
        FMT=fmt,
        BLOCK=block_size,
        ACROSS_BLOCKS=across_blocks,
        TILE_M=tiles.m,
        WIDTH=tiles.n,
        STEP=tiles.k,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


def multiply(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    offsets: torch.Tensor | None,
    k: int,
    fmt: Format,
    block_size: int,
    across_blocks: bool,
) -> torch.Tensor:
    """For 16-bit inputs, and experts of [N, k]. The sum runs over k, or over N if `across_blocks`."""
    (experts, n, _), m = data.shape, len(x)
    x, data, scale = (
        with_rows_aligned(x),
        with_rows_aligned(data.flatten(0, 1), 4),
        with_rows_aligned(scale.flatten(0, 1)),
    )
    strides, settings = (x.stride(0), data.stride(0), scale.stride(0)), (fmt, block_size, across_blocks)
    out = x.new_empty((m, k if across_blocks else n))
    _plan(x.device, x.dtype, offsets is not None, (experts, m, n, k), strides, settings)(x, data, scale, offsets, out)
    return out
