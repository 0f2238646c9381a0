"""The three matmuls of a linear layer, each with its operands cast along the axis that it sums."""

from typing import Any

import torch
import torch.nn.functional as F

from .operands import in_common_dtype, on_rows
from .recipe import Recipe
from .routes import route_for


class _Linear(torch.autograd.Function):
    """For a matrix `x` and a bias in the dtype to compute in. The weight may be wider, and is cast from its own."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: Recipe, trains: bool
    ) -> torch.Tensor:
        route, kept = route_for(x, recipe), recipe.high_precision
        x_needs_grad, weight_needs_grad = ctx.needs_input_grad[:2] if trains else (False, False)
        saves_cast = weight_needs_grad and "weight_gradient" not in kept
        rows, columns = route.cast(x, recipe.activation, "output" not in kept, saves_cast, is_saved=True)
        ctx.recipe, ctx.weight_dtype, ctx.width = recipe, weight.dtype, weight.shape[1]
        # The weight is cast again for backward. It is there anyway, and a packed copy would add to it.
        ctx.save_for_backward(weight if x_needs_grad else None, *(columns or ([x] if weight_needs_grad else [])))
        if "output" in kept:
            return F.linear(x, weight.to(x.dtype), bias)
        return route.times_weight(rows, recipe.activation, x.shape[0], weight, recipe.weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, (weight, *saved), (m, n) = ctx.recipe, ctx.saved_tensors, grad.shape
        route, kept = route_for(grad, recipe), recipe.high_precision
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad[:3]
        wanted = x_needs_grad and "input_gradient" not in kept, weight_needs_grad and "weight_gradient" not in kept
        rows, columns = route.cast(grad, recipe.gradient, *wanted, is_saved=False)
        x_grad = weight_grad = None
        if x_needs_grad:
            if rows:
                x_grad = route.times_weight(rows, recipe.gradient, m, weight.t(), recipe.weight, None)
            else:
                x_grad = grad @ weight.to(grad.dtype)
        if weight_needs_grad:
            if columns:
                weight_grad = route.times_saved(columns, recipe.gradient, n, saved, recipe.activation, ctx.width)
            else:
                weight_grad = grad.t() @ saved[0]
            weight_grad = weight_grad.to(ctx.weight_dtype)
        return x_grad, weight_grad, grad.sum(0) if bias_needs_grad else None, None, None


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: Recipe) -> torch.Tensor:
    x, bias = in_common_dtype(x, weight, bias, weight.dtype)
    return on_rows(lambda rows: _Linear.apply(rows, weight, bias, recipe, torch.is_grad_enabled()), x)
