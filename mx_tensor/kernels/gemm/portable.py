"""The fused matmul for any GPU: loads bytes, widens them by arithmetic, and multiplies in 16 bits.

It has no assembly and uses no fp8 type, so it cannot matter whether a GPU's own fp8 is the OCP kind, the fnuz kind or
missing.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ..common import blocks
from ..common.arguments import aligned_parts, with_rows_aligned
from ..common.heuristics import Tiles, portable_tiles, program_count
from ..common.launch import Launch, sm_count
from ..common.packing import load_blocks, load_codes
from ..common.primitives import as_bits, as_float, narrow, plain_dot, widen
from . import split_k


@triton.jit
def _fast_values(
    data_rows: tl.tensor,
    scale_rows: tl.tensor,
    start: tl.tensor,
    K: tl.tensor,
    COUNT: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of blocks in float32, each value exact or else not finite; and which blocks have an Inf or NaN code."""
    count, block = tl.cdiv(K, BLOCK), start // BLOCK + tl.arange(0, COUNT // BLOCK)[None, :]
    scale = tl.load(scale_rows + block, block < count, 0).to(tl.int32)
    codes = load_codes(data_rows, True, start, count * BLOCK, COUNT, FMT.bits).to(tl.int32)
    codes = codes.reshape(data_rows.shape[0], COUNT // BLOCK, BLOCK)
    special = tl.zeros(scale.shape, tl.int1)
    if FMT.has_tensor_scale:
        # Without that scale, which is left for the total, 16 bits hold each value.
        return blocks.decode(codes, FMT) * blocks.e4m3_scale_values(scale)[:, :, None], special
    elif FMT.is_integer:
        return blocks.decode(codes, FMT) * blocks.scale_values(scale)[:, :, None], special
    else:
        # The fields line up with a float32's. A large scale could not hold the missing bias as well.
        FIELDS: tl.constexpr = ((1 << (FMT.bits - 1)) - 1) << (23 - FMT.mantissa_bits)
        unbiased = as_float((codes << (32 - FMT.bits) >> (9 - FMT.bits + FMT.mantissa_bits)) & (FIELDS - 2**31))
        if FMT.bits == 8:
            special = tl.max(tl.abs(unbiased), 2) > FMT.largest * 2.0 ** (-126 - FMT.emin)
        return unbiased * 2.0 ** (126 + FMT.emin) * blocks.scale_values(scale)[:, :, None], special


@triton.jit
def _multiply(
    sources: tl.tuple,
    steps: tl.tuple,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_K: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the matmul, and whether it can be trusted if not EXACT."""
    x_rows, x_mask, data_rows, scale_rows, TENSOR_SCALE, row, K = sources
    tensor_scale = None if TENSOR_SCALE is None else tl.load(TENSOR_SCALE + row)
    dtype: tl.constexpr = x_rows.dtype.element_ty
    total = tl.zeros((x_rows.shape[0], data_rows.shape[0]), tl.float32)
    # The exact loop takes short steps, so that it is not what decides how many registers the kernel needs.
    STEP: tl.constexpr = (BLOCK if BLOCK > 32 else 32) if EXACT else TILE_K
    seen = tl.zeros((data_rows.shape[0], STEP // BLOCK), tl.int1)
    for start in tl.range(steps[0] * TILE_K, steps[1] * TILE_K, STEP, num_stages=1 if EXACT else None):
        column = start + tl.arange(0, STEP)[None, :]
        x = tl.load(x_rows + column, x_mask & (column < K), 0.0)
        if EXACT:
            elements, scale = load_blocks(data_rows, scale_rows, True, start, K, STEP, FMT, BLOCK, PORTABLE=True)
            weights = blocks.apply_scales(elements, scale, FMT, dtype, tensor_scale)
        else:
            values, special = _fast_values(data_rows, scale_rows, start, K, STEP, FMT, BLOCK)
            weights, seen = narrow(values, dtype), seen | special
        total = plain_dot(x, weights.reshape(data_rows.shape[0], STEP).T, total)
    if FMT.has_tensor_scale and not EXACT:
        total *= blocks.multiplier(tensor_scale).T
    is_finite = tl.max(tl.max(as_bits(total) & 0x7FFFFFFF, 1), 0) < 0x7F800000
    return total, is_finite & (tl.max(tl.max(seen.to(tl.int32), 1), 0) == 0)


@triton.jit
def checked_matmul(
    sources: tl.tuple, steps: tl.tuple, FMT: tl.constexpr, BLOCK: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    total, is_trusted = _multiply(sources, steps, FMT, BLOCK, TILE_K, False)
    if not is_trusted:
        total, is_trusted = _multiply(sources, steps, FMT, BLOCK, TILE_K, True)
    return total


@triton.jit(do_not_specialize=["M", "N", "split"])
def _portable(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    TENSOR_SCALE: tl.tensor,
    BIAS: tl.tensor,
    PARTIALS: tl.tensor,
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
    k_slice, tile = tl.program_id(0) % split, tl.program_id(0) // split
    m = (tile % tl.cdiv(M, TILE_M)).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)[:, None]
    n = (tile // tl.cdiv(M, TILE_M)).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    row, steps = tl.minimum(n, N - 1)[:, None], tl.cdiv(K, TILE_K)
    sources = X + m * x_stride, m < M, DATA + row * data_stride, SCALE + row * scale_stride, TENSOR_SCALE, row, K
    share = k_slice * steps // split, (k_slice + 1) * steps // split

    total = checked_matmul(sources, share, FMT, BLOCK, TILE_K)
    if BIAS is not None:
        total += widen(tl.load(BIAS + n, (n < N) & (k_slice == 0), 0.0))[None, :]
    place, is_real = m * N + n[None, :], (m < M) & (n[None, :] < N)
    if split == 1:
        tl.store(Y + place, narrow(total, dtype), is_real)
    else:
        tl.store(PARTIALS.to(tl.pointer_type(tl.float32)) + k_slice.to(tl.int64) * M * N + place, total, is_real)


def bind(tiles: Tiles, matmul: Matmul, strides: tuple[int, ...]) -> dict[str, Any]:
    """The arguments of a kernel around `checked_matmul`."""
    names = "M", "N", "K", "x_stride", "data_stride", "scale_stride", "FMT", "BLOCK", "TILE_M", "TILE_N", "TILE_K"
    values = *matmul[:3], *strides, matmul.settings.weight, matmul.settings.block_size, *tiles[:3]
    return dict(zip(names, values, strict=True), num_warps=tiles.warps, num_stages=tiles.stages)


@functools.lru_cache(maxsize=4096)
def _plan(device: torch.device, matmul: Matmul, strides: tuple[int, int, int]) -> tuple[Launch, Launch | None, int]:
    m, n, k = matmul[:3]
    tiles = portable_tiles(m, n, k, sm_count(device))
    multiply = Launch(
        _portable, (program_count(tiles, m, n),), device, split=tiles.split, **bind(tiles, matmul, strides)
    )
    return multiply, split_k.plan(device, 0, (m, n), tiles.split) if tiles.split > 1 else None, tiles.split


def linear(x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, matmul: Matmul) -> torch.Tensor:
    """For 16-bit inputs. It casts none."""
    x, weight, out = with_rows_aligned(x), aligned_parts(weight, 4), x.new_empty(matmul[:2])
    multiply, reduce, split = _plan(x.device, matmul, (x.stride(0), weight.data.stride(0), weight.scale.stride(0)))
    scratch = out if reduce is None else x.new_empty(2 * split * out.numel())
    multiply(x, *weight.for_kernel, bias, scratch, out)
    if reduce is not None:
        reduce(scratch, out)
    return out
