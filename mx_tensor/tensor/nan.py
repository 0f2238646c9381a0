"""The check for NaN, on packed and plain tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..backends import ops
from ..numerics.nan import NAN_TESTS
from .core import MXTensor
from .spec import Window

_GATHERED_ON_CPU, _GATHERED_ON_GPU = 1 << 16, 1 << 19


def has_nan(t: torch.Tensor) -> torch.Tensor:
    """Whether any value of `t` is NaN, as a 0-d bool tensor on its device. Inf is not NaN.

    An MXTensor is read packed. Nothing waits for the device, and no temporary grows with `t`. Integers are never NaN,
    so view raw bytes as the type that they hold.
    """
    if isinstance(t, MXTensor):
        return _in_parts(t)
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"has_nan takes a tensor, not {type(t).__name__}; for a model, call it on each parameter")
    if t.layout != torch.strided or t.is_nested:
        raise TypeError("has_nan takes a strided tensor; for a sparse or nested one, pass its values()")
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is not None and isinstance(t, distributed.DTensor):
        raise TypeError("has_nan does not communicate, so it cannot see all of a DTensor; pass its to_local()")
    if t.is_complex():
        t = torch.view_as_real(t.conj() if t.is_conj() else t)
    if t.dtype not in NAN_TESTS:
        return t.new_zeros((), dtype=torch.bool)
    return ops.has_nan(t.detach(), t.dtype)


def raise_if_nan(t: torch.Tensor, name: str) -> None:
    """Raises a ValueError that names `t` if it holds NaN. Unlike `has_nan`, this waits for the device."""
    found = has_nan(t)
    if not found.is_meta and found.item():
        kind = t.format if isinstance(t, MXTensor) else str(t.dtype).removeprefix("torch.")
        cast_note = ", or Inf before its cast" if isinstance(t, MXTensor) else ""
        raise ValueError(
            f"{name} ({kind}, shape {tuple(t.shape)}, on {t.device}) holds NaN; "
            f"find the step that gave NaN{cast_note}, or restore it from a checkpoint"
        )


def _in_parts(t: MXTensor) -> torch.Tensor:
    window = t._spec.window
    if window is None or _covers_its_base(t, window):
        shape = t.shape if window is None else window.base_shape
        return _in_box(t, [0] * len(shape), shape)
    if t.hadamard is not None:
        # A NaN outside the view spreads to it if they share a group.
        return ops.has_nan(t.dequantize(), t.dtype)
    box = _as_box(t, window)
    return _gathered(t, window) if box is None else _in_box(t, *box)


def _in_box(t: MXTensor, starts: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    """A box never takes in the padding of a short block, where foreign data may hold anything."""
    axis, element_dtype = t._spec.axis, t.format.storage_dtype
    elements = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    blocks = elements.copy()
    blocks[axis] = slice(starts[axis] // t.block_size, (elements[axis].stop + t.block_size - 1) // t.block_size)
    found = ops.has_nan(t._scale[tuple(blocks)], t.format.scale_type.dtype)
    return found | ops.has_nan(t._data[tuple(elements)], element_dtype) if element_dtype in NAN_TESTS else found


def _place_in_base(offset: Any, window: Window) -> list[Any]:
    """The index along each axis, of an offset or a tensor of them."""
    place = [offset * 0] * len(window.base_shape)
    for stride, dim in sorted(zip(window.base_stride, range(len(place)), strict=True), reverse=True):
        if stride != 0 and window.base_shape[dim] != 1:
            place[dim], offset = offset // stride, offset % stride
    return place


def _as_box(t: MXTensor, window: Window) -> tuple[list[int], list[int]] | None:
    """Where the view starts along each axis of its base and how far it runs, if it is made of plain slices."""
    starts, lengths = _place_in_base(window.offset, window), [1] * len(window.base_shape)
    unused = {stride: dim for dim, stride in enumerate(window.base_stride) if window.base_shape[dim] != 1}
    for size, stride in zip(t.shape, t.stride(), strict=True):
        if size != 1 and stride != 0:
            dim = unused.pop(stride, None)
            if dim is None or starts[dim] + size > window.base_shape[dim]:
                return None
            lengths[dim] = size
    return (starts, lengths) if t.numel() else None


def _covers_its_base(t: MXTensor, window: Window) -> bool:
    """Whether both fill the same stretch of memory, with no gap."""

    def filled(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
        length = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size != 1 and stride != 0:
                if stride != length:
                    return None
                length *= size
        return length

    length = filled(t.shape, t.stride())
    return t.numel() > 0 and length is not None and length == filled(window.base_shape, window.base_stride)


def _gathered(t: MXTensor, window: Window) -> torch.Tensor:
    """Gathers the scale and the element of each value, since a NaN elsewhere in the base does not count."""
    axis, element_dtype = t._spec.axis, t.format.storage_dtype
    found = t._scale.new_zeros((), dtype=torch.bool)
    step = _GATHERED_ON_CPU if t.is_cpu else _GATHERED_ON_GPU
    for start in range(0, t.numel(), step):
        rest = torch.arange(start, min(start + step, t.numel()), device=t.device)
        offset = torch.full_like(rest, window.offset)
        for size, stride in zip(t.shape, t.stride(), strict=True):
            offset, rest = offset + rest % size * stride, rest // size
        place = _place_in_base(offset, window)
        if element_dtype in NAN_TESTS:
            found = found | ops.has_nan(t._data[tuple(place)], element_dtype)
        place[axis] = place[axis] // t.block_size
        found = found | ops.has_nan(t._scale[tuple(place)], t.format.scale_type.dtype)
    return found
