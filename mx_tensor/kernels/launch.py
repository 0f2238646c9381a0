"""Launching a kernel in little host time."""

from typing import Any

import torch
import triton
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

INTERPRETED = bool(triton.knobs.runtime.interpret)


class Launch:
    """A kernel with everything bound but its leading tensor arguments, which must keep their dtypes and device.

    Triton works out on every call which compiled variant the arguments need, and that takes longer than a small
    product runs. Here only the alignment of the tensors can change, so only that is checked.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], device: torch.device, **bound: Any) -> None:
        self.kernel, self.grid, self.bound = kernel, (*grid, 1, 1)[:3], bound
        self._device = device.index if device.type == "cuda" else -1
        self._arguments = [bound[name] for name in kernel.arg_names if name in bound]
        self._compiled: Any = None

    def __call__(self, *tensors: torch.Tensor | TensorDescriptor | None) -> None:
        values: list[Any] = []
        low_bits = 0
        for tensor in tensors:
            if tensor is None or type(tensor) is TensorDescriptor:
                values.append(tensor)
            else:
                values.append(address := tensor.data_ptr())
                low_bits |= address
        aligned, compiled = low_bits % 16 == 0, self._compiled
        if aligned and compiled is not None and torch._C._cuda_getDevice() == self._device:
            stream = torch._C._cuda_getCurrentRawStream(self._device)
            # The three Nones stand for the metadata and hooks of Triton's own profiler.
            header = compiled.function, compiled.packed_metadata, None, None, None
            compiled.run(*self.grid, stream, *header, *values, *self._arguments)
            return
        with torch.cuda.device(self._device):
            compiled = self.kernel[self.grid](*tensors, **self.bound)
        if aligned and not INTERPRETED:
            self._compiled = compiled


def rows_are_aligned(t: torch.Tensor, alignment: int) -> bool:
    """Whether the rows of the matrix `t` are contiguous, and start at multiples of `alignment` bytes."""
    row_stride, step = t.stride()
    return step == 1 and row_stride != 0 and (row_stride * t.itemsize | t.data_ptr()) % alignment == 0


def with_rows_aligned(t: torch.Tensor, alignment: int = 1) -> torch.Tensor:
    """The matrix `t`, or a contiguous copy if its rows are not aligned."""
    return t if rows_are_aligned(t, alignment) else t.new_empty(t.shape).copy_(t)


def processors(device: torch.device) -> int:
    """Under the interpreter, those of an H100, so that tests see the tiles that it would get."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132
