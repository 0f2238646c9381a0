"""A linear layer on packed weights: picks the route and carries it out."""

import functools
import typing
from typing import Any

import torch

from .. import kernels
from ..kernels.common.errors import CompileError
from ..numerics.formats import Format
from ..numerics.rounding import Rounding
from .architectures import Architecture
from .hardware import give_up_tuned_kernels, hardware_of
from .matmul import block_scaled, reference, rowwise
from .matmul.support import Product
from .routing import TUNED_BACKENDS, choose_route, forced_backend_failed, has_tuned_kernel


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
    settings = fmt, activation, block_size, bias is not None
    route, architecture = _backend_for((m, n, k, x.dtype, *settings), x.device, backend)
    if m * n * k == 0:
        out = x.new_zeros(m, n)
        return out if bias is None else out.add_(bias)
    if route in TUNED_BACKENDS:
        try:
            if route == "triton":
                return kernels.fused.linear(x, data, scale, bias, fmt, activation, rounding, architecture.wgmma)
            cast = typing.cast(Format, activation), rounding
            if route == "dot_scaled" or architecture.block_scaled:
                return block_scaled.linear(x, data, scale, bias, fmt, *cast, route == "scaled_mm")
            return rowwise.linear(x, data, scale, bias, fmt, block_size, *cast, route == "triton_fp8")
        except CompileError as error:
            if backend != "auto":
                raise forced_backend_failed(backend, error) from error
            give_up_tuned_kernels(x.device, error)
            _backend_for.cache_clear()
        return linear(x, data, scale, bias, fmt, block_size, activation, rounding, backend)
    if route in ("portable", "dequantize"):
        if activation is not None:
            x = kernels.activation_cast.stage(x, activation, rounding, block_size)
        if route == "portable":
            return kernels.portable.linear(x, data, scale, bias, fmt, block_size)
        return torch.nn.functional.linear(x, kernels.quantize.dequantize(data, scale, fmt, k, x.dtype), bias)
    if activation is not None:
        x = reference.dequantize(*reference.quantize(x, activation, rounding, block_size), activation, k, x.dtype)
    return reference.linear(x, data, scale, bias, fmt)


@functools.lru_cache(maxsize=4096)
def _backend_for(fields: tuple[Any, ...], device: torch.device, backend: str) -> tuple[str, Architecture]:
    """Takes the fields of a Product, which is slow to make on every call."""
    product, hardware = Product(*fields), hardware_of(device)
    backend = choose_route(product, hardware, backend).backend
    if backend == "triton" and not has_tuned_kernel(product, hardware):
        backend = "portable"
    return backend, hardware.architecture
