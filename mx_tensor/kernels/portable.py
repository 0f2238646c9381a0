"""The fused product in plain Triton, which the interpreter can run."""

import functools

import torch
import triton
import triton.language as tl

from ..numerics.formats import Format
from .exact import exact_product
from .launch import Launch
from .primitives import narrow, widen


@triton.jit(do_not_specialize=["M"])
def _portable(
    X: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    K: tl.constexpr,
    FMT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = X.dtype.element_ty
    m = (tl.program_id(0) % tl.cdiv(M, TILE)).to(tl.int64) * TILE + tl.arange(0, TILE)
    n = (tl.program_id(0) // tl.cdiv(M, TILE)).to(tl.int64) * TILE + tl.arange(0, TILE)
    row = tl.minimum(n, N - 1)[:, None]
    data, scales = DATA + row * data_stride, SCALE + row * scale_stride
    total = exact_product(X + m[:, None] * x_stride, m[:, None] < M, data, scales, K, FMT, 32, dtype)
    if BIAS is not None:
        total += widen(tl.load(BIAS + row))
    tl.store(Y + m[None, :] * N + n[:, None], narrow(total, dtype), (m[None, :] < M) & (n[:, None] < N))


@functools.lru_cache(maxsize=1024)
def _plan(device: torch.device, dtype: torch.dtype, has_bias: bool, m: int, n: int, **bound: object) -> Launch:
    return Launch(_portable, (triton.cdiv(m, 64) * triton.cdiv(n, 64),), device, M=m, N=n, TILE=64, **bound)


def linear(
    x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, fmt: Format
) -> torch.Tensor:
    (m, k), n = x.shape, data.shape[0]
    out = x.new_empty((m, n))
    strides = {"x_stride": x.stride(0), "data_stride": data.stride(0), "scale_stride": scale.stride(0)}
    _plan(x.device, x.dtype, bias is not None, m, n, K=k, FMT=fmt, **strides)(x, data, scale, bias, out)
    return out
