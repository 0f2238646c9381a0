"""What a layer becomes for training. Only its class changes, so its parameters are the same objects."""

from typing import Any

import torch
from torch import nn

from ..tensor.convert import tensor_scale_of
from ..tensor.core import MXTensor
from . import matmuls, qat
from .mixins import Mixin, with_mixin
from .parallel import largest_over_shards, on_shards
from .qat import QATRecipe
from .recipe import OPERANDS, Recipe

AnyRecipe = Recipe | QATRecipe


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: AnyRecipe,
    tensor_scale: torch.Tensor | None,
    dtype: Any = None,
) -> torch.Tensor:
    """`F.linear(x, weight.to(dtype), bias)` by the recipe."""
    x, size = x.dequantize() if isinstance(x, MXTensor) else x, recipe.block_size
    if isinstance(recipe, QATRecipe):
        size = max(size, recipe.hadamard or 0)
        return on_shards(
            lambda x, w, b: qat.linear(x, w, b, recipe, dtype or w.dtype, tensor_scale), x, weight, bias, size
        )
    weight = weight if dtype in (None, weight.dtype) else weight.to(dtype)
    return on_shards(lambda x, w, b: matmuls.linear(x, w, b, recipe), x, weight, bias, size)


def tensor_scale_for(recipe: AnyRecipe | None, *weights: torch.Tensor) -> torch.Tensor | None:
    """The one that quantize_ would give to these weights now, if their format has one."""
    if recipe is None or not recipe.weight.has_tensor_scale:
        return None
    # Another layer's weight may have been packed since.
    plain = [weights[0], *(weight for weight in weights[1:] if not isinstance(weight, MXTensor))]
    if len({weight.is_meta for weight in plain}) > 1:
        raise RuntimeError(
            "in QAT this layer shares its tensor scale with one whose weight is offloaded; keep the two together, "
            "as with accelerate's preload_module_classes"
        )
    scales = [largest_over_shards(tensor_scale_of, weight).to(weights[0].device) for weight in plain]
    return torch.stack(scales).amax()


def describe(recipe: AnyRecipe) -> str:
    if isinstance(recipe, QATRecipe):
        given = (f"{name}={value}" for name in ("weight", "activation", "hadamard") if (value := getattr(recipe, name)))
        return ", ".join(["qat", *given])
    casts = (f"{name}={getattr(recipe, name)}" for name in OPERANDS)
    kept = [f"high_precision={recipe.high_precision}"] if recipe.high_precision else []
    return ", ".join([*casts, *kept])


class TrainingLayer(Mixin):
    """Has `mx_recipe` or, for quantization-aware training, `mx_qat_recipe`."""

    _prefix = "MXTraining"
    weight: torch.Tensor
    bias: torch.Tensor | None
    mx_recipe: Recipe
    mx_qat_recipe: QATRecipe | None = None
    mx_siblings: tuple[Any, ...] = ()
    """The layers with which it shares a tensor scale."""

    def _recipe_in_use(self) -> AnyRecipe:
        return self.mx_recipe if self.mx_qat_recipe is None else self.mx_qat_recipe

    def _tensor_scale(self) -> torch.Tensor | None:
        return tensor_scale_for(self.mx_qat_recipe, self.weight, *[layer.weight for layer in self.mx_siblings])

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), describe(self._recipe_in_use())]))


class ProjectionsInTraining(Mixin):
    """A module with several weights. Those that train have a recipe each, by their attribute."""

    _prefix = "MXTraining"
    mx_projection_recipes: dict[str, AnyRecipe]

    def extra_repr(self) -> str:
        recipes = self.mx_projection_recipes.items()
        return "\n".join(f"{name.removesuffix('_weight')}: {describe(recipe)}" for name, recipe in recipes)


class LinearForward(TrainingLayer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return multiply(input, self.weight, self.bias, self._recipe_in_use(), self._tensor_scale())


class Conv1DForward(TrainingLayer):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return multiply(x, self.weight.t(), self.bias, self._recipe_in_use(), self._tensor_scale())

    def __repr__(self) -> str:
        nx, nf = self.weight.shape
        return f"{type(self).__name__}(nf={nf}, nx={nx}, {describe(self._recipe_in_use())})"


# Pickled models may name this class.
MXTrainingLinear = with_mixin(LinearForward, nn.Linear)
