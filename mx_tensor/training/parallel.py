"""A layer's products when its operands are DTensors."""

from collections.abc import Callable

import torch

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def on_shards(linear: Linear, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`linear(x, weight, bias)`, which is differentiable and knows nothing of DTensor, on this rank's shards."""
    return linear(x, weight, bias)
