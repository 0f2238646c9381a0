"""The fused product for any GPU: loads bytes, widens them by arithmetic, and multiplies in 16 bits.

It has no assembly and uses no fp8 type, so it cannot matter whether a GPU's own fp8 is the OCP kind, the fnuz kind or
missing.
"""

import functools

import torch
import triton
import triton.language as tl

from ..numerics.formats import Format
from . import blocks, parts
from .launch import Launch, processors, with_rows_aligned
from .packing import load_blocks
from .primitives import narrow, plain_dot, widen
from .tiles import portable_tiles, program_count


@triton.jit(do_not_specialize=["M", "N", "split"])
def _portable(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    BIAS: tl.tensor,
    PARTS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    split: tl.tensor,
    x_stride: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    dtype: tl.constexpr = X.dtype.element_ty
    part, tile = tl.program_id(0) % split, tl.program_id(0) // split
    m = (tile % tl.cdiv(M, TILE_M)).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)[:, None]
    n = (tile // tl.cdiv(M, TILE_M)).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    row, steps = tl.minimum(n, N - 1)[:, None], tl.cdiv(K, TILE_K)
    data_rows, scale_rows = DATA + row * data_stride, SCALE + row * scale_stride

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(part * steps // split, (part + 1) * steps // split):
        column = step * TILE_K + tl.arange(0, TILE_K)[None, :]
        x = tl.load(X + m * x_stride + column, (m < M) & (column < K), 0.0)
        elements, scale = load_blocks(data_rows, scale_rows, True, step * TILE_K, K, TILE_K, FMT, BLOCK, PORTABLE=True)
        # The weights go on the right: on the left, they would meet the race that `primitives.dot` describes.
        total = plain_dot(x, blocks.apply_scales(elements, scale, FMT, dtype).reshape(TILE_N, TILE_K).T, total)

    if BIAS is not None:
        total += widen(tl.load(BIAS + n, (n < N) & (part == 0), 0.0))[None, :]
    place, is_real = m * N + n[None, :], (m < M) & (n[None, :] < N)
    if split == 1:
        tl.store(Y + place, narrow(total, dtype), is_real)
    else:
        tl.store(PARTS.to(tl.pointer_type(tl.float32)) + part.to(tl.int64) * M * N + place, total, is_real)


@functools.lru_cache(maxsize=4096)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    has_bias: bool,
    sizes: tuple[int, int, int],
    strides: tuple[int, int, int],
    fmt: Format,
    block_size: int,
) -> tuple[Launch, Launch | None, int]:
    m, n, k = sizes
    tiles = portable_tiles(m, n, k, processors(device))
    multiply = Launch(
        _portable,
        (program_count(tiles, m, n),),
        device,
        M=m,
        N=n,
        K=k,
        split=tiles.split,
        x_stride=strides[0],
        data_stride=strides[1],
        scale_stride=strides[2],
        FMT=fmt,
        BLOCK=block_size,
        TILE_M=tiles.m,
        TILE_N=tiles.n,
        TILE_K=tiles.k,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return multiply, parts.plan(device, 0, m * n, tiles.split) if tiles.split > 1 else None, tiles.split


def linear(
    x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, fmt: Format, block_size: int
) -> torch.Tensor:
    """For 16-bit inputs."""
    x, data, scale = with_rows_aligned(x), with_rows_aligned(data, 4), with_rows_aligned(scale)
    bias = None if bias is None else bias.contiguous()
    (m, k), n, strides = x.shape, data.shape[0], (x.stride(0), data.stride(0), scale.stride(0))
    multiply, add_parts, split = _plan(x.device, x.dtype, bias is not None, (m, n, k), strides, fmt, block_size)
    out = x.new_empty((m, n))
    scratch = out if add_parts is None else x.new_empty(2 * split * m * n)
    multiply(x, data, scale, bias, scratch, out)
    if add_parts is not None:
        add_parts(scratch, out)
    return out
