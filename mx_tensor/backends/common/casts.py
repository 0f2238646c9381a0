"""Casts along the last axis of any tensor, by a kernel where there is one. The bits are the same either way."""

from collections.abc import Callable

import torch

from ... import kernels
from ...numerics import tiled
from ...numerics.formats import Format
from ...numerics.parts import Parts, empty_parts, stored_lengths
from ...numerics.rounding import Rounding
from ...torch_internals import allocator, current_cuda_device, current_cuda_stream
from .hardware import hardware_of


def _takes_kernel(device: torch.device, dtype: torch.dtype, fmt: Format) -> bool:
    return hardware_of(device).prefers_kernels and kernels.why_none_for(dtype, fmt) is None


def quantize(
    x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int, seed: torch.Tensor | None = None
) -> Parts:
    """Contiguous parts. With a seed, elements are rounded at random."""
    if x.numel() == 0:
        return empty_parts(x, fmt, block_size)
    if _takes_kernel(x.device, x.dtype, fmt):
        return kernels.quantize.quantize(x, fmt, rounding, block_size, seed)
    parts = tiled.quantize(x.reshape(-1, x.shape[-1]), fmt, rounding, block_size, seed)
    return parts.map(lambda part: part.view(*x.shape[:-1], -1))


def dequantize(parts: Parts, fmt: Format, length: int, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor of the first `length` values of each row."""
    data, shape = parts.data, (*parts.data.shape[:-1], length)
    if data.numel() == 0:
        return data.new_empty(shape, dtype=dtype)
    decode = kernels.quantize.dequantize if _takes_kernel(data.device, dtype, fmt) else tiled.dequantize
    return decode(parts.map(lambda part: part.reshape(-1, part.shape[-1])), fmt, length, dtype).view(shape)


def prepare_dequantize(
    device: torch.device, shape: tuple[int, int], fmt: Format, block_size: int, dtype: torch.dtype
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """`dequantize` in the least host time, for a matrix that is not empty.

    It takes the data and the scales, each contiguous or the transposed view of that.
    """
    lengths = stored_lengths(shape[1], fmt, block_size)

    def anywhere(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        parts = Parts(data, scale).map(lambda part, length: part.as_strided((shape[0], length), (length, 1)), lengths)
        return dequantize(parts, fmt, shape[1], dtype)

    if not _takes_kernel(device, dtype, fmt):
        return anywhere
    launch = kernels.quantize.plan_dequantize(device, dtype, shape, lengths, fmt, block_size)
    empty, index = allocator(device, shape, dtype), device.index

    def by_kernel(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        data_at, scale_at, launcher = data.data_ptr(), scale.data_ptr(), launch.launcher
        if data_at % 4:
            return anywhere(data, scale)
        out = empty()
        if launcher is None or (data_at | scale_at) % 16 or current_cuda_device() != index:
            launch(data, scale, out)
        else:
            launcher.run(current_cuda_stream(index), data_at, scale_at, out.data_ptr())
        return out

    return by_kernel
