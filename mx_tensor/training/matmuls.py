"""The three matmuls of a linear layer, each with its operands cast along the axis that it sums."""

from typing import Any

import torch
import torch.nn.functional as F

from ..backends import row_col
from ..backends.linear import cached_with_routes
from ..backends.ops import needs_dispatcher
from ..backends.row_col_step import Step
from ..kernels.common.errors import CompileError
from ..numerics.formats import as_format
from ..numerics.rounding import as_rounding
from ..torch_internals import direct_apply, has_values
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
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _gradients(ctx, grad, ctx.saved_tensors)


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, grad: torch.Tensor, tensors: Any) -> tuple[Any, ...]:
    recipe, (weight, *saved), (m, n) = ctx.recipe, tensors, grad.shape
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


class _PreparedLinear(torch.autograd.Function):
    """`_Linear` by a `Step`, for an input of any rank. It saves the same, so a checkpoint may mix the two."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: Recipe, step: Step
    ) -> torch.Tensor:
        out, columns = step.forward(x, weight, bias)
        ctx.recipe, ctx.weight_dtype, ctx.width, ctx.step = recipe, weight.dtype, weight.shape[1], step
        ctx.save_for_backward(weight, *columns)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        step, tensors = ctx.step, ctx.saved_tensors  # A checkpoint lets them be unpacked only once.
        weight, *saved = tensors
        is_watched = needs_dispatcher(grad, *tensors) or torch.is_grad_enabled() or not has_values(grad)
        # Assigning to its data can change these since forward.
        is_same = (weight.shape, weight.dtype, weight.device) == (step.weight_shape, ctx.weight_dtype, grad.device)
        if is_watched or not is_same or not step.backward_pass.takes(grad, *tensors):
            x_grad, *others = _gradients(ctx, grad.reshape(-1, grad.shape[-1]), tensors)
            return x_grad.reshape(*grad.shape[:-1], ctx.width), *others
        x_grad, weight_grad = step.backward(grad, weight, saved)
        bias_grad = grad.view(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        # Autograd converts a gradient to the dtype of its weight.
        return x_grad, weight_grad, bias_grad, None, None


_prepared_linear = direct_apply(_PreparedLinear)


@cached_with_routes
def _step_for(
    device: torch.device,
    dtypes: tuple[torch.dtype, torch.dtype],
    x_shape: torch.Size,
    n: int,
    has_bias: bool,
    recipe: Recipe,
) -> Step | None:
    casts, (*batch, k) = recipe[:3], x_shape
    if recipe.high_precision or any(cast.stochastic for cast in casts) or 0 in (*x_shape, n) or n % 16 or k % 16:
        return None
    if not row_col.serves(device, dtypes[0], *(cast.format for cast in casts)):
        return None
    resolved = [(as_format(cast.format), as_rounding(cast.rounding), recipe.block_size) for cast in casts]
    try:
        return Step(device, dtypes, tuple(batch), (n, k), has_bias, resolved)
    except CompileError:
        return None


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: Recipe) -> torch.Tensor:
    x, bias = in_common_dtype(x, weight, bias, weight.dtype)
    trains = torch.is_grad_enabled()
    if not needs_dispatcher(x, weight, bias) and trains and x.requires_grad and weight.requires_grad:
        step = _step_for(x.device, (x.dtype, weight.dtype), x.shape, weight.shape[0], bias is not None, recipe)
        if step is not None and step.forward_pass.takes(x, weight, *(() if bias is None else (bias,))):
            return _prepared_linear(x, weight, bias, recipe, step)
    return on_rows(lambda rows: _Linear.apply(rows, weight, bias, recipe, trains), x)
