"""A matmul with a packed weight, as frozen and hashable values that hold no tensor."""

import functools
from typing import NamedTuple

import torch

from .formats import Format, as_format
from .hadamard import untagged
from .rounding import Rounding, as_rounding

NamedSettings = tuple[str, int, str | None, str, str]
"""Settings as custom ops take them, and as compiled graphs guard on them. The weight's format is `tagged`."""


def activation_block_size(weight: Format, activation: Format, block_size: int) -> int:
    """That of the weight, unless the two have scales of different types."""
    return block_size if activation.has_tensor_scale == weight.has_tensor_scale else activation.scale_type.block_size


class Settings(NamedTuple):
    weight: Format
    block_size: int = 32
    activation: Format | None = None
    """The format that the input is cast to first, with `rounding`."""
    rounding: Rounding = Rounding.FLOOR
    backend: str = "auto"
    hadamard: int | None = None
    """The size of the groups in which the weight's parts are rotated. So is the input, before its cast."""

    @property
    def activation_block_size(self) -> int:
        return activation_block_size(self.weight, self.activation or self.weight, self.block_size)


class Matmul(NamedTuple):
    """An [m, k] input of `dtype` times the transpose of an [n, k] MX weight."""

    m: int
    n: int
    k: int
    dtype: torch.dtype
    settings: Settings
    has_bias: bool = False


@functools.cache
def resolve(weight: str, block_size: int, activation: str | None, rounding: str, backend: str) -> Settings:
    cast = None if activation is None else as_format(activation), as_rounding(rounding)
    fmt, hadamard = untagged(weight)
    return Settings(fmt, block_size, *cast, backend, hadamard)
