"""Everything about an MXTensor that is not a tensor or torch's own metadata."""

from typing import NamedTuple

from ..numerics.formats import as_format
from ..numerics.hadamard import tagged
from ..numerics.settings import NamedSettings


class Window(NamedTuple):
    """Places a view that cuts across blocks on the packed tensor whose parts it shares.

    The view is `base.dequantize().as_strided(view.shape, view.stride(), offset)`, where the dequantized base
    has this shape and these strides.
    """

    base_shape: tuple[int, ...]
    base_stride: tuple[int, ...]
    offset: int


class Spec(NamedTuple):
    """Holds only strings and numbers, because compiled graphs embed it and guard on it."""

    format: str
    axis: int
    """The block axis of the parts, never negative."""
    block_size: int
    rounding: str
    """How plain values are cast when they are copied in."""
    activation: str | None = None
    """The format that the other operand is cast to, in a matmul that sums along the block axis."""
    activation_rounding: str = "floor"
    backend: str = "auto"
    window: Window | None = None
    shares_tensor_scale: bool = False
    """Of a view of only some of each row's blocks. A write cannot change its tensor scale, which the others need."""
    hadamard: int | None = None
    """If given, the parts hold the values rotated in groups of this many, and the block axis is whole groups."""

    @property
    def grain(self) -> int:
        """Along the block axis, the parts can be cut only at multiples of this."""
        return max(self.block_size, self.hadamard or 0)

    @property
    def tagged_format(self) -> str:
        """For the custom ops."""
        return tagged(self.format, self.hadamard)

    @property
    def named_settings(self) -> NamedSettings:
        return self.tagged_format, self.block_size, self.activation, self.activation_rounding, self.backend

    @property
    def alone(self) -> "Spec":
        """For a tensor with parts of its own."""
        return self._replace(shares_tensor_scale=False)

    @property
    def stored_version(self) -> int:
        """The earliest version of our pickles, and of our files, that can hold it."""
        if self.hadamard is not None:
            return 3
        return 2 if any(as_format(name).has_tensor_scale for name in (self.format, self.activation) if name) else 1
