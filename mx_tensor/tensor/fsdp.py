"""What a rank gives to FSDP2's all-gather: several tensors of bytes as one, as a world of one rank takes only one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..torch_internals import all_gather_input_class


class Payload(NamedTuple):
    """For an FSDP2 without a record of its own for such a payload.

    It asks an input only for these two methods, and refuses an uneven shard's unless it has the dense size.
    """

    payload: torch.Tensor
    dense_shape: torch.Size

    def size(self) -> torch.Size:
        return self.dense_shape

    def view(self, length: int) -> torch.Tensor:
        return self.payload.view(length)


def wrap(parts: Sequence[torch.Tensor], dense_shape: Sequence[int]) -> Any:
    if (record := all_gather_input_class()) is not None:
        return record(torch.cat([part.flatten() for part in parts]), dim=0)
    # FSDP2 views what it has gathered as rows of the dense width.
    padding = -sum(part.numel() for part in parts) % math.prod(dense_shape[1:])
    return Payload(
        torch.cat([*(part.flatten() for part in parts), parts[0].new_zeros(padding)]), torch.Size(dense_shape)
    )


def unwrap(gathered: torch.Tensor, ranks: int, shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
    """A view for each part, with the ranks as a new first axis."""
    lengths = [shape.numel() for shape in shapes]
    pieces = gathered.view(ranks, -1)[:, : sum(lengths)].split(lengths, 1)
    return [piece.unflatten(1, shape) for piece, shape in zip(pieces, shapes, strict=True)]


def release(gathered: torch.Tensor) -> None:
    """FSDP2 would keep it until it reshards. It allocates the storage again before each all-gather."""
    gathered.untyped_storage().resize_(0)
