"""How a layer in training casts its operands, in strings and numbers only, because compiled graphs guard on them."""

from typing import NamedTuple

OPERANDS = ("activation", "weight", "gradient")
PRODUCTS = ("output", "input_gradient", "weight_gradient")


class Cast(NamedTuple):
    format: str
    rounding: str
    stochastic: bool = False

    def __str__(self) -> str:
        return f"{self.format}/{self.rounding}" + "/stochastic" * self.stochastic


class Recipe(NamedTuple):
    activation: Cast
    weight: Cast
    gradient: Cast
    high_precision: tuple[str, ...]
    block_size: int
