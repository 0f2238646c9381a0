"""The product for tens to hundreds of input rows, on wgmma.

It computes the transpose, so that the weights are the left operand and reach the tensor cores from registers. Where
the tiles do not fill the GPU the summed axis is split too, and a second kernel adds the parts in a fixed order.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..numerics.formats import Format
from .exact import exact_product, is_finite
from .launch import Launch, processors, with_rows_aligned
from .pairs import decode_words
from .primitives import dot, let_next_kernel_start, narrow, wait_for_inputs, widen
from .staging import WGMMA_WIDTH
from .tiles import MAX_SPLIT, Tiles, many_rows_tiles

_SUM_TILE = 512


@triton.jit
def _load_scales(scale_rows: tl.tensor, step: tl.tensor, K: tl.constexpr, TILE_K: tl.constexpr) -> tl.tensor:
    block = step * (TILE_K // 32) + tl.arange(0, TILE_K // 32)[None, :]
    return tl.load(scale_rows + block, block < (K + 31) // 32, 0)


@triton.jit(do_not_specialize=["M", "split"])
def _many_rows(
    x_tiles: tl.tensor,
    word_tiles: tl.tensor,
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    PARTS: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    split: tl.tensor,
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    DATA_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    FMT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = X.dtype.element_ty
    STEPS: tl.constexpr = (K + TILE_K - 1) // TILE_K
    # Triton pipelines only loads of 8 aligned bytes a row or more. Smaller ones are made a step ahead by hand.
    AHEAD: tl.constexpr = TILE_K < 256 or SCALE_STRIDE % 4 != 0
    # Programs that read the same weights are neighbours, so that they find them in the cache.
    part, tile = tl.program_id(0) % split, tl.program_id(0) // split
    first_m, first_n = tile % tl.cdiv(M, TILE_M) * TILE_M, tile // tl.cdiv(M, TILE_M) * TILE_N
    first, end = part * STEPS // split, (part + 1) * STEPS // split
    m, n = first_m.to(tl.int64) + tl.arange(0, TILE_M), first_n.to(tl.int64) + tl.arange(0, TILE_N)
    weight_row = tl.minimum(n, N - 1)[:, None]
    scale_rows = SCALE + weight_row * SCALE_STRIDE
    wait_for_inputs()

    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    if AHEAD:
        next_scale = _load_scales(scale_rows, first, K, TILE_K)
    for step in range(first, end):
        if AHEAD:
            scale = next_scale
            next_scale = _load_scales(scale_rows, step + 1, K, TILE_K)
        else:
            scale = _load_scales(scale_rows, step, K, TILE_K)
        if FMT.bits == 6:
            words = word_tiles.load([first_n, step * (TILE_K // 64), 0]).reshape(TILE_N, TILE_K // 4)
        else:
            words = word_tiles.load([first_n, step * (TILE_K * FMT.bits // 32)])
        # A warp multiplies 16 rows, as two groups of 8, with four threads to a row.
        weights = decode_words(words, scale, FMT, dtype, WGMMA_WIDTH, (WARPS, 2, 8 * 4))
        total = dot(weights, x_tiles.load([first_m, step * TILE_K]).T, total)
    let_next_kernel_start()

    if not is_finite(total):
        x_rows, data_rows = X + m[:, None] * X_STRIDE, DATA + weight_row * DATA_STRIDE
        start, stop = first * TILE_K, tl.minimum(end * TILE_K, K)
        total = exact_product(
            x_rows, m[:, None] < M, data_rows, scale_rows, start, stop, K, FMT, 32, dtype, 32, 1, None, WGMMA_WIDTH
        )
    if BIAS is not None:
        total += tl.where(part == 0, widen(tl.load(BIAS + weight_row)), 0.0)
    mask = (m[None, :] < M) & (n[:, None] < N)
    if split == 1:
        tl.store(Y + m[None, :] * N + n[:, None], narrow(total, dtype), mask)
    else:
        tl.store(PARTS + (part * M + m[None, :]) * N + n[:, None], total, mask)


@triton.jit(do_not_specialize=["split"])
def _add_parts(
    PARTS: tl.tensor, Y: tl.tensor, size: tl.tensor, split: tl.tensor, MAX_SPLIT: tl.constexpr, TILE: tl.constexpr
) -> None:
    let_next_kernel_start()
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    wait_for_inputs()
    total = tl.load(PARTS + index, index < size)
    for part in tl.static_range(1, MAX_SPLIT):
        total += tl.load(PARTS + part * tl.cast(size, tl.int64) + index, (index < size) & (part < split), 0.0)
    tl.store(Y + index, narrow(total, Y.dtype.element_ty), index < size)


@functools.lru_cache(maxsize=4096)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    has_bias: bool,
    m: int,
    n: int,
    k: int,
    strides: tuple[int, int, int],
    fmt: Format,
) -> tuple[Tiles, Launch, Launch]:
    tiles = many_rows_tiles(m, n, k, fmt.bits, processors(device))
    multiply = Launch(
        _many_rows,
        (triton.cdiv(m, tiles.m) * triton.cdiv(n, tiles.n) * tiles.split,),
        device,
        M=m,
        N=n,
        split=tiles.split,
        K=k,
        X_STRIDE=strides[0],
        DATA_STRIDE=strides[1],
        SCALE_STRIDE=strides[2],
        FMT=fmt,
        TILE_M=tiles.m,
        TILE_N=tiles.n,
        TILE_K=tiles.k,
        WARPS=tiles.warps,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        launch_pdl=True,
    )
    sizes = {"size": m * n, "split": tiles.split, "MAX_SPLIT": MAX_SPLIT, "TILE": _SUM_TILE}
    return tiles, multiply, Launch(_add_parts, (triton.cdiv(m * n, _SUM_TILE),), device, **sizes, launch_pdl=True)


def _word_tiles(data: torch.Tensor, bits: int, tiles: Tiles) -> TensorDescriptor:
    words = data.view(torch.int32)
    (rows, count), stride = words.shape, words.stride(0)
    if bits == 6:
        return TensorDescriptor(words, [rows, count // 12, 12], [stride, 12, 1], [tiles.n, tiles.k // 64, 16])
    return TensorDescriptor(words, [rows, count], [stride, 1], [tiles.n, tiles.k * bits // 32])


def linear(
    staged: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, fmt: Format, k: int
) -> torch.Tensor:
    """`staged` is the input in operand order. A row of `data` is a multiple of 16 bytes long."""
    data, scale = with_rows_aligned(data, 16), with_rows_aligned(scale)
    (m, padded), n = staged.shape, data.shape[0]
    strides = padded, data.stride(0), scale.stride(0)
    tiles, multiply, add_parts = _plan(staged.device, staged.dtype, bias is not None, m, n, k, strides, fmt)
    out = staged.new_empty((m, n))
    parts = staged.new_empty((tiles.split, m, n) if tiles.split > 1 else 0, dtype=torch.float32)
    x_tiles = TensorDescriptor(staged, [m, padded], [padded, 1], [tiles.m, tiles.k])
    multiply(x_tiles, _word_tiles(data, fmt.bits, tiles), staged, data, scale, bias, out, parts)
    if tiles.split > 1:
        add_parts(parts, out)
    return out
