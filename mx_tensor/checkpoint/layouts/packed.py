"""Where a layout keeps one MXTensor, and how to put it together."""

from typing import NamedTuple

import torch

from ...numerics.formats import as_format
from ...numerics.parts import stored_lengths
from ...tensor.core import MXTensor
from ...tensor.spec import Spec


class Packed(NamedTuple):
    """In every layout, the stored parts have the block axis last."""

    data_name: str
    scale_name: str
    spec: Spec
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def other_axes(self) -> tuple[int, ...]:
        return self.shape[: self.spec.axis] + self.shape[self.spec.axis + 1 :]

    @property
    def lengths(self) -> tuple[int, int]:
        """Bytes of elements, and of scales, along the block axis."""
        return stored_lengths(self.shape[self.spec.axis], as_format(self.spec.format), self.spec.block_size)

    def assemble(self, data: torch.Tensor, scale: torch.Tensor) -> MXTensor:
        data, scale = (
            part.view(torch.uint8).view(*self.other_axes, length).movedim(-1, self.spec.axis)
            for part, length in zip((data, scale), self.lengths, strict=True)
        )
        return MXTensor((data, scale), self.spec, self.dtype, self.shape)


def stored_parts(t: MXTensor) -> tuple[torch.Tensor, torch.Tensor]:
    return t._data.movedim(t.axis, -1).contiguous(), t._scale.movedim(t.axis, -1).contiguous()
