"""The two ways to cast and multiply the operands of experts in training, as `routes` has for a layer.

A matrix's rows are in groups that stop at `ends`, and the blocks of its columns start anew in each group. A product
with a stack sums `down` the columns of its matrices, or else along their rows.
"""

from typing import NamedTuple

import torch

from ..backends import groups, ops, row_col_groups
from .recipe import Cast, Recipe
from .routes import Operand, seeds_for

Product = tuple[torch.Tensor, torch.Tensor | None]
"""With what its read of the stack has found out for a cast along the other axis, if anything."""


class Folded(NamedTuple):
    """Casts an operand both ways at once, to what the fp8 tensor cores of Hopper take."""

    ends: torch.Tensor
    block_size: int
    dtype: torch.dtype

    def cast(self, t: torch.Tensor, cast: Cast, rows: bool, columns: bool) -> tuple[Operand, Operand]:
        seeds = seeds_for(t, cast, 2)
        if not (rows or columns):
            return [], []
        fold = ops.undispatched(row_col_groups.fold_groups, t)
        parts = fold(t, self.ends, seeds, cast.format, cast.rounding, self.block_size, rows, columns)
        return parts[:3] if rows else [], parts[-4:] if columns else []

    def times_stack(
        self,
        left: Operand,
        m: int,
        stack: torch.Tensor,
        down: bool,
        cast: Cast,
        surveys: bool,
        peaks: torch.Tensor | None,
    ) -> Product:
        multiply = ops.undispatched(row_col_groups.folded_by_stack, left[0], stack)
        surveys = surveys and row_col_groups.can_survey(stack.shape[2], down)
        settings = seeds_for(stack, cast, 2), cast.format, cast.rounding, self.block_size
        out, peaks = multiply(left, stack, self.ends, m, self.dtype, down, surveys, peaks, *settings)
        return out, peaks if surveys else None

    def over_groups(self, left: tuple[Operand, Cast], right: tuple[Operand, Cast]) -> torch.Tensor:
        multiply = ops.undispatched(row_col_groups.folded_over_groups, left[0][0], right[0][0])
        return multiply(left[0], right[0], self.dtype)


class Rounded(NamedTuple):
    """Rounds the operands to MX, and multiplies their values in the dtype to compute in."""

    ends: torch.Tensor
    block_size: int
    dtype: torch.dtype

    def cast(self, t: torch.Tensor, cast: Cast, rows: bool, columns: bool) -> tuple[Operand, Operand]:
        seeds, size = seeds_for(t, cast, 2), self.block_size
        along, down = (None, None) if seeds is None else (seeds[:1], seeds[1:])
        return (
            [cast.rounded(t, size, self.dtype, along)] if rows else [],
            cast.packed(groups.spread(t, self.ends, size).t(), size, down) if columns else [],
        )

    def times_stack(
        self,
        left: Operand,
        m: int,
        stack: torch.Tensor,
        down: bool,
        cast: Cast,
        surveys: bool,
        peaks: torch.Tensor | None,
    ) -> Product:
        settings = cast.format, cast.rounding, self.block_size, seeds_for(stack, cast, 1), None
        return groups.times_rounded_stack(left[0], stack, self.ends, down, down, *settings), None

    def over_groups(self, left: tuple[Operand, Cast], right: tuple[Operand, Cast]) -> torch.Tensor:
        size = self.block_size
        a, b = (
            ops.dequantize(data, scale, cast.format, scale.shape[1] * size, self.dtype).t()
            for (data, scale), cast in (left, right)
        )
        return groups.sum_over_dense_groups(a, b, groups.spread_ends(self.ends, size), size)


def route_for(t: torch.Tensor, stack_shape: torch.Size, ends: torch.Tensor, recipe: Recipe) -> Folded | Rounded:
    """Forward and backward agree, and a compiled graph holds for any number of tokens."""
    fits = t.shape[0] > 0 and all(width > 0 and width % 16 == 0 for width in stack_shape[1:])
    formats = recipe.activation.format, recipe.weight.format, recipe.gradient.format
    route = Folded if fits and row_col_groups.serves(t.device, t.dtype, *formats) else Rounded
    return route(ends, recipe.block_size, t.dtype)
