"""The custom ops. A compiled or exported graph holds these, and each routes when it runs.

Routing at run time is why a new batch size needs no new graph.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..numerics.formats import as_format
from ..numerics.rounding import as_rounding
from ..torch_internals import without_autocast
from . import casts, nan
from .linear import linear as routed_linear
from .onnx import refuse_onnx_export

_library = torch.library.Library("mx_tensor", "DEF")


def custom_op(function: Callable[..., Any]) -> Any:
    """Unlike torch.library.custom_op, this adds no Python layers to a call, and does not import the compiler."""
    _library.define(torch.library.infer_schema(function, op_name=function.__name__, mutates_args=()))
    _library.impl(function.__name__, function, "CompositeExplicitAutograd")
    return getattr(torch.ops.mx_tensor, function.__name__).default


def fake_of(op: Any) -> Callable[[Callable[..., Any]], None]:
    """Registers what gives the shapes of an op's results, to the compiler and to exporters."""

    def register(function: Callable[..., Any]) -> None:
        @torch.library.register_fake(op)
        def fake(*args: Any) -> Any:
            refuse_onnx_export()
            return function(*args)

    return register


@custom_op
def quantize(
    x: torch.Tensor, fmt: str, rounding: str, block_size: int, seed: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    # The TorchScript exporter runs ops on real tensors, so it never reaches their fakes.
    refuse_onnx_export()
    return casts.quantize(x, as_format(fmt), as_rounding(rounding), block_size, seed)


@fake_of(quantize)
def _(x: torch.Tensor, fmt: str, rounding: str, block_size: int, seed: object = None) -> tuple[torch.Tensor, ...]:
    return casts.empty_parts(x, as_format(fmt), block_size)


@custom_op
def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: str, length: int, dtype: torch.dtype) -> torch.Tensor:
    return casts.dequantize(data, scale, as_format(fmt), length, dtype)


@fake_of(dequantize)
def _(data: torch.Tensor, scale: torch.Tensor, fmt: str, length: int, dtype: torch.dtype) -> torch.Tensor:
    return data.new_empty(*data.shape[:-1], length, dtype=dtype)


@custom_op
def has_nan(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return nan.has_nan(t, dtype)


@fake_of(has_nan)
def _(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return t.new_empty((), dtype=torch.bool)


@custom_op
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
    with without_autocast():
        return routed_linear(
            x, data, scale, bias, as_format(fmt), block_size, activation_format, as_rounding(rounding), backend
        )


@fake_of(linear)
def _(x: torch.Tensor, data: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape[0], data.shape[0])


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, data, scale, _, ctx.fmt, *_ = inputs
    ctx.length = x.shape[1]
    ctx.save_for_backward(data, scale)


def _linear_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """For graphs that call the op itself, as exported ones do. Casting the activations passes gradients through."""
    x_needs_grad, _, _, bias_needs_grad = ctx.needs_input_grad[:4]
    x_grad = grad @ dequantize(*ctx.saved_tensors, ctx.fmt, ctx.length, grad.dtype) if x_needs_grad else None
    return x_grad, None, None, grad.sum(0) if bias_needs_grad else None, *[None] * 5


torch.library.register_autograd(linear, _linear_backward, setup_context=_save_weight)
