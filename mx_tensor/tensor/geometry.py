"""Shapes and strides, as torch would give them for a dense tensor."""

from collections.abc import Sequence

import torch


def meta_twin(t: torch.Tensor) -> torch.Tensor:
    """A tensor without data, on which torch checks an op's arguments and works out its result's geometry."""
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")


def extent(t: torch.Tensor) -> int:
    """The elements of storage from its first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True)) if t.numel() else 0


def memory_order(strides: Sequence[int], axis: int) -> list[int]:
    """The axes of a packed part from outermost to innermost: as `strides` has them, but the block axis last."""
    order: list[int] = []
    # By insertion, since a symbolic stride can be compared but sorted() is not traced.
    for dim, stride in enumerate(strides):
        if dim != axis:
            order.insert(sum(bool(strides[other] >= stride) for other in order), dim)
    return [*order, axis]
