"""The two ways to cast and multiply a layer's operands in training. A cast operand is a list of tensors."""

from typing import NamedTuple

import torch

from ..backends import ops, row_col
from ..numerics.stochastic import draw_seeds
from .recipe import Cast, Recipe

Operand = list[torch.Tensor]


def seeds_for(t: torch.Tensor, cast: Cast, count: int) -> torch.Tensor | None:
    """Drawn even if unused: a checkpoint runs forward with and without gradients, and dropout must repeat."""
    return draw_seeds(count, t.device) if cast.stochastic else None


class Folded(NamedTuple):
    """Casts an operand both ways at once, to what the fp8 tensor cores of Hopper and Ada take."""

    block_size: int
    dtype: torch.dtype

    def cast(self, t: torch.Tensor, cast: Cast, rows: bool, columns: bool, is_saved: bool) -> tuple[Operand, Operand]:
        """The rows and the columns of `t`, where asked for. If the columns are saved, they go on the right."""
        seeds = seeds_for(t, cast, 2)
        if not (rows or columns):
            return [], []
        fold = ops.undispatched(row_col.fold_both_ways, t)
        parts = fold(t, seeds, cast.format, cast.rounding, self.block_size, rows, columns)
        return parts[:3] if rows else [], parts[-3:] if columns else []

    def times_weight(
        self, left: Operand, left_cast: Cast, m: int, weight: torch.Tensor, cast: Cast, bias: torch.Tensor | None
    ) -> torch.Tensor:
        settings = left_cast.format, cast.format, cast.rounding, self.block_size
        multiply = ops.undispatched(row_col.folded_by_dense, left[0], weight, bias)
        return multiply(left, weight, m, self.dtype, bias, seeds_for(weight, cast, 2), *settings)

    def times_saved(self, left: Operand, left_cast: Cast, m: int, saved: Operand, cast: Cast, n: int) -> torch.Tensor:
        multiply = ops.undispatched(row_col.folded_by_folded, left[0], saved[0])
        return multiply(left, saved, left_cast.format, m, n, self.dtype)


class Routed(NamedTuple):
    """Takes the routes of inference, which cast the left operand themselves."""

    block_size: int

    def cast(self, t: torch.Tensor, cast: Cast, rows: bool, columns: bool, is_saved: bool) -> tuple[Operand, Operand]:
        seed = seeds_for(t, cast, 1)
        saved = cast.packed(t.t(), self.block_size, seed) if columns and is_saved else [t.t()]
        return [t] if rows else [], saved if columns else []

    def times_weight(
        self, left: Operand, left_cast: Cast, m: int, weight: torch.Tensor, cast: Cast, bias: torch.Tensor | None
    ) -> torch.Tensor:
        right = cast.packed(weight, self.block_size, seeds_for(weight, cast, 1))
        return self._multiply(left[0], left_cast, right, cast, bias)

    def times_saved(self, left: Operand, left_cast: Cast, m: int, saved: Operand, cast: Cast, n: int) -> torch.Tensor:
        return self._multiply(left[0], left_cast, saved, cast, None)

    def _multiply(
        self, left: torch.Tensor, left_cast: Cast, right: Operand, cast: Cast, bias: torch.Tensor | None
    ) -> torch.Tensor:
        rounding = left_cast.rounding
        if left_cast.stochastic:
            # The routes round to nearest. With rceil, that changes no value which has been cast before.
            left, rounding = (
                left_cast.rounded(left, self.block_size, left.dtype, seeds_for(left, left_cast, 1)),
                "rceil",
            )
        return ops.linear(left, *right, bias, cast.format, self.block_size, left_cast.format, rounding, "auto")


def route_for(t: torch.Tensor, recipe: Recipe) -> Folded | Routed:
    """Depends on no size, so that forward and backward agree, and a compiled graph holds for any number of tokens."""
    folds = row_col.serves(t.device, t.dtype, recipe.activation.format, recipe.weight.format, recipe.gradient.format)
    return Folded(recipe.block_size, t.dtype) if folds else Routed(recipe.block_size)
