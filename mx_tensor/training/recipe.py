"""How a layer in training casts its operands, in strings and numbers only, because compiled graphs guard on them."""

from typing import NamedTuple

import torch

from ..backends import ops

OPERANDS = ("activation", "weight", "gradient")
MATMULS = ("output", "input_gradient", "weight_gradient")


class Cast(NamedTuple):
    format: str
    rounding: str
    stochastic: bool = False

    def __str__(self) -> str:
        return f"{self.format}/{self.rounding}" + "/stochastic" * self.stochastic

    def packed(self, t: torch.Tensor, block_size: int, seed: torch.Tensor | None = None) -> list[torch.Tensor]:
        return list(ops.quantize(t, self.format, self.rounding, block_size, seed))

    def rounded(
        self, t: torch.Tensor, block_size: int, dtype: torch.dtype, seed: torch.Tensor | None = None
    ) -> torch.Tensor:
        return ops.dequantize(*self.packed(t, block_size, seed), self.format, t.shape[-1], dtype)


class Recipe(NamedTuple):
    activation: Cast
    weight: Cast
    gradient: Cast
    high_precision: tuple[str, ...]
    block_size: int
