"""Quantization-aware training: the forward pass of inference, and a backward pass straight through its casts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..backends import ops
from ..numerics.settings import NamedSettings
from .operands import in_common_dtype, on_rows
from .recipe import Cast


class QATRecipe(NamedTuple):
    """Holds only strings and numbers, because compiled graphs guard on it."""

    weight: Cast
    activation: Cast | None
    block_size: int
    backend: str

    @property
    def named_settings(self) -> NamedSettings:
        activation, rounding = (None, "floor") if self.activation is None else self.activation[:2]
        return self.weight.format, self.block_size, activation, rounding, self.backend


class _Linear(torch.autograd.Function):
    """For a matrix `x` and a bias in the dtype to compute in. The weight is cast from its own, as quantize_ does."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: QATRecipe, trains: bool
    ) -> torch.Tensor:
        activation = recipe.activation
        saved_x: Sequence[Any] = [None]
        if trains and ctx.needs_input_grad[1]:
            saved_x = [x] if activation is None else activation.packed(x, recipe.block_size)
        ctx.recipe, ctx.weight_dtype, ctx.width = recipe, weight.dtype, weight.shape[1]
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, *saved_x)
        return ops.linear(x, *recipe.weight.packed(weight, recipe.block_size), bias, *recipe.named_settings)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, (weight, x, *other_parts) = ctx.recipe, ctx.saved_tensors
        if other_parts:
            x = ops.dequantize(x, *other_parts, recipe.activation.format, ctx.width, grad.dtype)
        return (
            None if weight is None else grad @ recipe.weight.rounded(weight, recipe.block_size, grad.dtype),
            None if x is None else (grad.t() @ x).to(ctx.weight_dtype),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, recipe: QATRecipe) -> torch.Tensor:
        return recipe.weight.rounded(rows, recipe.block_size, rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def rounded_rows(rows: torch.Tensor, recipe: QATRecipe) -> torch.Tensor:
    """Rows that were looked up in a weight, as its packed form would give them."""
    return _Rounded.apply(rows, recipe)


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: QATRecipe, dtype: torch.dtype
) -> torch.Tensor:
    """`dtype` is the one that the layer computes in, unless autocast chooses."""
    x, bias = in_common_dtype(x, weight, bias, dtype)
    return on_rows(lambda rows: _Linear.apply(rows, weight, bias, recipe, torch.is_grad_enabled()), x)
