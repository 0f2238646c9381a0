"""A matmul with a packed weight, as frozen and hashable values that hold no tensor."""

import functools
from typing import NamedTuple

import torch

from .formats import Format, as_format
from .rounding import Rounding, as_rounding

NamedSettings = tuple[str, int, str | None, str, str]
"""Settings as custom ops take them, and as compiled graphs guard on them."""


class Settings(NamedTuple):
    weight: Format
    block_size: int = 32
    activation: Format | None = None
    """The format that the input is cast to first, with `rounding`."""
    rounding: Rounding = Rounding.FLOOR
    backend: str = "auto"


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
    return Settings(as_format(weight), block_size, *cast, backend)
