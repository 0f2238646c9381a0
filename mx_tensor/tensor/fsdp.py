"""What a rank gives to FSDP2's all-gather: several tensors of bytes as one, as a world of one rank takes only one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..numerics.tensor_scale import common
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
    parts = [_copied(part).view(torch.uint8) if part.itemsize > 1 else part.flatten() for part in parts]
    if (record := all_gather_input_class()) is not None:
        return record(torch.cat(parts), dim=0)
    # FSDP2 views what it has gathered as rows of the dense width.
    padding = -sum(part.numel() for part in parts) % math.prod(dense_shape[1:])
    return Payload(torch.cat([*parts, parts[0].new_zeros(padding)]), torch.Size(dense_shape))


def _copied(t: torch.Tensor) -> torch.Tensor:
    """Flat and aligned, so that it can be viewed in another dtype."""
    return t.new_empty(t.shape).copy_(t).flatten()


def unwrap(gathered: torch.Tensor, ranks: int, shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
    """A view for each part, with the ranks as a new first axis."""
    lengths = [shape.numel() for shape in shapes]
    pieces = gathered.view(ranks, -1)[:, : sum(lengths)].split(lengths, 1)
    return [piece.unflatten(1, shape) for piece, shape in zip(pieces, shapes, strict=True)]


def joined(
    gathered: torch.Tensor, ranks: int, kinds: Sequence[tuple[torch.Size, torch.dtype]], axis: int
) -> Iterator[torch.Tensor]:
    """Each part of a packed tensor with this block axis, from the shape and the dtype of a rank's piece."""
    in_bytes = [torch.Size([*shape[:-1], shape[-1] * dtype.itemsize]) for shape, dtype in kinds]
    for pieces, (shape, dtype) in zip(unwrap(gathered, ranks, in_bytes), kinds, strict=True):
        if dtype == torch.uint8:
            yield pieces.flatten(0, 1)
            continue
        floats = _copied(pieces).view(dtype).view(ranks * shape[0], *shape[1:])
        if (part := common(floats, 0) if axis == 0 else floats) is None:
            raise RuntimeError(
                "the shards of an nvfp4 weight have different tensor scales, since each was cast alone; "
                "call quantize_ before fully_shard, and load only packed weights into it"
            )
        yield part


def release(gathered: torch.Tensor) -> None:
    """FSDP2 would keep it until it reshards. It allocates the storage again before each all-gather."""
    gathered.untyped_storage().resize_(0)
