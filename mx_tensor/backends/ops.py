"""The custom ops. A compiled or exported graph holds these, and each routes when it runs.

Routing at run time is why a new batch size needs no new graph. Exported programs name the ops and their arguments.
The format of a weight or of a cast also names its rotation, if it has one: see `hadamard.tagged`.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..numerics.hadamard import untagged
from ..numerics.parts import Parts, empty_parts
from ..numerics.rounding import as_rounding
from ..numerics.settings import resolve
from ..torch_internals import has_values, ops_are_watched, without_autocast
from . import linear as routed
from .common import casts, nan

_library = torch.library.Library("mx_tensor", "DEF")
_FUNCTION_OF: dict[Any, Callable[..., Any]] = {}
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))
"""Of operands that bring no dispatch of their own."""


def refuse_onnx_export() -> None:
    """torch's exporters would fail far from the cause, since our ops have no translation."""
    onnx = sys.modules.get("torch.onnx")
    if onnx is not None and onnx.is_in_onnx_export():
        raise RuntimeError(
            "MX weights and casts cannot be exported to ONNX; call mx_tensor.dequantize_(model) first, which keeps "
            "the rounded weights as plain tensors, or use torch.export, which keeps them packed"
        )


def custom_op(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`fake` gives the shapes of the op's results, to the compiler and to exporters.

    Unlike torch.library.custom_op, this adds no Python layers to a call, and does not import the compiler.
    """

    def define(function: Callable[..., Any]) -> Any:
        _library.define(torch.library.infer_schema(function, op_name=function.__name__, mutates_args=()))
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")
        op = getattr(torch.ops.mx_tensor, function.__name__).default
        torch.library.register_fake(op, shapes)
        _FUNCTION_OF[op] = function
        return op

    def shapes(*args: Any) -> Any:
        refuse_onnx_export()
        return fake(*args)

    return define


def needs_dispatcher(*operands: torch.Tensor | None) -> bool:
    """Whether it has more to do for these operands than autocast and autograd."""
    return torch.compiler.is_compiling() or ops_are_watched() or not PLAIN_TYPES.issuperset(map(type, operands))


def undispatched(op: Any, *operands: torch.Tensor | None) -> Any:
    """The function behind one of our ops, or else the op. For operands with data, where no gradient is recorded."""
    is_plain = not needs_dispatcher(*operands) and all(t is None or has_values(t) for t in operands)
    return _FUNCTION_OF[op] if is_plain else op


@custom_op(lambda x, size: x.new_empty(x.shape))
def rotate(x: torch.Tensor, size: int) -> torch.Tensor:
    refuse_onnx_export()
    # Never a view, which autograd would not let a caller write to.
    return casts.rotate(x, size).detach()


@custom_op(lambda x, fmt: x.new_empty(*x.shape[:-1], 1, dtype=torch.float32))
def row_scales(x: torch.Tensor, fmt: str) -> torch.Tensor:
    refuse_onnx_export()
    return casts.row_scales(x, *untagged(fmt))


@custom_op(lambda x, fmt, rounding, block_size, *_: tuple(empty_parts(x, untagged(fmt)[0], block_size)))
def quantize(
    x: torch.Tensor,
    fmt: str,
    rounding: str,
    block_size: int,
    seed: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    # The TorchScript exporter runs ops on real tensors, so it never reaches their fakes.
    refuse_onnx_export()
    format, hadamard = untagged(fmt)
    data, scale = casts.quantize(x, format, as_rounding(rounding), block_size, seed, tensor_scale, hadamard)
    return data, scale


@custom_op(lambda data, scale, fmt, length, dtype, *_: data.new_empty(*data.shape[:-1], length, dtype=dtype))
def dequantize(
    data: torch.Tensor,
    scale: torch.Tensor,
    fmt: str,
    length: int,
    dtype: torch.dtype,
    tensor_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    format, hadamard = untagged(fmt)
    return casts.dequantize(Parts(data, scale, tensor_scale), format, length, dtype, hadamard)


@custom_op(lambda t, dtype: t.new_empty((), dtype=torch.bool))
def has_nan(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return nan.has_nan(t, dtype)


@custom_op(lambda x, data, *_: x.new_empty(x.shape[0], data.shape[0]))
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
    tensor_scale: torch.Tensor | None = None,
    activation_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    weight = Parts(data, scale, tensor_scale, activation_scale)
    # Autocast has already chosen the dtype of x. It must not reach the matmuls inside a backend as well.
    with without_autocast():
        return routed.linear(x, weight, bias, resolve(fmt, block_size, activation, rounding, backend))


@custom_op(lambda x, data, *_: x.new_empty(x.shape[0], data.shape[1]))
def grouped_linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    offsets: torch.Tensor | None,
    fmt: str,
    block_size: int,
    activation: str | None,
    rounding: str,
    backend: str,
    tensor_scale: torch.Tensor | None = None,
    activation_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    settings = resolve(fmt, block_size, activation, rounding, backend)
    return routed.grouped(x, Parts(data, scale, tensor_scale, activation_scale), offsets, x.shape[1], settings, False)


@custom_op(lambda x, data, scale, offsets, length, *_: x.new_empty(x.shape[0], length))
def grouped_across_blocks(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    offsets: torch.Tensor | None,
    length: int,
    fmt: str,
    block_size: int,
    backend: str,
    tensor_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """As backward needs. It casts no input, and its output is what lies along the rotated axis."""
    settings = resolve(fmt, block_size, None, "floor", backend)
    out = routed.grouped(x, Parts(data, scale, tensor_scale), offsets, length, settings._replace(hadamard=None), True)
    return casts.rotate(out, settings.hadamard)


# For graphs that call the ops themselves, as exported ones do. The activation cast passes gradients straight through.


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, data, scale, offsets_or_bias, ctx.fmt, ctx.block_size, _, _, ctx.backend, tensor_scale, _ = inputs
    ctx.length = x.shape[1]
    ctx.save_for_backward(data, scale, offsets_or_bias if data.ndim == 3 else None, tensor_scale)


def _linear_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (*blocks, _, tensor_scale), (x_needs_grad, _, _, bias_needs_grad) = ctx.saved_tensors, ctx.needs_input_grad[:4]
    x_grad = grad @ dequantize(*blocks, ctx.fmt, ctx.length, grad.dtype, tensor_scale) if x_needs_grad else None
    return x_grad, None, None, grad.sum(0) if bias_needs_grad else None, *[None] * (len(ctx.needs_input_grad) - 4)


def _grouped_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    *saved, tensor_scale = ctx.saved_tensors
    x_grad = grouped_across_blocks(grad, *saved, ctx.length, ctx.fmt, ctx.block_size, ctx.backend, tensor_scale)
    return x_grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _save_size(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.size = inputs[1]


torch.library.register_autograd(rotate, lambda ctx, grad: (rotate(grad, ctx.size), None), setup_context=_save_size)
torch.library.register_autograd(linear, _linear_backward, setup_context=_save_weight)
torch.library.register_autograd(grouped_linear, _grouped_backward, setup_context=_save_weight)
