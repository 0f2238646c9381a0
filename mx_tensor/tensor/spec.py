"""Everything about an MXTensor that is not a tensor or torch's own metadata."""

from typing import NamedTuple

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

    @property
    def named_settings(self) -> NamedSettings:
        return self.format, self.block_size, self.activation, self.activation_rounding, self.backend
