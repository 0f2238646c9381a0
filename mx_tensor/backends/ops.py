"""The custom ops. A compiled or exported graph holds these, and each routes when it runs.

Routing at run time is why a new batch size needs no new graph.
"""

import torch

from ..numerics.formats import as_format
from ..numerics.rounding import as_rounding
from . import casts
from .linear import linear as routed_linear


@torch.library.custom_op("mx_tensor::quantize", mutates_args=())
def quantize(x: torch.Tensor, fmt: str, rounding: str, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return casts.quantize(x, as_format(fmt), as_rounding(rounding), block_size)


@quantize.register_fake
def _(x: torch.Tensor, fmt: str, rounding: str, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return casts.empty_parts(x, as_format(fmt), block_size)


@torch.library.custom_op("mx_tensor::dequantize", mutates_args=())
def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: str, length: int, dtype: torch.dtype) -> torch.Tensor:
    return casts.dequantize(data, scale, as_format(fmt), length, dtype)


@dequantize.register_fake
def _(data: torch.Tensor, scale: torch.Tensor, fmt: str, length: int, dtype: torch.dtype) -> torch.Tensor:
    return data.new_empty(*data.shape[:-1], length, dtype=dtype)


@torch.library.custom_op("mx_tensor::linear", mutates_args=())
def linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: str,
    block_size: int,
    activation: str | None,
    rounding: str,
    backend: str,
) -> torch.Tensor:
    activation_format = None if activation is None else as_format(activation)
    # Autocast has already chosen the dtype of x. It must not reach the products inside a route as well.
    with torch._C._DisableAutocast():
        return routed_linear(
            x, data, scale, bias, as_format(fmt), block_size, activation_format, as_rounding(rounding), backend
        )


@linear.register_fake
def _(x: torch.Tensor, data: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape[0], data.shape[0])
