"""The matmul of each expert's rows and its own weight, in one launch, on wgmma. Each program takes a `tile_sm90`.

The experts' weights count as one tall matrix. A tile may reach into the next expert's rows, of the input or the weight.
Each output depends on one row of each, so what it finds there is simply not stored.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton

from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ..cast import activation_cast
from ..common.heuristics import grouped_tiles
from ..common.launch import Launch, sm_count
from ..common.primitives import wait_for_inputs
from ..common.triton_internals import gl, gluon
from ..gemm import groups
from . import operands
from .tile_sm90 import bind, checked_matmul, input_box, store_transposed
from .tma import Tiling, tensor_map


@gluon.jit
def _tile(
    x_tiles: gl.base_value,
    weights: gl.tuple,
    Y: gl.tensor,
    place: gl.tuple,
    FMT: gl.constexpr,
    TILE_N: gl.constexpr,
    TILE_K: gl.constexpr,
    STAGES: gl.constexpr,
    VECTOR: gl.constexpr,
    RAGGED: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    word_tiles, DATA, SCALE, TENSOR_SCALE, experts, N, K, data_vectors, scale_stride = weights
    expert, first_m, end, first_n = place
    sources = x_tiles, word_tiles, DATA, SCALE, TENSOR_SCALE, experts * N, K, data_vectors, scale_stride
    share = first_m, expert * N + first_n, gl.to_tensor(0), (K + TILE_K - 1) // TILE_K
    totals = checked_matmul(sources, share, FMT, TILE_N, TILE_K, STAGES, VECTOR, RAGGED, PIECES)
    for piece in gl.static_range(PIECES):
        row = first_m + piece * x_tiles.block_shape[0]
        store_transposed(Y, totals[piece].to(Y.dtype.element_ty), row, first_n, end, N)


@gluon.jit(do_not_specialize=["M", "K", "experts", "data_vectors", "scale_stride"])
def _grouped_gemm_sm90(
    x_tiles: gl.base_value,
    short_tiles: gl.base_value,
    word_tiles: gl.base_value,
    DATA: gl.tensor,
    SCALE: gl.tensor,
    TENSOR_SCALE: gl.tensor,
    OFFSETS: gl.tensor,
    Y: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    experts: gl.tensor,
    data_vectors: gl.tensor,
    scale_stride: gl.tensor,
    SLOTS: gl.constexpr,
    FMT: gl.constexpr,
    TILE_N: gl.constexpr,
    TILE_K: gl.constexpr,
    STAGES: gl.constexpr,
    VECTOR: gl.constexpr,
    RAGGED: gl.constexpr,
    PIECES: gl.constexpr,
) -> None:
    """With `short_tiles`, the few rows that are left at the end of a group do not cost a whole tile."""
    PIECE: gl.constexpr = x_tiles.block_shape[0]
    # As with the weights, reading the offsets needs no wait.
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    across = (N + TILE_N - 1) // TILE_N
    expert, first_m, end, column = groups.locate(
        OFFSETS, gl.arange(0, SLOTS, ONE_EACH), experts, M, across, PIECES * PIECE
    )
    weights = word_tiles, DATA, SCALE, TENSOR_SCALE, experts, N, K, data_vectors, scale_stride
    place = expert, first_m, end, column * TILE_N
    if first_m >= end:
        wait_for_inputs()
    elif expert == experts:
        wait_for_inputs()
        zeros = gl.zeros(
            (TILE_N, PIECE), Y.dtype.element_ty, gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1])
        )
        for piece in gl.static_range(PIECES):
            store_transposed(Y, zeros, first_m + piece * PIECE, column * TILE_N, end, N)
    elif short_tiles is not None and end - first_m <= short_tiles.block_shape[0]:
        _tile(short_tiles, weights, Y, place, FMT, TILE_N, TILE_K, STAGES, VECTOR, RAGGED, 1)
    else:
        _tile(x_tiles, weights, Y, place, FMT, TILE_N, TILE_K, STAGES, VECTOR, RAGGED, PIECES)


class _Plan(NamedTuple):
    cast: Launch
    multiply: Launch
    inputs: Tiling
    short_inputs: Tiling | None
    words: Tiling | None


@functools.lru_cache(maxsize=4096)
def _plan(device: torch.device, matmul: Matmul, experts: int, has_offsets: bool, strides: tuple[Any, ...]) -> _Plan:
    (m, n, k, dtype), (fmt, _, activation, rounding, _, hadamard) = matmul[:4], matmul.settings
    tiles = grouped_tiles(experts, m, n, fmt.bits, sm_count(device))
    # A tile may start at any row, and TMA is slow to fill in zeros.
    _, padded = shape = m + tiles.m - 1, k + -k % tiles.k
    grid = (groups.most_row_tiles(m, experts, tiles.m, has_offsets) * triton.cdiv(n, tiles.n),)
    bound, words = bind(tiles, matmul, experts, strides[1:])
    slots = groups.group_slots(experts if has_offsets else 1)
    return _Plan(
        activation_cast.plan(
            device,
            dtype,
            (m, k),
            shape,
            strides[0],
            activation,
            rounding,
            32,
            fmt.bits,
            tiles.k // 4,
            hadamard=hadamard,
        ),
        Launch(_grouped_gemm_sm90, grid, device, experts=experts, SLOTS=slots, **bound),
        Tiling(dtype, shape, padded, input_box(tiles)),
        Tiling(dtype, shape, padded, (triton.next_power_of_2(tiles.m) // 4, tiles.k)) if tiles.m >= 128 else None,
        words,
    )


def linear(x: torch.Tensor, weight: Parts, offsets: torch.Tensor | None, matmul: Matmul) -> torch.Tensor:
    """As `gemm_sm90.linear`. The parts are [experts, N, bytes], and the offsets contiguous int32."""
    parts = operands.aligned_weight(weight.map(lambda part: part.flatten(0, 1)), matmul.settings.weight)
    data, scale = parts.blocks
    plan = _plan(x.device, matmul, len(weight.data), offsets is not None, (x.stride(), data.stride(0), scale.stride(0)))
    scratch, out = x.new_empty(plan.inputs.shape), x.new_empty(matmul[:2])
    plan.cast(x, None, scratch)
    inputs = (tiling and tensor_map(tiling, scratch.data_ptr()) for tiling in (plan.inputs, plan.short_inputs))
    plan.multiply(*inputs, plan.words and tensor_map(plan.words, data.data_ptr()), *parts.for_kernel, offsets, out)
    return out
