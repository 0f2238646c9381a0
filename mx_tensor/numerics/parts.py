"""The tensors in which MX values are stored. Other code maps over them, and names one only where it means that one."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .formats import Format

NAMES = ("data", "scale", "tensor_scale", "activation_scale")
PUBLIC_NAMES = ("qdata", "scale", "tensor_scale")
"""As attributes of an MXTensor."""


class Parts(tuple[torch.Tensor, ...]):
    """As many of NAMES as a tensor has, so code that takes it for the first two fails on one that has more.

    Those two are uint8, since Triton, gloo and Inductor's CPU backend reject float8_e8m0fnu. The others are float32,
    with a length of 1 along the block axis, as `tensor_scale.py` explains.
    """

    __slots__ = ()

    def __new__(cls, *parts: torch.Tensor | None) -> "Parts":
        return tuple.__new__(cls, [part for part in parts if part is not None])

    def __getnewargs__(self) -> tuple[torch.Tensor, ...]:
        return tuple(self)

    @property
    def data(self) -> torch.Tensor:
        """The packed elements."""
        return self[0]

    @property
    def scale(self) -> torch.Tensor:
        """A byte for each block."""
        return self[1]

    @property
    def tensor_scale(self) -> torch.Tensor | None:
        return self[2] if len(self) > 2 else None

    @property
    def activation_scale(self) -> torch.Tensor | None:
        """A calibrated tensor scale for the input of a matmul. All the rows of a matrix have the same."""
        return self[3] if len(self) > 3 else None

    @property
    def blocks(self) -> "Parts":
        return Parts(self[0], self[1])

    @property
    def floats(self) -> tuple[torch.Tensor, ...]:
        return self[2:]

    @property
    def for_kernel(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The data, the scales, and the tensor scale or None."""
        return self[0], self[1], self.tensor_scale

    def map(self, function: Callable[..., torch.Tensor], *others: Iterable[Any]) -> "Parts":
        """`function(part, *its counterparts)` for each part."""
        return Parts(*[function(*each) for each in zip(self, *others, strict=True)])

    def at(self, index: Any) -> "Parts":
        return self.map(lambda part: part[index])


def stored_lengths(length: int, fmt: Format, block_size: int) -> tuple[int, int]:
    """The bytes of elements, and of scales, that hold `length` values along the block axis."""
    blocks = (length + block_size - 1) // block_size
    return blocks * (block_size * fmt.bits // 8), blocks


def empty_parts(x: torch.Tensor, fmt: Format, block_size: int) -> Parts:
    """The blocks of a cast of `x` along its last axis."""
    return Parts(
        *(x.new_empty(*x.shape[:-1], n, dtype=torch.uint8) for n in stored_lengths(x.shape[-1], fmt, block_size))
    )


def block_size_of(parts: Parts, fmt: Format) -> int:
    """Of parts whose blocks run along the last axis."""
    return parts.data.shape[-1] * 8 // fmt.bits // parts.scale.shape[-1]
