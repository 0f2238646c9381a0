"""Casts along the last axis of any tensor, by a kernel where there is one. The bits are the same either way."""

import torch

from .. import kernels
from ..numerics.formats import Format, stored_lengths
from ..numerics.rounding import Rounding
from .hardware import hardware_of
from .matmul import reference


def empty_parts(x: torch.Tensor, fmt: Format, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    data_length, scale_length = stored_lengths(x.shape[-1], fmt, block_size)
    return (
        x.new_empty(*x.shape[:-1], data_length, dtype=torch.uint8),
        x.new_empty(*x.shape[:-1], scale_length, dtype=torch.uint8),
    )


def quantize(
    x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int, seed: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Contiguous bytes of packed elements and of scales. With a seed, elements are rounded at random."""
    if x.numel() == 0:
        return empty_parts(x, fmt, block_size)
    # The kernel would round float64 to float32 first.
    if hardware_of(x.device).prefers_kernels and x.dtype != torch.float64:
        data, scale = empty_parts(x, fmt, block_size)
        kernels.quantize.quantize(x, data, scale, fmt, rounding, block_size, seed)
        return data, scale
    data, scale = reference.quantize(x.reshape(-1, x.shape[-1]), fmt, rounding, block_size, seed)
    return data.view(*x.shape[:-1], -1), scale.view(*x.shape[:-1], -1)


def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: Format, length: int, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor of the first `length` values of each row."""
    shape = (*data.shape[:-1], length)
    if data.numel() == 0:
        return data.new_empty(shape, dtype=dtype)
    use_kernel = hardware_of(data.device).prefers_kernels and dtype != torch.float64
    decode = kernels.quantize.dequantize if use_kernel else reference.dequantize
    return decode(data.reshape(-1, data.shape[-1]), scale.reshape(-1, scale.shape[-1]), fmt, length, dtype).view(shape)
