"""The three products of a linear layer, each with its operands cast along the axis that it sums."""

from typing import Any

import torch
import torch.nn.functional as F

from ..backends import ops
from .gathered import values_for
from .recipe import Cast, Recipe


def _packed(rows: torch.Tensor, cast: Cast, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    return ops.quantize(rows, cast.format, cast.rounding, recipe.block_size)


def _product(
    dense: torch.Tensor,
    dense_cast: Cast,
    packed: tuple[torch.Tensor, torch.Tensor],
    packed_cast: Cast,
    recipe: Recipe,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`dense @ packed.T + bias`. The route casts `dense`."""
    return ops.linear(dense, *packed, bias, packed_cast.format, recipe.block_size, *dense_cast[:2], "auto")


class _Linear(torch.autograd.Function):
    """For a matrix `x` and a bias in the dtype to compute in. The weight may be wider, and is cast from its own."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: Recipe, trains: bool
    ) -> torch.Tensor:
        def for_backward(t: torch.Tensor, cast: Cast, product: str, is_needed: bool) -> tuple[Any, Any]:
            if not (trains and is_needed):
                return None, None
            return (t, None) if product in recipe.high_precision else _packed(t.t(), cast, recipe)

        ctx.recipe, ctx.weight_dtype = recipe, weight.dtype
        ctx.save_for_backward(
            weight if ctx.needs_input_grad[0] else None,
            *for_backward(x, recipe.activation, "weight_gradient", ctx.needs_input_grad[1]),
        )
        weight, cast = values_for(weight, "output", recipe.weight)
        if "output" in recipe.high_precision:
            return F.linear(x, weight.to(x.dtype), bias)
        return _product(x, recipe.activation, _packed(weight, cast, recipe), recipe.weight, recipe, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, (weight, x, x_scale) = ctx.recipe, ctx.saved_tensors
        weight_scale = None
        if weight is not None:
            weight, cast = values_for(weight, "input_gradient", recipe.weight)
            if "input_gradient" not in recipe.high_precision:
                weight, weight_scale = _packed(weight.t(), cast, recipe)

        def times(left: torch.Tensor, saved: Any, scale: Any, cast: Cast) -> Any:
            if saved is None:
                return None
            if scale is None:
                return left @ saved.to(left.dtype)
            return _product(left, recipe.gradient, (saved, scale), cast, recipe)

        weight_grad = times(grad.t(), x, x_scale, recipe.activation)
        return (
            times(grad, weight, weight_scale, recipe.weight),
            None if weight_grad is None else weight_grad.to(ctx.weight_dtype),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: Recipe) -> torch.Tensor:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype != weight.dtype:
        raise RuntimeError(f"the weight has dtype {weight.dtype} and the input {x.dtype}; convert one, or use autocast")
    if x.device != weight.device:
        raise RuntimeError(f"the weight is on device {weight.device} and the input on {x.device}; move one with .to()")
    if x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"shapes cannot be multiplied: the layer takes {weight.shape[1]} features, not {x.shape[-1]}"
        )
    out = _Linear.apply(x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight, bias, recipe, torch.is_grad_enabled())
    return out.view(*x.shape[:-1], weight.shape[0])
