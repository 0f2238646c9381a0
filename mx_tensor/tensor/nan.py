"""The check for NaN, on packed and plain tensors."""

import torch

from ..backends import ops
from ..numerics.nan import NAN_TESTS
from ..numerics.scales import NAN_SCALE
from .core import MXTensor
from .spec import Window

_GATHERED_AT_ONCE = 1 << 16


def has_nan(t: torch.Tensor) -> torch.Tensor:
    """Whether any value of `t` is NaN, as a 0-d bool tensor on its device. Inf is not NaN, and nor is an integer.

    An MXTensor is read packed. Nothing waits for the device, and no temporary grows with `t`.
    """
    if isinstance(t, MXTensor):
        return _in_parts(t)
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"has_nan takes a tensor, not {type(t).__name__}; for a model, call it on each parameter")
    if t.layout != torch.strided or t.is_nested:
        raise TypeError("has_nan takes a strided tensor; for a sparse or nested one, pass its values()")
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
    spec, element_dtype = t._spec, t.format.storage_dtype
    if spec.window is not None and not _covers_its_base(t, spec.window):
        return _in_window(t, spec.window)
    found = ops.has_nan(t._scale, torch.float8_e8m0fnu)
    if element_dtype not in NAN_TESTS:
        return found
    # Foreign data may hold anything in the padding of a short block.
    length = (t.shape if spec.window is None else spec.window.base_shape)[spec.axis]
    return found | ops.has_nan(t._data.narrow(spec.axis, 0, length), element_dtype)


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


def _in_window(t: MXTensor, window: Window) -> torch.Tensor:
    """Gathers the scale and the element of each value, since a NaN elsewhere in the base does not count."""
    axis, element_dtype = t._spec.axis, t.format.storage_dtype
    found = t._scale.new_zeros((), dtype=torch.bool)
    for start in range(0, t.numel(), _GATHERED_AT_ONCE):
        rest = torch.arange(start, min(start + _GATHERED_AT_ONCE, t.numel()), device=t.device)
        offset = torch.full_like(rest, window.offset)
        for size, stride in zip(t.shape, t.stride(), strict=True):
            offset, rest = offset + rest % size * stride, rest // size
        place = [torch.zeros_like(offset)] * len(window.base_shape)
        for stride, dim in sorted(zip(window.base_stride, range(len(place)), strict=True), reverse=True):
            if stride != 0 and window.base_shape[dim] != 1:
                place[dim], offset = offset // stride, offset % stride
        if element_dtype in NAN_TESTS:
            found = found | ops.has_nan(t._data[tuple(place)], element_dtype)
        place[axis] = place[axis] // t.block_size
        found = found | (t._scale[tuple(place)] == NAN_SCALE).any()
    return found
