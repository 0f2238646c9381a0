"""Casts along the last axis of any tensor, by a kernel where there is one. The bits are the same either way.

With `hadamard`, the blocks are those of the rotated values: a cast rotates first, and its inverse last.
"""

from collections.abc import Callable, Sequence

import torch

from ... import kernels
from ...kernels.cpu import calls as cpu
from ...numerics import tiled
from ...numerics.formats import Format
from ...numerics.hadamard import check_size
from ...numerics.parts import Parts, empty_parts, stored_lengths
from ...numerics.rounding import Rounding
from ...numerics.tensor_scale import LEAST
from ...torch_internals import allocator, current_cuda_device, current_cuda_stream
from .hardware import hardware_of


def takes_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return hardware_of(device).prefers_kernels and kernels.why_none_for(dtype) is None


def _takes_cpu_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return hardware_of(device).instruction_set is not None and kernels.why_none_for(dtype) is None


def _as_matrix(t: torch.Tensor) -> torch.Tensor:
    return t.reshape(-1, t.shape[-1])


def rotate(x: torch.Tensor, hadamard: int | None) -> torch.Tensor:
    """Contiguous, and rounded to the dtype of `x`. Without `hadamard`, it is `x` itself."""
    if hadamard is None:
        return x
    check_size(hadamard, x.shape[-1])
    if x.numel() == 0:
        return x.new_empty(x.shape)
    if takes_kernel(x.device, x.dtype):
        return kernels.activation_cast.cast(_as_matrix(x), None, Rounding.FLOOR, 32, hadamard=hadamard).view(x.shape)
    return tiled.rotate(_as_matrix(x), hadamard).view(x.shape)


def row_scales(x: torch.Tensor, fmt: Format, hadamard: int | None = None) -> torch.Tensor:
    """The tensor scale that each row would have alone, contiguous."""
    check_size(hadamard, x.shape[-1])
    if x.numel() == 0:
        return x.new_full((*x.shape[:-1], 1), LEAST, dtype=torch.float32)
    if takes_kernel(x.device, x.dtype):
        return kernels.quantize.row_scales(x, fmt, hadamard)
    return tiled.row_scales(_as_matrix(rotate(x, hadamard)), fmt).view(*x.shape[:-1], 1)


def quantize(
    x: torch.Tensor,
    fmt: Format,
    rounding: Rounding,
    block_size: int,
    seed: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
    hadamard: int | None = None,
) -> Parts:
    """Contiguous blocks. With a seed, elements are rounded at random. `tensor_scale` has one for each row."""
    _check_has_tensor_scale(fmt, tensor_scale)
    check_size(hadamard, x.shape[-1])
    if x.numel() == 0:
        return empty_parts(x, fmt, block_size)
    tensor_scale = None if tensor_scale is None else _as_matrix(tensor_scale).contiguous()
    if takes_kernel(x.device, x.dtype):
        return kernels.quantize.quantize(x, fmt, rounding, block_size, seed, tensor_scale, hadamard)
    x = rotate(x, hadamard)
    if seed is None and _takes_cpu_kernel(x.device, x.dtype):
        parts = cpu.quantize(_as_matrix(x), fmt, rounding, block_size, tensor_scale)
    else:
        parts = tiled.quantize(_as_matrix(x), fmt, rounding, block_size, seed, tensor_scale)
    return parts.map(lambda part: part.view(*x.shape[:-1], -1))


def dequantize(parts: Parts, fmt: Format, length: int, dtype: torch.dtype, hadamard: int | None = None) -> torch.Tensor:
    """A contiguous tensor of the first `length` values of each row."""
    _check_has_tensor_scale(fmt, parts.tensor_scale)
    check_size(hadamard, length)
    data, shape = parts.data, (*parts.data.shape[:-1], length)
    if data.numel() == 0:
        return data.new_empty(shape, dtype=dtype)
    parts = parts.map(_as_matrix)
    if takes_kernel(data.device, dtype):
        return kernels.quantize.dequantize(parts, fmt, length, dtype, hadamard).view(shape)
    decode = cpu.dequantize if _takes_cpu_kernel(data.device, dtype) else tiled.dequantize
    if hadamard is None:
        return decode(parts, fmt, length, dtype).view(shape)
    out, limit = data.new_empty(len(parts.data), length, dtype=dtype), torch.finfo(dtype).max
    for tile in tiled.row_tiles(len(out), length, out.device):
        wide = decode(parts.at(tile), fmt, length, torch.promote_types(dtype, torch.float32))
        out[tile] = rotate(wide, hadamard).clamp_(-limit, limit)
    return out.view(shape)


def round_trip(
    x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int, tensor_scale: torch.Tensor | None = None
) -> torch.Tensor:
    """`x` cast to `fmt` and back. If that has a tensor scale and none is given, each row gets its own."""
    tensor_scale = row_scales(x, fmt) if tensor_scale is None and fmt.has_tensor_scale else tensor_scale
    blocks = quantize(x, fmt, rounding, block_size, None, tensor_scale)
    return dequantize(Parts(*blocks, tensor_scale), fmt, x.shape[-1], x.dtype)


def _check_has_tensor_scale(fmt: Format, tensor_scale: torch.Tensor | None) -> None:
    if fmt.has_tensor_scale != (tensor_scale is not None):
        raise ValueError(f"{fmt} {'needs its' if fmt.has_tensor_scale else 'has no'} tensor scale; use to_mx")


def prepare_dequantize(
    device: torch.device,
    shape: tuple[int, int],
    fmt: Format,
    block_size: int,
    dtype: torch.dtype,
    hadamard: int | None = None,
) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
    """`dequantize` in the least host time, for a matrix that is not empty.

    It takes the parts, each contiguous or the transposed view of that.
    """
    lengths = stored_lengths(shape[1], fmt, block_size)

    def anywhere(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        rows = (part.as_strided((shape[0], n), (n, 1)) for part, n in zip(parts, (*lengths, 1), strict=False))
        return dequantize(Parts(*rows), fmt, shape[1], dtype, hadamard)

    if not takes_kernel(device, dtype):
        return anywhere
    launch = kernels.quantize.plan_dequantize(device, dtype, shape, lengths, fmt, block_size, hadamard)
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
