"""A layer's whole step on the kernels of `row_col`, in the least host time.

It makes the same launches as the ops there, but by address, and with a pass's temporary lines in one tensor. Those
ops compile the kernels, so a step serves only after they have run with its shapes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import kernels
from ..kernels.common.arguments import Lines, folded_format
from ..kernels.common.workspace import zeros
from ..numerics.formats import Format
from ..numerics.rounding import Rounding
from ..torch_internals import (
    allocator,
    borrowed,
    contiguous_strides,
    current_cuda_device,
    current_cuda_stream,
    restrided,
    without_autocast,
)
from .matmul.rowwise import row_scaled_matmul
from .row_col import layouts_of_lines, lines_allocator

Cast = tuple[Format, Rounding, int]
_Operand = tuple[torch.Tensor, torch.Tensor]
_E4M3 = torch.float8_e4m3fn
_MOST_VIEWS = 4096
_VIEWS: dict[Any, Any] = {}
"""Borrowed views, by their user and their address. Making them takes as long as the launches, and addresses recur."""


class _Place:
    """Where `count` lines lie in a pass's scratch tensor, and how torch's matmul takes them on one of its sides."""

    def __init__(self, after: "_Place | None", count: int, length: int, cast: Cast, is_left: bool) -> None:
        self.offsets: list[int] = []
        self.end: int = 0 if after is None else after.end
        layouts = layouts_of_lines(count, length, cast[2])
        for layout in layouts:
            self.offsets.append(self.end)
            self.end = kernels.launch.Region(self.end, *layout).end
        self.format, padded = folded_format(cast[0]), layouts[0][0][1]
        self.count, self.blocks = count, padded // cast[2]
        self.elements = ((count, padded), (padded, 1)) if is_left else ((padded, count), (1, padded))
        self.scales = ((count, 1), (1, 1)) if is_left else ((1, count), (count, 1))

    def operand(self, codes: torch.Tensor, floats: torch.Tensor, offsets: Sequence[int]) -> _Operand:
        """From the flat tensors that hold its elements, in e4m3, and its scales. `offsets` are in bytes."""
        elements, dtype = restrided(codes, *self.elements, offsets[0]), self.format.storage_dtype
        return elements if dtype is _E4M3 else elements.view(dtype), restrided(floats, *self.scales, offsets[2] // 4)


def _keep(key: Any, views: Any) -> Any:
    if len(_VIEWS) >= _MOST_VIEWS:
        _VIEWS.clear()
    return _VIEWS.setdefault(key, views)


class _Pass:
    """The memory and the launches of forward or of backward, each of which casts the weight and one other matrix."""

    def __init__(
        self, device: torch.device, places: Sequence[_Place], folds: Sequence[Any], repairs: Sequence[Any]
    ) -> None:
        self._device, self._places = -1 if device.index is None else device.index, places
        self._launches, self._is_compiled = [*repairs, *(launch for fold in folds for launch in fold.launches)], False
        self._folds, self._second_peaks = folds, folds[0].peak_count + -folds[0].peak_count % 4
        self._zero_peaks = zeros(device, 4 * (self._second_peaks + folds[1].peak_count))
        self.empty_scratch = allocator(device, (places[-1].end,), torch.uint8)

    def takes(self, *operands: torch.Tensor) -> bool:
        self._is_compiled = self._is_compiled or all(launch.launcher for launch in self._launches)
        for t in operands:
            if t.layout is not torch.strided or not t.is_contiguous() or t.data_ptr() % 16:
                return False
        return self._is_compiled and current_cuda_device() == self._device

    def within(self, scratch: torch.Tensor) -> list[tuple[list[int], _Operand]]:
        """For each place, the addresses of its parts, and its operand. They serve while `scratch` lives."""
        key = self, (start := scratch.data_ptr())
        if (views := _VIEWS.get(key)) is None:
            flat = borrowed(scratch, _E4M3), borrowed(scratch, torch.float32)
            views = _keep(key, [([start + at for at in p.offsets], p.operand(*flat, p.offsets)) for p in self._places])
        return views

    def cast(self, t: torch.Tensor, lines: tuple[Any, Any], weight: torch.Tensor, weight_lines: tuple[Any, Any]) -> int:
        """Takes the addresses of the rows and of the columns to fill. Gives the raw stream."""
        peaks, _held = self._zero_peaks(stream := current_cuda_stream(self._device))
        self._folds[0].at(stream, t.data_ptr(), peaks, *lines)
        self._folds[1].at(stream, weight.data_ptr(), peaks + 4 * self._second_peaks, *weight_lines)
        return stream


class Step:
    """For a contiguous input of [*batch, k] that is not empty, and a contiguous weight of [n, k], multiples of 16.

    `casts` are of the input, the weight and the gradient. Raises a CompileError if Triton cannot import a kernel.
    """

    def __init__(
        self,
        device: torch.device,
        dtypes: tuple[torch.dtype, torch.dtype],
        batch: tuple[int, ...],
        weight_shape: tuple[int, int],
        has_bias: bool,
        casts: Sequence[Cast],
    ) -> None:
        m, (n, k), (dtype, weight_dtype), (of_x, of_weight, of_grad) = math.prod(batch), weight_shape, dtypes, casts
        self.weight_shape, self._dtype = weight_shape, dtype
        self._empty_columns = lines_allocator(device, k, m, of_x[2])
        self._output, self._input = (((*batch, width), contiguous_strides((*batch, width))) for width in (n, k))

        def folds(shape: tuple[int, int], cast: Cast, of_rows: bool) -> list[Any]:
            plan = kernels.row_col_cast.plan
            both_ways = plan(device, dtype, False, shape, (True, True), cast)
            return [both_ways, plan(device, weight_dtype, False, (n, k), (of_rows, not of_rows), of_weight)]

        def repair(left: _Place, width: int, has_bias: bool = False) -> Any:
            sizes = left.count, width, left.blocks
            return kernels.repair_lines.plan(device, dtype, has_bias, *sizes, left.format, of_x[2])

        x_rows = _Place(None, m, k, of_x, True)
        places = [x_rows, _Place(x_rows, n, k, of_weight, False)]
        self._repair = repair(x_rows, n, has_bias)
        self.forward_pass = _Pass(device, places, folds((m, k), of_x, True), [self._repair])

        grad_rows = _Place(None, m, n, of_grad, True)
        grad_columns = _Place(grad_rows, n, m, of_grad, True)
        places = [grad_rows, grad_columns, _Place(grad_columns, k, n, of_weight, False)]
        self._saved = _Place(None, k, m, of_x, False)
        self._repairs = repair(grad_rows, k), repair(grad_columns, k)
        self.backward_pass = _Pass(device, places, folds((m, n), of_grad, False), self._repairs)

    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, Lines]:
        """The output, and the columns of `x` for backward. `forward_pass` must take the operands."""
        scratch, columns = self.forward_pass.empty_scratch(), self._empty_columns()
        (left, a), (right, b) = self.forward_pass.within(scratch)
        stream = self.forward_pass.cast(x, (left, _addresses(columns)), weight, (right, ()))
        with without_autocast():
            out = row_scaled_matmul(a[0], b[0], a[1], b[1], bias, self.weight_shape[0], self._dtype)
        self._repair.launcher.run(stream, *left, *right, None if bias is None else bias.data_ptr(), out.data_ptr())
        return restrided(out, *self._output), columns

    def backward(
        self, grad: torch.Tensor, weight: torch.Tensor, saved: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradients of the input and of the weight. `backward_pass` must take the operands."""
        scratch, k, saved_at = self.backward_pass.empty_scratch(), self.weight_shape[1], _addresses(saved)
        (rows, a), (columns, c), (right, b) = self.backward_pass.within(scratch)
        if (x := _VIEWS.get(key := (self, saved_at))) is None:
            x = _keep(key, self._saved.operand(borrowed(saved[0], _E4M3), borrowed(saved[2], torch.float32), (0, 0, 0)))
        stream = self.backward_pass.cast(grad, (rows, columns), weight, ((), right))
        with without_autocast():
            x_grad = row_scaled_matmul(a[0], b[0], a[1], b[1], None, k, self._dtype)
            self._repairs[0].launcher.run(stream, *rows, *right, None, x_grad.data_ptr())
            weight_grad = row_scaled_matmul(c[0], x[0], c[1], x[1], None, k, self._dtype)
        self._repairs[1].launcher.run(stream, *columns, *saved_at, None, weight_grad.data_ptr())
        return restrided(x_grad, *self._input), weight_grad


def _addresses(lines: Sequence[torch.Tensor]) -> tuple[int, int, int]:
    return lines[0].data_ptr(), lines[1].data_ptr(), lines[2].data_ptr()
