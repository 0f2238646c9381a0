"""A linear layer on packed weights: picks the route and carries it out."""

import functools

import torch

from .. import kernels
from ..numerics.formats import Format
from ..numerics.rounding import Rounding
from . import folded, plain
from .hardware import hardware_of
from .routing import Product, choose_route


def linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: Format,
    block_size: int,
    activation: Format | None,
    rounding: Rounding,
    backend: str,
) -> torch.Tensor:
    """`x @ weight.T + bias` for a matrix `x`, cast first to `activation` with `rounding` if that is given."""
    (m, k), n = x.shape, data.shape[0]
    backend = _backend_for(m, n, k, x.dtype, fmt, activation, block_size, x.device, backend)
    if m * n * k == 0:
        out = x.new_zeros(m, n)
        return out if bias is None else out.add_(bias)
    if backend == "triton":
        return kernels.fused.linear(x, data, scale, bias, fmt, activation, rounding)
    if backend in ("scaled_mm", "triton_fp8") and activation is not None:
        return folded.linear(x, data, scale, bias, fmt, block_size, activation, rounding, backend == "triton_fp8")
    if backend == "dequantize":
        if activation is not None:
            x = kernels.staging.stage(x, activation, rounding, block_size)
        return torch.nn.functional.linear(x, kernels.cast.dequantize(data, scale, fmt, k, x.dtype), bias)
    if activation is not None:
        x = plain.dequantize(*plain.quantize(x, activation, rounding, block_size), activation, k, x.dtype)
    return plain.linear(x, data, scale, bias, fmt)


@functools.lru_cache(maxsize=4096)
def _backend_for(
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    fmt: Format,
    activation: Format | None,
    block_size: int,
    device: torch.device,
    backend: str,
) -> str:
    return choose_route(Product(m, n, k, dtype, fmt, activation, block_size), hardware_of(device), backend).backend
