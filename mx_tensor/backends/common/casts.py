"""Casts along the last axis of any tensor, by a kernel where there is one. The bits are the same either way."""

from collections.abc import Callable, Sequence

import torch

from ... import kernels
from ...numerics import tiled
from ...numerics.formats import Format
from ...numerics.parts import Parts, empty_parts, stored_lengths
from ...numerics.rounding import Rounding
from ...numerics.tensor_scale import LEAST
from ...torch_internals import allocator, current_cuda_device, current_cuda_stream
from .hardware import hardware_of


def _takes_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return hardware_of(device).prefers_kernels and kernels.why_none_for(dtype) is None


def _as_matrix(t: torch.Tensor) -> torch.Tensor:
    return t.reshape(-1, t.shape[-1])


def row_scales(x: torch.Tensor, fmt: Format) -> torch.Tensor:
    """The tensor scale that each row would have alone, contiguous."""
    if x.numel() == 0:
        return x.new_full((*x.shape[:-1], 1), LEAST, dtype=torch.float32)
    if _takes_kernel(x.device, x.dtype):
        return kernels.quantize.row_scales(x, fmt)
    return tiled.row_scales(_as_matrix(x), fmt).view(*x.shape[:-1], 1)


def quantize(
    x: torch.Tensor,
    fmt: Format,
    rounding: Rounding,
    block_size: int,
    seed: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
) -> Parts:
    """Contiguous blocks. With a seed, elements are rounded at random. `tensor_scale` has one for each row."""
    _check_has_tensor_scale(fmt, tensor_scale)
    if x.numel() == 0:
        return empty_parts(x, fmt, block_size)
    tensor_scale = None if tensor_scale is None else _as_matrix(tensor_scale).contiguous()
    if _takes_kernel(x.device, x.dtype):
        return kernels.quantize.quantize(x, fmt, rounding, block_size, seed, tensor_scale)
    parts = tiled.quantize(_as_matrix(x), fmt, rounding, block_size, seed, tensor_scale)
    return parts.map(lambda part: part.view(*x.shape[:-1], -1))


def dequantize(parts: Parts, fmt: Format, length: int, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor of the first `length` values of each row."""
    _check_has_tensor_scale(fmt, parts.tensor_scale)
    data, shape = parts.data, (*parts.data.shape[:-1], length)
    if data.numel() == 0:
        return data.new_empty(shape, dtype=dtype)
    decode = kernels.quantize.dequantize if _takes_kernel(data.device, dtype) else tiled.dequantize
    return decode(parts.map(_as_matrix), fmt, length, dtype).view(shape)


def _check_has_tensor_scale(fmt: Format, tensor_scale: torch.Tensor | None) -> None:
    if fmt.has_tensor_scale != (tensor_scale is not None):
        raise ValueError(f"{fmt} {'needs its' if fmt.has_tensor_scale else 'has no'} tensor scale; use to_mx")


def prepare_dequantize(
    device: torch.device, shape: tuple[int, int], fmt: Format, block_size: int, dtype: torch.dtype
) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
    """`dequantize` in the least host time, for a matrix that is not empty.

    It takes the parts, each contiguous or the transposed view of that.
    """
    lengths = stored_lengths(shape[1], fmt, block_size)

    def anywhere(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        rows = (part.as_strided((shape[0], n), (n, 1)) for part, n in zip(parts, (*lengths, 1), strict=False))
        return dequantize(Parts(*rows), fmt, shape[1], dtype)

    if not _takes_kernel(device, dtype):
        return anywhere
    launch = kernels.quantize.plan_dequantize(device, dtype, shape, lengths, fmt, block_size)
    empty, index, has_tensor_scale = allocator(device, shape, dtype), device.index, fmt.has_tensor_scale

    def by_kernel(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        data_at, scale_at, launcher = parts[0].data_ptr(), parts[1].data_ptr(), launch.launcher
        tensor_scale_at = parts[2].data_ptr() if has_tensor_scale else None
        if data_at % 4:
            return anywhere(parts)
        out = empty()
        if launcher is None or (data_at | scale_at | (tensor_scale_at or 0)) % 16 or current_cuda_device() != index:
            launch(*Parts(*parts).for_kernel, out)
        else:
            launcher.run(current_cuda_stream(index), data_at, scale_at, tensor_scale_at, out.data_ptr())
        return out

    return by_kernel
