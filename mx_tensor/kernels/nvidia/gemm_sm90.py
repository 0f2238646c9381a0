"""The matmul for up to hundreds of input rows: a program for each `tile_sm90`, and split-K where those are too few."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from ...numerics.parts import Parts, stored_lengths
from ...numerics.settings import Matmul
from ..cast import activation_cast
from ..common.arguments import PackedCall
from ..common.heuristics import ballast_kb, gemm_tiles, program_count, resident_programs
from ..common.launch import Launch, by_address, sm_count
from ..common.primitives import widen
from ..common.triton_internals import Launcher, gl, gluon, keep_alive
from ..common.workspace import with_scratch
from ..gemm import split_k
from . import operands
from .tile_sm90 import bind, checked_matmul, input_box, store_transposed
from .tma import Tiling, tensor_map


@gluon.jit(do_not_specialize=["M", "K", "split", "whole", "data_vectors", "scale_stride"])
def _gemm_sm90(
    x_tiles: gl.base_value,
    word_tiles: gl.base_value,
    DATA: gl.tensor,
    SCALE: gl.tensor,
    TENSOR_SCALE: gl.tensor,
    BIAS: gl.tensor,
    SCRATCH: gl.tensor,
    Y: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    split: gl.tensor,
    whole: gl.tensor,
    data_vectors: gl.tensor,
    scale_stride: gl.tensor,
    FMT: gl.constexpr,
    TILE_N: gl.constexpr,
    TILE_K: gl.constexpr,
    STAGES: gl.constexpr,
    VECTOR: gl.constexpr,
    RAGGED: gl.constexpr,
    PIECES: gl.constexpr,
    BALLAST_KB: gl.constexpr,
) -> None:
    if BALLAST_KB > 0:
        ballast = gl.allocate_shared_memory(gl.int8, [BALLAST_KB, 1, 1024], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    PIECE: gl.constexpr = x_tiles.block_shape[0]
    TILE_M: gl.constexpr = PIECES * PIECE
    down, steps = (M + TILE_M - 1) // TILE_M, (K + TILE_K - 1) // TILE_K
    # Programs that read the same weights are neighbours, so that they find them in the cache.
    past_whole = gl.program_id(0) - whole * down
    slices = gl.where(past_whole < 0, 1, split)
    k_slice, tile = past_whole % slices, whole * down + past_whole // slices
    first_m, first_n = tile % down * TILE_M, tile // down * TILE_N
    sources = x_tiles, word_tiles, DATA, SCALE, TENSOR_SCALE, N, K, data_vectors, scale_stride
    share = first_m, first_n, k_slice * steps // slices, (k_slice + 1) * steps // slices

    totals = checked_matmul(sources, share, FMT, TILE_N, TILE_K, STAGES, VECTOR, RAGGED, PIECES)
    if BALLAST_KB > 0:
        keep_alive(ballast)
    if BIAS is not None:
        n = first_n + gl.arange(0, TILE_N, gl.SliceLayout(1, totals[0].type.layout))
        bias = widen(gl.load(BIAS + n, (n < N) & (k_slice == 0), 0.0))[:, None]
    for piece in gl.static_range(PIECES):
        total, row = totals[piece] if BIAS is None else totals[piece] + bias, first_m + piece * PIECE
        if slices == 1:
            store_transposed(Y, total.to(Y.dtype.element_ty), row, first_n, M, N)
        else:
            PARTIALS = (SCRATCH + (down * TILE_M).to(gl.int64) * steps * TILE_K).to(gl.pointer_type(gl.float32))
            width = N - whole * TILE_N
            PARTIALS += (k_slice * M).to(gl.int64) * width
            store_transposed(PARTIALS, total, row, first_n - whole * TILE_N, M, width)


class _Plan(NamedTuple):
    cast: Launch
    multiply: Launch
    reduce: Launch | None
    inputs: Tiling
    words: Tiling | None
    scratch_size: int
    """The cast input, and after it the partial sums of split-K, in 16-bit elements."""


@functools.lru_cache(maxsize=4096)
def _plan(device: torch.device, matmul: Matmul, strides: tuple[tuple[int, ...], int, int]) -> _Plan:
    (m, n, k, dtype), (fmt, _, activation, rounding, _, hadamard), sms = matmul[:4], matmul.settings, sm_count(device)
    tiles = gemm_tiles(m, n, k, fmt.bits, sms)
    # TMA fills in zeros at half speed or less, so the cast input is made of whole tiles.
    rows, padded = shape = m + -m % tiles.m, k + -k % tiles.k
    # An SM that is still casting takes none of our programs. Start early only if they will not crowd the rest.
    programs, free = program_count(tiles, m, n), max(1, sms - activation_cast.program_count(*shape))
    crowd = min(resident_programs(tiles, fmt.bits), triton.cdiv(programs, free))
    order = fmt.bits, tiles.k // 4, crowd <= triton.cdiv(programs, sms)
    bound, words = bind(tiles, matmul, 1, strides[1:])
    # Without a second, exact loop, the kernel needs fewer registers than its tiles allow.
    bound["BALLAST_KB"] = ballast_kb(tiles, fmt.bits) if fmt.has_tensor_scale else 0
    first_split = tiles.whole * tiles.n
    return _Plan(
        activation_cast.plan(
            device, dtype, (m, k), shape, strides[0], activation, rounding, 32, *order, hadamard=hadamard
        ),
        Launch(_gemm_sm90, (programs,), device, split=tiles.split, whole=tiles.whole, **bound),
        split_k.plan(device, rows * padded, (m, n), tiles.split, first_split) if tiles.split > 1 else None,
        Tiling(dtype, shape, padded, input_box(tiles)),
        words,
        rows * padded + (2 * tiles.split * m * (n - first_split) if tiles.split > 1 else 0),
    )


def linear(x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, matmul: Matmul) -> torch.Tensor:
    """For 16-bit inputs, and rows of whole runs of 32 columns in blocks of the usual size."""
    data, scale, tensor_scale = operands.aligned_weight(weight, matmul.settings.weight).for_kernel
    plan = _plan(x.device, matmul, (x.stride(), data.stride(0), scale.stride(0)))
    scratch, out = x.new_empty(plan.scratch_size), x.new_empty(matmul[:2])
    plan.cast(x, None, scratch)
    word_tiles = plan.words and tensor_map(plan.words, data.data_ptr())
    plan.multiply(
        tensor_map(plan.inputs, scratch.data_ptr()), word_tiles, data, scale, tensor_scale, bias, scratch, out
    )
    if plan.reduce:
        plan.reduce(scratch, out)
    return out


def shortcut(device: torch.device, matmul: Matmul, shape: tuple[int, ...], otherwise: PackedCall) -> PackedCall:
    """`linear` in less host time, for an output of `shape`. `otherwise` calls that."""
    plan = _plan(device, matmul, ((matmul.k, 1), *stored_lengths(matmul.k, *matmul.settings[:2])))
    inputs, words = plan.inputs, plan.words

    def join(cast: Launcher, multiply: Launcher, reduce: Launcher | None = None) -> Callable[..., None]:
        x_tiles = functools.lru_cache(maxsize=2)(lambda at: multiply.expand(0, tensor_map(inputs, at)))

        def run(
            at: int, stream: int, x: int, data: int, scale: int, tensor_scale: int | None, bias: int | None, out: int
        ) -> None:
            cast.run(stream, x, None, at)
            word_tiles = (None,) if words is None else multiply.expand(1, tensor_map(words, data))
            multiply.run(stream, *x_tiles(at), *word_tiles, data, scale, tensor_scale, bias, at, out)
            if reduce is not None:
                reduce.run(stream, at, out)

        return with_scratch(device, 2 * plan.scratch_size, run)

    return by_address([launch for launch in plan[:3] if launch is not None], join, shape, matmul.dtype, otherwise)
