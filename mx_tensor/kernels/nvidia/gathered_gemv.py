"""The matmul of `gemv_mma` for a few rows, each with an expert of its own. It needs no sorting of rows by expert."""

import torch
import triton

from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ..cast import activation_cast
from ..common.arguments import rows_are_aligned
from ..common.heuristics import gemv_tiles
from ..common.launch import Launch, sm_count
from ..common.primitives import wait_for_inputs, widen
from ..common.triton_internals import gl, gluon
from .gemv_mma import TILE_N, _multiply
from .operands import aligned_weight, is_finite, vector_words


@gluon.jit(do_not_specialize=["M", "N", "x_vectors"])
def _gathered_gemv(
    X: gl.tensor,
    DATA: gl.tensor,
    SCALE: gl.tensor,
    BIAS: gl.tensor,
    CHOSEN: gl.tensor,
    Y: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    x_vectors: gl.tensor,
    USES: gl.constexpr,
    K: gl.constexpr,
    DATA_STRIDE: gl.constexpr,
    SCALE_STRIDE: gl.constexpr,
    FMT: gl.constexpr,
    TILE_M: gl.constexpr,
    VECTOR: gl.constexpr,
) -> None:
    """Each row of X is multiplied by USES experts. M is 1."""
    row = gl.program_id(1).to(gl.int64)
    wait_for_inputs()
    first = gl.load(CHOSEN + row) * N
    x = X + row // USES * x_vectors * 8
    sources = x, DATA + first * DATA_STRIDE, SCALE + first * SCALE_STRIDE, M, N, x_vectors
    total = _multiply(sources, K, DATA_STRIDE, SCALE_STRIDE, FMT, TILE_M, VECTOR, False)
    if not is_finite(total):
        total = _multiply(sources, K, DATA_STRIDE, SCALE_STRIDE, FMT, TILE_M, VECTOR, True)
    n = gl.program_id(0) * TILE_N + gl.arange(0, TILE_N, gl.SliceLayout(1, total.type.layout))[:, None]
    m = gl.arange(0, TILE_M, gl.SliceLayout(0, total.type.layout))[None, :]
    if BIAS is not None:
        total += widen(gl.load(BIAS + first + n, n < N, 0.0))
    gl.store(Y + (row + m) * N + n, total.to(Y.dtype.element_ty), (m < M) & (n < N))


def linear(
    x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, chosen: torch.Tensor, matmul: Matmul
) -> torch.Tensor:
    """A row for each of the `chosen` experts, which the rows of `x` share out evenly. Parts and bias are contiguous."""
    (rows, n, k), (fmt, _, activation, rounding, _) = matmul[:3], matmul.settings
    if activation is not None or k % 8 or not rows_are_aligned(x, 16):
        x = activation_cast.cast(x, activation, rounding, 32, pad_to=8)
    (data, scale), out = aligned_weight(weight.map(lambda part: part.flatten(0, 1)), fmt), x.new_empty(rows, n)
    tiles = gemv_tiles(1, rows * n, k, fmt.bits, sm_count(x.device))
    Launch(
        _gathered_gemv,
        (triton.cdiv(n, tiles.n), rows),
        x.device,
        M=1,
        N=n,
        x_vectors=x.stride(0) // 8,
        USES=rows // len(x),
        K=k,
        DATA_STRIDE=data.stride(0),
        SCALE_STRIDE=scale.stride(0),
        FMT=fmt,
        TILE_M=tiles.m,
        VECTOR=vector_words(fmt.bits, k, tiles.k, data.stride(0)),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
        launch_pdl=True,
    )(x, data, scale, bias, chosen, out)
    return out
