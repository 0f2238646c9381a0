"""The layer that an nn.Linear becomes for training. Only its class changes, so its parameters are the same objects."""

import torch
from torch import nn

from ..tensor.core import MXTensor
from . import products
from .parallel import on_shards
from .recipe import OPERANDS, Recipe


class MXTrainingLinear(nn.Linear):
    mx_recipe: Recipe

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input.dequantize() if isinstance(input, MXTensor) else input
        return on_shards(lambda *operands: products.linear(*operands, self.mx_recipe), x, self.weight, self.bias)

    def extra_repr(self) -> str:
        recipe = self.mx_recipe
        casts = (f"{name}={getattr(recipe, name)}" for name in OPERANDS)
        kept = [f"high_precision={recipe.high_precision}"] if recipe.high_precision else []
        return ", ".join([super().extra_repr(), *casts, *kept])


def start_training(layer: nn.Module, recipe: Recipe) -> None:
    layer.__class__ = MXTrainingLinear
    vars(layer)["mx_recipe"] = recipe


def stop_training(layer: nn.Module) -> None:
    if type(layer) is MXTrainingLinear:
        layer.__class__ = nn.Linear  # type: ignore[assignment]
        del layer.mx_recipe
