"""Quantization-aware training: the forward pass of inference, and a backward pass straight through its casts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..backends import ops
from ..numerics.formats import as_format
from ..numerics.hadamard import tagged
from ..numerics.settings import NamedSettings, activation_block_size
from .fake_quantize import fake_quantize_rows
from .operands import in_common_dtype, on_rows
from .recipe import Cast


class QATRecipe(NamedTuple):
    """Holds only strings and numbers, because compiled graphs guard on it."""

    weight: Cast
    activation: Cast | None
    block_size: int
    backend: str
    hadamard: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Releases that lack the last field can read a model that does not use it.
        return QATRecipe, self[:-1] if self.hadamard is None else tuple(self)

    @property
    def named_settings(self) -> NamedSettings:
        activation, rounding = (None, "floor") if self.activation is None else self.activation[:2]
        return tagged(self.weight.format, self.hadamard), self.block_size, activation, rounding, self.backend


def saved_input(x: torch.Tensor, recipe: QATRecipe) -> list[torch.Tensor]:
    """For the weight's gradient. It is packed if the recipe casts it."""
    if (activation := recipe.activation) is None:
        return [x]
    formats = as_format(recipe.weight.format), as_format(activation.format)
    return activation.packed(x, activation_block_size(*formats, recipe.block_size))


def restored_input(saved: Sequence[torch.Tensor], recipe: QATRecipe, width: int, dtype: torch.dtype) -> torch.Tensor:
    if recipe.activation is None:
        return saved[0]
    return ops.dequantize(saved[0], saved[1], recipe.activation.format, width, dtype, *saved[2:])


class _Linear(torch.autograd.Function):
    """For a matrix `x` and a bias in the dtype to compute in. The weight is cast from its own, as quantize_ does.

    This is a matmul of fake-quantized operands. Forward keeps them packed, since only that gives the bits of inference.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        tensor_scale: torch.Tensor | None,
        recipe: QATRecipe,
        trains: bool,
    ) -> torch.Tensor:
        saved_x = saved_input(x, recipe) if trains and ctx.needs_input_grad[1] else []
        ctx.recipe, ctx.weight_dtype, ctx.width = recipe, weight.dtype, weight.shape[1]
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, tensor_scale, *saved_x)
        data, scale, *floats = recipe.weight.packed(weight, recipe.block_size, None, tensor_scale)
        return ops.linear(x, data, scale, bias, *recipe.named_settings, *floats)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, (weight, tensor_scale, *saved_x) = ctx.recipe, ctx.saved_tensors
        x = restored_input(saved_x, recipe, ctx.width, grad.dtype) if saved_x else None
        if weight is not None:
            weight = fake_quantize_rows(weight, recipe.weight, recipe.block_size, grad.dtype, None, tensor_scale)
        return (
            None if weight is None else grad @ weight,
            None if x is None else (grad.t() @ x).to(ctx.weight_dtype),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
            None,
        )


def rounded_rows(rows: torch.Tensor, recipe: QATRecipe, tensor_scale: torch.Tensor | None) -> torch.Tensor:
    """Rows that were looked up in a weight, as its packed form would give them."""
    if (size := recipe.hadamard) is None:
        return fake_quantize_rows(rows, recipe.weight, recipe.block_size, rows.dtype, None, tensor_scale)
    wide = torch.promote_types(rows.dtype, torch.float32)
    rounded = fake_quantize_rows(ops.rotate(rows, size), recipe.weight, recipe.block_size, wide, None, tensor_scale)
    return ops.rotate(rounded, size).to(rows.dtype)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: QATRecipe,
    dtype: torch.dtype,
    tensor_scale: torch.Tensor | None,
) -> torch.Tensor:
    """`dtype` is the one that the layer computes in, unless autocast chooses."""
    x, bias = in_common_dtype(x, weight, bias, dtype)
    if (size := recipe.hadamard) is not None:
        # Rotating apart gives the bits of inference, and autograd then turns the gradients back.
        x, weight = ops.rotate(x, size), ops.rotate(weight, size)
        recipe = QATRecipe(recipe.weight, recipe.activation, recipe.block_size, recipe.backend)
    return on_rows(lambda rows: _Linear.apply(rows, weight, bias, tensor_scale, recipe, torch.is_grad_enabled()), x)
