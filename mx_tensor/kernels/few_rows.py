"""The product for a few input rows: one launch, no scratch memory.

A program owns a few weight rows, and its warps share out the summed axis, so even a small layer fills the GPU.
Every program reads the whole input, which is why this stops paying as rows are added.
"""

import functools

import torch
import triton
import triton.language as tl

from ..numerics.formats import Format
from .exact import exact_product, is_finite
from .launch import Launch, processors, with_rows_aligned
from .pairs import deal_to_threads, decode_words, pair_up
from .primitives import dot, let_next_kernel_start, narrow, prefetch, wait_for_inputs, widen
from .tiles import few_rows_tiles

# How many adjacent columns Triton gives a thread for mma.sync. Were it another number, only speed would suffer.
WIDTH = tl.constexpr(8)


@triton.jit
def _load_columns(pointers: tl.tensor, column: tl.tensor, END: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if END % STEP == 0 else tl.load(pointers, column < END, 0)


@triton.jit
def _load_words(
    data_rows: tl.tensor, step: tl.tensor, BLOCKS: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    WORDS: tl.constexpr = STEP * BITS // 32
    rows = data_rows.to(tl.pointer_type(tl.uint32))
    if BITS == 6:
        # One load with gaps. Three strided ones would each fetch every sector from the L2 cache.
        slot = tl.arange(0, STEP // 4)[None, :]
        word = step * WORDS + slot // 16 * 12 + slot % 16
        return tl.load(rows + word, (slot % 16 < 12) & (word < BLOCKS * BITS), 0)
    else:
        word = step * WORDS + tl.arange(0, WORDS)[None, :]
        return _load_columns(rows + word, word, BLOCKS * BITS, WORDS)


@triton.jit(do_not_specialize=["M"])
def _few_rows(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    K: tl.constexpr,
    DATA_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    FMT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = X.dtype.element_ty
    BLOCKS: tl.constexpr = (K + 31) // 32
    STEP: tl.constexpr = TILE_K * WARPS
    m = tl.arange(0, TILE_M).to(tl.int64)
    n = tl.program_id(0).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    x_rows, x_mask = X + m[:, None] * x_stride, m[:, None] < M
    weight_row = tl.minimum(n, N - 1)[:, None]
    data_rows, scale_rows = DATA + weight_row * DATA_STRIDE, SCALE + weight_row * SCALE_STRIDE
    prefetch(data_rows + tl.minimum(128 * tl.arange(0, 4)[None, :], BLOCKS * 4 * FMT.bits - 1))
    prefetch(scale_rows)
    wait_for_inputs()
    let_next_kernel_start()

    totals = tl.zeros((WARPS, TILE_N, TILE_M), tl.float32)
    for step in range((K + STEP - 1) // STEP):
        block = step * (STEP // 32) + tl.arange(0, STEP // 32)[None, :]
        scale = _load_columns(scale_rows + block, block, BLOCKS, STEP // 32)
        words = _load_words(data_rows, step, BLOCKS, STEP, FMT.bits)
        # Each warp multiplies its own columns of 8 rows at a time, with four threads to a row.
        weights = decode_words(words, scale, FMT, dtype, WIDTH, (8, WARPS, 4))
        # Reordered in registers: an asynchronous copy from scattered addresses is several times slower.
        column = step * STEP + tl.arange(0, STEP)[None, :]
        x = tl.load(x_rows + column, x_mask if K % STEP == 0 else x_mask & (column < K), 0.0)
        x = deal_to_threads(pair_up(x, FMT.bits), FMT.bits, WIDTH)
        totals = dot(
            weights.reshape(TILE_N, WARPS, TILE_K).permute(1, 0, 2),
            x.reshape(TILE_M, WARPS, TILE_K).permute(1, 2, 0),
            totals,
        )
    total = tl.sum(totals, 0)
    if not is_finite(total):
        total = exact_product(x_rows, x_mask, data_rows, scale_rows, 0, K, K, FMT, 32, dtype, 64, 1)
    if BIAS is not None:
        total += widen(tl.load(BIAS + weight_row))
    tl.store(Y + m[None, :] * N + n[:, None], narrow(total, dtype), (m[None, :] < M) & (n[:, None] < N))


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
) -> Launch:
    tiles = few_rows_tiles(m, n, processors(device))
    return Launch(
        _few_rows,
        (triton.cdiv(n, tiles.n),),
        device,
        M=m,
        N=n,
        x_stride=strides[0],
        K=k,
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


def linear(
    x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, fmt: Format
) -> torch.Tensor:
    x, data, scale = with_rows_aligned(x), with_rows_aligned(data, 4), with_rows_aligned(scale)
    (m, k), n = x.shape, data.shape[0]
    out = x.new_empty((m, n))
    strides = x.stride(0), data.stride(0), scale.stride(0)
    _plan(x.device, x.dtype, bias is not None, m, n, k, strides, fmt)(x, data, scale, bias, out)
    return out
