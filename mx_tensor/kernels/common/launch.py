"""Launching a kernel in little host time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...torch_internals import contiguous_strides, current_cuda_device, current_cuda_stream, empty_strided_cuda
from .arguments import PackedCall
from .errors import CompileError, compiling
from .primitives import nvidia_capability
from .triton_internals import Launcher, OutOfResources, compile_kernel, launcher_of


class Region(NamedTuple):
    """A contiguous array in a call's scratch tensor. Allocating or even viewing each would cost a third of a launch."""

    offset: int
    """In bytes."""
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        """Where the next region may start."""
        size = math.prod(self.shape) * self.dtype.itemsize
        return self.offset + size + -size % 512

    def of(self, scratch: torch.Tensor) -> torch.Tensor:
        return scratch.view(torch.uint8)[self.offset :].view(self.dtype)[: math.prod(self.shape)].view(self.shape)


class Launch:
    """A kernel with everything bound but its leading tensor arguments, which must keep their dtypes and device.

    The arguments after those may be `regions`, of the `scratch` that each call then brings.

    Triton works out on every call which compiled variant the arguments need, and that takes longer than a small
    matmul runs. Here only the alignment of the tensors can change, so only that is checked.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device, *regions: Region, **bound: Any
    ) -> None:
        self.kernel, self.grid, self.regions, self.bound = kernel, (*grid, 1, 1)[:3], regions, bound
        self._device = device.index if device.type == "cuda" else -1
        self._offsets = [region.offset for region in regions]
        self._arguments = tuple(bound[name] for name in kernel.arg_names if name in bound)
        self._has_compiled = False
        self.launcher: Launcher | None = None
        """For addresses that are multiples of 16, on the current device. The first such call sets it, on NVIDIA."""

    def __call__(self, *tensors: Any, scratch: Any = None) -> None:
        """Takes tensors, their descriptors, or None. Raises a CompileError if Triton cannot build the kernel."""
        launcher, low_bits = self.launcher, 0
        values: list[Any] = []
        for index, tensor in enumerate(tensors):
            if tensor is None:
                values.append(None)
            elif isinstance(tensor, torch.Tensor):
                values.append(address := tensor.data_ptr())
                low_bits |= address
            elif launcher is not None:
                values += launcher.expand(index, tensor) if hasattr(tensor, "block_shape") else (tensor,)
        aligned = low_bits % 16 == 0
        if aligned and launcher is not None and current_cuda_device() == self._device:
            if scratch is not None:
                values += map(scratch.data_ptr().__add__, self._offsets)
            launcher.run(current_cuda_stream(self._device), *values)
            return
        compiled = self._through_triton(*tensors, *(region.of(scratch) for region in self.regions))
        if aligned and compiled is not None and launcher is None:
            self.launcher = launcher_of(compiled, self.grid, tensors, self._arguments)

    def _through_triton(self, *tensors: Any) -> Any:
        """Gives the compiled kernel, if later calls may use it.

        On AMD they may not, since there the variant depends on the size of each tensor's storage too.
        """
        with torch.cuda.device(self._device):
            if not self._has_compiled:
                with compiling(f"the kernel {self.kernel.__name__}"):
                    compile_kernel(self.kernel, self.grid, *tensors, **self.options)
                self._has_compiled = True
            try:
                compiled = self.kernel[self.grid](*tensors, **self.options)
            except OutOfResources as error:
                raise CompileError(f"the kernel {self.kernel.__name__} does not fit this GPU ({error})") from error
            return compiled if self._capability else None

    @functools.cached_property
    def _capability(self) -> int:
        return nvidia_capability()

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """What is bound, less what the GPU lacks."""
        overlaps_launches = self._capability >= 90
        kept = {name: value for name, value in self.bound.items() if name != "launch_pdl" or overlaps_launches}
        # Left to its default, which is about to change, Triton 3.9 warns.
        return kept | {"enable_fp_fusion": True}


def by_address(
    launches: Sequence[Launch],
    join: Callable[..., Callable[..., None]],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    otherwise: PackedCall,
) -> PackedCall:
    """A matmul that reads each operand's address once, and gives an output of this `shape` and `dtype`.

    `join` takes the launcher of each of `launches`. It gives a function of the raw stream and of the addresses of the
    input, the data, the scales, the tensor scale, the bias and the output. `otherwise` computes the same through
    `launches`, and serves until they have their launchers, and for operands that those cannot take.
    """
    strides, device, run = contiguous_strides(shape), launches[0]._device, None

    def multiply(x: torch.Tensor, parts: Sequence[torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
        nonlocal run
        if run is None:
            if not all(launchers := [launch.launcher for launch in launches]):
                return otherwise(x, parts, bias)
            run = join(*launchers)
        x_at, data_at, scale_at = x.data_ptr(), parts[0].data_ptr(), parts[1].data_ptr()
        tensor_scale_at = parts[2].data_ptr() if len(parts) > 2 else None
        bias_at = None if bias is None else bias.data_ptr()
        if (
            x_at | data_at | scale_at | (tensor_scale_at or 0) | (bias_at or 0)
        ) % 16 or current_cuda_device() != device:
            return otherwise(x, parts, bias)
        out = empty_strided_cuda(shape, strides, dtype)
        run(current_cuda_stream(device), x_at, data_at, scale_at, tensor_scale_at, bias_at, out.data_ptr())
        return out

    return multiply


def sm_count(device: torch.device) -> int:
    """Under the interpreter, those of an H100, so that tests see the tiles that it would get."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132
