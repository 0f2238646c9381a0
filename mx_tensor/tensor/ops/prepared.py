"""The usual eager call of a packed layer. All that its shapes and types decide is worked out once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...backends.common import casts
from ...backends.linear import cached_with_routes, prepare_linear
from ...backends.ops import PLAIN_TYPES, needs_dispatcher
from ...numerics.parts import stored_lengths
from ...numerics.settings import Matmul, resolve
from ...torch_internals import (
    backward_keeps_graph,
    bare_transpose,
    contiguous_strides,
    direct_apply,
    dispatcher_is_watched,
    has_values,
    is_autocasting,
    restrided,
    saved_tensors_have_hooks,
    version_of,
)
from ..core import MXTensor
from ..slow_paths import fallbacks_are_silent
from ..spec import Spec


def prepared_linear(x: Any, weight: Any, bias: Any) -> torch.Tensor | None:
    """`F.linear` of contiguous operands with a frozen weight. None for any other call, a wrong one included."""
    if type(x) is not torch.Tensor or type(weight) is not MXTensor or dispatcher_is_watched():
        return None
    if x.layout is not torch.strided or x.is_nested or not x.is_contiguous():
        return None
    of_bias = None
    if bias is not None:
        if type(bias) not in PLAIN_TYPES or bias.layout is not torch.strided or bias.is_nested:
            return None
        of_bias = bias.shape, bias.stride(), bias.dtype, bias.device
    data, scale, tensor_scale = weight._data, weight._scale, weight._tensor_scale
    if tensor_scale is not None and not tensor_scale.is_contiguous():
        return None
    layer = _layer_for(
        weight._spec, weight.shape, weight.dtype, data.device, data.stride(), scale.stride(),
        x.shape, x.dtype, x.device, of_bias,
    )  # fmt: skip
    if layer is None:
        return None
    if torch.is_grad_enabled():
        if weight.requires_grad:
            return None
        if x.requires_grad:
            is_saved = saved_tensors_have_hooks() or weight.is_inference()
            return (_saving_linear if is_saved else _frozen_linear)(x, bias, (layer, weight))
        if bias is not None and bias.requires_grad:
            return None
    return layer.multiply(x, _parts_of(weight), bias)


def _parts_of(weight: MXTensor) -> Sequence[torch.Tensor]:
    """`weight._parts`, in less host time."""
    if weight._tensor_scale is None:
        return weight._data, weight._scale
    return (weight._data, weight._scale, weight._tensor_scale) if weight._activation_scale is None else weight._parts


class _Layer:
    """A weight of one spec and shape, with an input of one shape."""

    def __init__(self, device: torch.device, matmul: Matmul, spec: Spec, input_shape: tuple[int, ...]) -> None:
        self.device, self.matmul, self.input_shape = device, matmul, input_shape
        self.multiply = prepare_linear(device, matmul, input_shape[:-1])
        self.spec, self.transposed_spec = spec, spec._replace(axis=0)
        self.rows_layout = (matmul.m, matmul.n), (matmul.n, 1)
        self.input_layout = input_shape, contiguous_strides(input_shape)
        lengths = stored_lengths(matmul.k, *matmul.settings[:2])
        self.data_layout, self.scale_layout = (((length, matmul.n), (1, length)) for length in lengths)

    @functools.cached_property
    def dequantize(self) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
        _, n, k, dtype, settings, _ = self.matmul
        return casts.prepare_dequantize(
            self.device, (n, k), settings.weight, settings.block_size, dtype, settings.hadamard
        )

    def transposed(self, weight: MXTensor) -> MXTensor:
        """`weight.detach().t()`. It shares the version counter, so backward notices if the weight is overwritten."""
        alias = bare_transpose(weight)
        data, scale = restrided(weight._data, *self.data_layout), restrided(weight._scale, *self.scale_layout)
        floats = () if weight._tensor_scale is None else map(torch.t, weight._parts.floats)
        alias._hold((data, scale, *floats), self.transposed_spec)
        return alias

    def can_dequantize(self, saved: torch.Tensor) -> bool:
        """A hook on saved tensors may give back another kind than `transposed` gave it."""
        if type(saved) is not MXTensor or saved._spec != self.transposed_spec:
            return False
        if saved._tensor_scale is not None and not saved._tensor_scale.is_contiguous():
            return False
        return saved._data.stride() == self.data_layout[1] and saved._scale.stride() == self.scale_layout[1]


@cached_with_routes
def _layer_for(
    spec: Spec,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    data_strides: tuple[int, ...],
    scale_strides: tuple[int, ...],
    x_shape: torch.Size,
    x_dtype: torch.dtype,
    x_device: torch.device,
    of_bias: tuple[Any, ...] | None,
) -> _Layer | None:
    if spec.window is not None or spec.axis != 1 or len(shape) != 2 or device.type == "meta" or 0 in shape + x_shape:
        return None
    (n, k), settings = shape, resolve(*spec.named_settings)
    if (x_shape[-1:], x_dtype, x_device) != ((k,), dtype, device) or of_bias not in (None, ((n,), (1,), dtype, device)):
        return None
    if [data_strides, scale_strides] != [(length, 1) for length in stored_lengths(k, *settings[:2])]:
        return None
    matmul = Matmul(math.prod(x_shape[:-1]), n, k, dtype, settings, of_bias is not None)
    return _Layer(device, matmul, spec, tuple(x_shape))


def _is_watched(grad: torch.Tensor) -> bool:
    """In backward. A second derivative must save the packed weight, and not its values."""
    if needs_dispatcher(grad) or not has_values(grad):
        return True
    return torch.is_grad_enabled() or is_autocasting() or not fallbacks_are_silent()


def _gradients(ctx: Any, grad: torch.Tensor, weight: torch.Tensor, is_unwatched: bool = False) -> tuple[Any, ...]:
    layer, is_plain = ctx.layer, is_unwatched and grad.is_contiguous()
    rows = restrided(grad, *layer.rows_layout) if is_plain else grad.reshape(layer.rows_layout[0])
    x_grad = restrided(rows.mm(weight), *layer.input_layout) if is_plain else rows.mm(weight).view(layer.input_shape)
    return x_grad, rows.sum(0) if ctx.needs_input_grad[1] else None, None


class _FrozenLinear(torch.autograd.Function):
    """Holds the weight's parts itself, since making an MXTensor for autograd to save takes longer than a launch."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, frozen: tuple[_Layer, MXTensor]) -> torch.Tensor:
        ctx.layer, weight = frozen
        parts, witness = _parts_of(weight), weight._version_witness()
        ctx.held = parts, witness, version_of(witness)
        ctx.set_materialize_grads(False)
        return ctx.layer.multiply(x, parts, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        layer, parts = ctx.layer, _unpack(ctx)
        if grad is None:
            return None, None, None
        if _is_watched(grad):
            return _gradients(ctx, grad, MXTensor(parts, layer.spec, layer.matmul.dtype, layer.matmul[1:3]))
        return _gradients(ctx, grad, layer.dequantize(parts), True)


def _unpack(ctx: Any) -> Sequence[torch.Tensor]:
    """Checks the held parts and lets them go, as autograd would saved tensors."""
    if ctx.held is None:
        raise RuntimeError("Trying to backward through the graph a second time; give the first retain_graph=True")
    parts, witness, version = ctx.held
    if not torch.compiler.is_compiling():
        if version_of(witness) != version:
            raise RuntimeError(
                "a packed weight that backward needs has been modified by an inplace operation since forward; "
                "call backward before writing to it"
            )
        if not backward_keeps_graph():
            ctx.held = None
    return parts


class _SavingLinear(torch.autograd.Function):
    """Saves what torch's own matmul would, since a checkpoint may run one of the two and recompute with the other."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, frozen: tuple[_Layer, MXTensor]) -> torch.Tensor:
        ctx.layer, weight = frozen
        ctx.save_for_backward(ctx.layer.transposed(weight))
        ctx.set_materialize_grads(False)
        return ctx.layer.multiply(x, _parts_of(weight), bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        layer, (saved,) = ctx.layer, ctx.saved_tensors
        if grad is None:
            return None, None, None
        if _is_watched(grad) or not layer.can_dequantize(saved):
            return _gradients(ctx, grad, saved.t())
        return _gradients(ctx, grad, layer.dequantize(_parts_of(saved)), True)


_frozen_linear, _saving_linear = direct_apply(_FrozenLinear), direct_apply(_SavingLinear)
