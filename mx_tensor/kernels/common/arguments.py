"""Passing MX parts to Triton kernels. Nothing here needs Triton."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...numerics.formats import Format
from ...numerics.parts import Parts

PackedCall = Callable[[torch.Tensor, Sequence[torch.Tensor], torch.Tensor | None], torch.Tensor]
"""A matmul of known shapes. Takes the input, the weight's parts, and the bias or None, all contiguous."""


def as_bytes(t: torch.Tensor) -> torch.Tensor:
    """A uint8 view of a tensor of one-byte elements, such as an MXTensor's `scale` or `qdata`. Nothing is copied.

    Triton refuses `float8_e8m0fnu` everywhere, and other fp8 types on GPUs that lack them. It takes bytes anywhere.
    """
    if not isinstance(t, torch.Tensor) or t.itemsize != 1:
        found = f"a {type(t).__name__} of {t.dtype}" if isinstance(t, torch.Tensor) else type(t).__name__
        raise TypeError(
            f"as_bytes takes a tensor of one-byte elements, not {found}; for an MXTensor, pass its qdata or its scale"
        )
    return t if t.dtype == torch.uint8 else t.view(torch.uint8)


class Operand(NamedTuple):
    """A packed matrix with blocks of the usual size along its rows. They may have their own dtypes, or be bytes."""

    data: torch.Tensor
    scale: torch.Tensor
    format: Format
    tensor_scale: torch.Tensor | None = None


class Lines(NamedTuple):
    """The rows or the columns of a matrix, cast and folded. Lines of zeros pad them to a multiple of 16."""

    data: torch.Tensor
    """Bytes of the cast's `folded_format`, a row for each line, in whole blocks."""
    block_scale: torch.Tensor
    """Scale bytes, written only for the lines that are not folded."""
    scale: torch.Tensor
    """A float32 for each line: its one scale, or 0 if it is not folded."""


GROUP_SPAN = 128
"""Each group's part of a column is padded with zeros to a multiple of this. An empty group gets one span too."""


def folded_format(fmt: Format) -> Format:
    """The fp8 format that holds every element of a float format."""
    return fmt if fmt.bits == 8 else Format.mxfp8_e4m3


def rows_are_aligned(t: torch.Tensor, alignment: int) -> bool:
    """Whether the rows of the matrix `t` are contiguous, and start at multiples of `alignment` bytes."""
    row_stride, step = t.stride()
    return step == 1 and row_stride != 0 and (row_stride * t.itemsize | t.data_ptr()) % alignment == 0


def with_rows_aligned(t: torch.Tensor, alignment: int = 1) -> torch.Tensor:
    """The matrix `t`, or a contiguous copy if its rows are not aligned."""
    return t if rows_are_aligned(t, alignment) else t.new_empty(t.shape).copy_(t)


def aligned_parts(weight: Parts, alignment: int) -> Parts:
    """Those that a kernel reads. Only the elements need `alignment`, since scales are read one or two at a time."""
    data, scale, tensor_scale = weight.for_kernel
    if tensor_scale is None:
        return Parts(with_rows_aligned(data, alignment), with_rows_aligned(scale))
    scale = with_rows_aligned(scale, 2 - scale.shape[1] % 2)
    return Parts(with_rows_aligned(data, alignment), scale, tensor_scale.contiguous())
