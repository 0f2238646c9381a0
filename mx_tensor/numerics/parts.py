"""The tensors in which MX values are stored. Other code maps over them, and names one only where it means that one."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .formats import Format


class Parts(NamedTuple):
    """Each is uint8, since Triton, gloo and Inductor's CPU backend reject float8_e8m0fnu."""

    data: torch.Tensor
    """The packed elements."""
    scale: torch.Tensor
    """A byte for each block."""

    def map(self, function: Callable[..., torch.Tensor], *others: Iterable[Any]) -> "Parts":
        """`function(part, *its counterparts)` for each part."""
        return Parts(*[function(*each) for each in zip(self, *others, strict=True)])

    def at(self, index: Any) -> "Parts":
        return self.map(lambda part: part[index])


PUBLIC_NAMES = ("qdata", "scale")
"""Of the parts, as attributes of an MXTensor and in pickles."""


def stored_lengths(length: int, fmt: Format, block_size: int) -> tuple[int, int]:
    """The bytes of each part that hold `length` values along the block axis."""
    blocks = (length + block_size - 1) // block_size
    return blocks * (block_size * fmt.bits // 8), blocks


def empty_parts(x: torch.Tensor, fmt: Format, block_size: int) -> Parts:
    """For a cast of `x` along its last axis."""
    return Parts(
        *(x.new_empty(*x.shape[:-1], n, dtype=torch.uint8) for n in stored_lengths(x.shape[-1], fmt, block_size))
    )


def block_size_of(parts: Parts, fmt: Format) -> int:
    """Of parts whose blocks run along the last axis."""
    return parts.data.shape[-1] * 8 // fmt.bits // parts.scale.shape[-1]
