"""How a layer in training casts its operands, in strings and numbers only, because compiled graphs guard on them."""

from typing import NamedTuple

import torch

from ..backends import ops
from ..numerics.formats import as_format

OPERANDS = ("activation", "weight", "gradient")
MATMULS = ("output", "input_gradient", "weight_gradient")


class Cast(NamedTuple):
    format: str
    rounding: str
    stochastic: bool = False

    def __str__(self) -> str:
        rule = "" if self.has_tensor_scale else f"/{self.rounding}"
        return self.format + rule + "/stochastic" * self.stochastic

    @property
    def has_tensor_scale(self) -> bool:
        return as_format(self.format).has_tensor_scale

    def packed(
        self,
        t: torch.Tensor,
        block_size: int,
        seed: torch.Tensor | None = None,
        tensor_scale: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """The parts. In a format that has a tensor scale, each row gets its own unless one is given."""
        floats = []
        if self.has_tensor_scale:
            shape = (*t.shape[:-1], 1)
            floats = [ops.row_scales(t, self.format) if tensor_scale is None else tensor_scale.expand(shape)]
        return [*ops.quantize(t, self.format, self.rounding, block_size, seed, *floats), *floats]

    def rounded(
        self,
        t: torch.Tensor,
        block_size: int,
        dtype: torch.dtype,
        seed: torch.Tensor | None = None,
        tensor_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        data, scale, *floats = self.packed(t, block_size, seed, tensor_scale)
        return ops.dequantize(data, scale, self.format, t.shape[-1], dtype, *floats)


class Recipe(NamedTuple):
    activation: Cast
    weight: Cast
    gradient: Cast
    high_precision: tuple[str, ...]
    block_size: int
