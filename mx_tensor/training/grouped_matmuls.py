"""The three matmuls of a stack of experts, in MX training and in QAT.

The rows are in the dtype to compute in, in groups that stop at `ends`. The stack is [experts, N, K], or [experts, K, N]
if it is transposed. It may be wider than the rows, and is cast from its own dtype.
"""

from typing import Any

import torch

from ..backends import groups, ops
from ..numerics.hadamard import tagged
from .grouped_routes import route_for
from .qat import QATRecipe, restored_input, saved_input
from .recipe import Recipe


def _plain_gradient(grad: torch.Tensor, x: torch.Tensor, ends: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    return groups.sum_over_dense_groups(*((x, grad) if is_transposed else (grad, x)), ends, 1)


def _rotated(t: torch.Tensor, recipe: QATRecipe) -> torch.Tensor:
    return t if recipe.hadamard is None else ops.rotate(t, recipe.hadamard)


class Train(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        stack: torch.Tensor,
        ends: torch.Tensor,
        is_transposed: bool,
        recipe: Recipe,
        trains: bool,
    ) -> torch.Tensor:
        route, kept = route_for(x, stack.shape, ends, recipe), recipe.high_precision
        x_needs_grad, stack_needs_grad = ctx.needs_input_grad[:2] if trains else (False, False)
        saves_cast = stack_needs_grad and "weight_gradient" not in kept
        rows, columns = route.cast(x, recipe.activation, "output" not in kept, saves_cast)
        if rows:
            surveys = x_needs_grad and "input_gradient" not in kept
            out, survey = route.times_stack(rows, x.shape[0], stack, is_transposed, recipe.weight, surveys, None)
        else:
            out, survey = groups.times_dense_stack(x, stack, ends, is_transposed), None
        ctx.recipe, ctx.is_transposed, ctx.stack_dtype, ctx.stack_shape = (
            recipe,
            is_transposed,
            stack.dtype,
            stack.shape,
        )
        # The stack is cast again for backward. It is there anyway, and a packed copy would add to it.
        saved_x = columns or ([x] if stack_needs_grad else [])
        ctx.save_for_backward(stack if x_needs_grad else None, survey, ends, *saved_x)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, is_transposed, (stack, survey, ends, *saved) = ctx.recipe, ctx.is_transposed, ctx.saved_tensors
        route, kept = route_for(grad, ctx.stack_shape, ends, recipe), recipe.high_precision
        x_needs_grad, stack_needs_grad = ctx.needs_input_grad[:2]
        wanted = x_needs_grad and "input_gradient" not in kept, stack_needs_grad and "weight_gradient" not in kept
        rows, columns = route.cast(grad, recipe.gradient, *wanted)
        x_grad = stack_grad = None
        if rows:
            x_grad, _ = route.times_stack(rows, grad.shape[0], stack, not is_transposed, recipe.weight, False, survey)
        elif x_needs_grad:
            x_grad = groups.times_dense_stack(grad, stack, ends, not is_transposed)
        if columns:
            of_grad, of_x = (columns, recipe.gradient), (saved, recipe.activation)
            stack_grad = route.over_groups(*((of_x, of_grad) if is_transposed else (of_grad, of_x)))
        elif stack_needs_grad:
            stack_grad = _plain_gradient(grad, saved[0], ends, is_transposed)
        return x_grad, None if stack_grad is None else stack_grad.to(ctx.stack_dtype), None, None, None, None


class QAT(torch.autograd.Function):
    """Forward is that of the packed experts, and backward goes straight through its casts.

    Unlike a layer's, it does the rotations itself. Given a rotated stack, it would have to save that copy for backward.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        stack: torch.Tensor,
        ends: torch.Tensor,
        is_transposed: bool,
        recipe: QATRecipe,
        trains: bool,
    ) -> torch.Tensor:
        weight, matrices = recipe.weight, _rotated(stack.mT if is_transposed else stack, recipe)
        saved_x = saved_input(_rotated(x, recipe), recipe) if trains and ctx.needs_input_grad[1] else []
        tensor_scale = ops.row_scales(matrices, weight.format).amax(1, True) if weight.has_tensor_scale else None
        ctx.recipe, ctx.is_transposed, ctx.stack_dtype, ctx.width = recipe, is_transposed, stack.dtype, x.shape[1]
        ctx.save_for_backward(stack if ctx.needs_input_grad[0] else None, tensor_scale, ends, *saved_x)
        data, scale, *floats = weight.packed(matrices, recipe.block_size, None, tensor_scale)
        return ops.grouped_linear(x, data, scale, ends, *recipe.named_settings, *[t.contiguous() for t in floats])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, is_transposed, (stack, tensor_scale, ends, *saved_x) = ctx.recipe, ctx.is_transposed, ctx.saved_tensors
        x_grad = stack_grad = None
        if stack is not None:
            fmt = tagged(recipe.weight.format, recipe.hadamard)
            cast = fmt, recipe.weight.rounding, recipe.block_size, None, tensor_scale
            x_grad = groups.times_rounded_stack(grad, stack, ends, not is_transposed, is_transposed, *cast)
        if saved_x:
            x = _rotated(restored_input(saved_x, recipe, ctx.width, grad.dtype), recipe)
            stack_grad = _plain_gradient(grad, x, ends, is_transposed).to(ctx.stack_dtype)
        return x_grad, stack_grad, None, None, None, None


class AddBias(torch.autograd.Function):
    """The backward of indexing would add an expert's rows one after another, which on a GPU takes milliseconds."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, bias: torch.Tensor, ends: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(ends)
        return rows + bias[chosen]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (ends,), ones = ctx.saved_tensors, grad.new_ones(grad.shape[0], 1)
        bias_grad = groups.sum_over_dense_groups(ones, grad, ends, 1)[:, 0] if ctx.needs_input_grad[1] else None
        return grad, bias_grad, None, None
