"""The weight that a product reads."""

import torch

from .recipe import Cast


def values_for(weight: torch.Tensor, product: str, cast: Cast) -> tuple[torch.Tensor, Cast]:
    """The plain [N, K] values of `weight` for "output" or "input_gradient", and how that product casts them."""
    return weight, cast
