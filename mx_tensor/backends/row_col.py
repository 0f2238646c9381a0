"""The custom ops for training on fp8 tensor cores that know nothing of blocks. An operand is a list: its `Lines`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import kernels
from ..kernels.common.arguments import Lines, as_bytes, folded_format
from ..kernels.common.errors import CompileError
from ..numerics import e8m0
from ..numerics.formats import Format, as_format
from ..numerics.parts import Parts
from ..numerics.rounding import Rounding, as_rounding
from ..torch_internals import allocator, constant_when_compiled, restrided, without_autocast
from .common import casts
from .common.hardware import give_up_tuned_kernels, hardware_of
from .linear import cached_with_routes
from .matmul.rowwise import row_scaled_matmul
from .ops import custom_op


@constant_when_compiled
def serves(device: torch.device, dtype: torch.dtype, activation: str, weight: str, gradient: str) -> bool:
    # The compiler would trace through a cache, and so ignore the mark.
    return _serves(device, dtype, activation, weight, gradient)


@cached_with_routes
def _serves(device: torch.device, dtype: torch.dtype, activation: str, weight: str, gradient: str) -> bool:
    hardware = hardware_of(device)
    if not hardware.prefers_kernels or dtype not in hardware.architecture.torch_row_scaled:
        return False
    if kernels.why_none_for(dtype):
        return False
    # torch's matmul takes e5m2 only on the left, and only the gradient is never on the right.
    return Format.mxint8 not in (activation, weight, gradient) and Format.mxfp8_e5m2 not in (activation, weight)


def layouts_of_lines(count: int, length: int, block_size: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    lines, blocks = (count + 15) // 16 * 16, (length + block_size - 1) // block_size
    return [((lines, blocks * block_size), torch.uint8), ((lines, blocks), torch.uint8), ((lines,), torch.float32)]


def lines_allocator(device: torch.device, count: int, length: int, block_size: int) -> Callable[[], Lines]:
    data, block_scale, scale = (allocator(device, *layout) for layout in layouts_of_lines(count, length, block_size))
    return lambda: Lines(data(), block_scale(), scale())


def tuned_or(device: torch.device, tuned: Callable[[], Any], portable: Callable[[], Any]) -> Any:
    """`serves` stays true if Triton cannot compile a kernel, since graphs rely on it."""
    if not hardware_of(device).only_portable_because:
        try:
            return tuned()
        except CompileError as error:
            give_up_tuned_kernels(device, error)
    return portable()


def _tuned(device: torch.device, plan: Callable[[], Callable[..., None]]) -> Callable[..., bool]:
    """Runs the planned kernels if it can, and says whether it did."""
    planned = functools.cache(plan)
    return lambda *arguments: tuned_or(device, lambda: planned()(*arguments), lambda: False) is not False


def fill_unfolded(
    lines: Lines, x: torch.Tensor, fmt: Format, rounding: Rounding, block_size: int, seed: torch.Tensor | None
) -> None:
    data, scale = casts.quantize(x, fmt, rounding, block_size, seed)
    if folded_format(fmt) is not fmt:
        unscaled = Parts(data, torch.full_like(scale, e8m0.ONE))
        elements = casts.dequantize(unscaled, fmt, lines.data.shape[1], torch.float32)
        data = as_bytes(elements.to(torch.float8_e4m3fn))
    for part in lines:
        part.zero_()
    lines.data[: len(x)], lines.block_scale[: len(x)] = data, scale


def dequantized(lines: Lines, fmt: Format, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Of the first `count` lines. Their scale may be given for each block."""
    data, block_scale, scale = lines.data[:count], lines.block_scale[:count], lines.scale[:count].reshape(count, -1)
    exponents = torch.where(scale == 0, block_scale, (scale.view(torch.int32) >> 23).to(torch.uint8))
    return casts.dequantize(Parts(data, exponents), fmt, data.shape[1], dtype)


def _fold(
    x: torch.Tensor, seeds: torch.Tensor | None, fmt: str, rounding: str, block_size: int, rows: bool, columns: bool
) -> list[torch.Tensor]:
    """`x` or its transpose is contiguous."""
    variant = x.device, x.dtype, x.shape, not x.is_contiguous(), seeds is not None
    return _prepare_fold(*variant, fmt, rounding, block_size, rows, columns)(x, seeds)


@cached_with_routes
def _prepare_fold(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int],
    is_transposed: bool,
    is_stochastic: bool,
    fmt: str,
    rounding: str,
    block_size: int,
    rows: bool,
    columns: bool,
) -> Callable[[torch.Tensor, torch.Tensor | None], list[torch.Tensor]]:
    (height, width), cast = shape, (as_format(fmt), as_rounding(rounding), block_size)
    empty_rows, empty_columns = (lines_allocator(device, *sizes, block_size) for sizes in (shape, (width, height)))
    in_memory = ((width, height), (columns, rows)) if is_transposed else ((height, width), (rows, columns))
    ran = _tuned(device, lambda: kernels.row_col_cast.plan(device, dtype, is_stochastic, *in_memory, cast))

    def fold(x: torch.Tensor, seeds: torch.Tensor | None) -> list[torch.Tensor]:
        along, down = empty_rows() if rows else None, empty_columns() if columns else None
        # The kernels read only the address of x.
        others = (None if seeds is None else seeds.flip(0), down, along) if is_transposed else (seeds, along, down)
        if height and width and not ran(x, *others):
            for index, (lines, t) in enumerate(((along, x), (down, x.t()))):
                if lines is not None:
                    fill_unfolded(lines, t, *cast, None if seeds is None else seeds[index : index + 1])
        return [*(along or ()), *(down or ())]

    return fold


def _multiply(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    bias: torch.Tensor | None,
    fmt: str,
    m: int,
    n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    multiply = _prepare_multiply(a[0].device, dtype, bias is not None, fmt, m, n, a[0].shape[1], a[1].shape[1])
    with without_autocast():
        return multiply(a, b, None if bias is None else bias.contiguous())


@cached_with_routes
def _prepare_multiply(
    device: torch.device, dtype: torch.dtype, has_bias: bool, fmt: str, m: int, n: int, k: int, blocks: int
) -> Callable[[list[torch.Tensor], list[torch.Tensor], torch.Tensor | None], torch.Tensor]:
    if m * n * k == 0:
        return lambda a, _, bias: a[0].new_zeros(m, n, dtype=dtype).add_(0 if bias is None else bias)
    stored, width = folded_format(as_format(fmt)), n + -n % 16
    repaired = _tuned(
        device, lambda: kernels.repair_lines.plan(device, dtype, has_bias, m, n, blocks, stored, k // blocks)
    )

    def multiply(a: list[torch.Tensor], b: list[torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
        if not hardware_of(device).only_portable_because:
            left = (a[0][:m] if m % 16 else a[0]).view(stored.storage_dtype)
            right = b[0].view(torch.float8_e4m3fn).t()
            scales = restrided(a[2], (m, 1), (1, 1)), restrided(b[2], (1, width), (width, 1))
            out = row_scaled_matmul(left, right, *scales, bias, n, dtype)
            if repaired(*a, *b, bias, out):
                return out
        operands = dequantized(Lines(*a), stored, m, dtype), dequantized(Lines(*b), Format.mxfp8_e4m3, n, dtype)
        return torch.nn.functional.linear(*operands, bias)

    return multiply


def _empty_both_ways(
    x: torch.Tensor, seeds: object, fmt: str, rounding: str, size: int, *wanted: bool
) -> list[torch.Tensor]:
    shapes = (shape for shape, is_wanted in zip((x.shape, x.shape[::-1]), wanted, strict=True) if is_wanted)
    layouts = (layout for count, length in shapes for layout in layouts_of_lines(count, length, size))
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in layouts]


@custom_op(_empty_both_ways)
def fold_both_ways(
    x: torch.Tensor, seeds: torch.Tensor | None, fmt: str, rounding: str, block_size: int, rows: bool, columns: bool
) -> list[torch.Tensor]:
    """The rows of `x` and then its columns, as far as they are asked for."""
    return _fold(x.contiguous(), seeds, fmt, rounding, block_size, rows, columns)


@custom_op(lambda a, b, a_format, m, n, dtype: a[0].new_empty(m, n, dtype=dtype))
def folded_by_folded(
    a: list[torch.Tensor], b: list[torch.Tensor], a_format: str, m: int, n: int, dtype: torch.dtype
) -> torch.Tensor:
    """`a @ b.T`, which is [m, n]."""
    return _multiply(a, b, None, a_format, m, n, dtype)


@custom_op(lambda a, b, m, dtype, *_: b.new_empty(m, b.shape[0], dtype=dtype))
def folded_by_dense(
    a: list[torch.Tensor],
    b: torch.Tensor,
    m: int,
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    seeds: torch.Tensor | None,
    a_format: str,
    b_format: str,
    b_rounding: str,
    block_size: int,
) -> torch.Tensor:
    """`a @ b.T + bias`. Were the cast of `b` an op of its own, the compiler could run it early and keep a copy."""
    n = b.shape[0]
    b = b if b.stride() == (1, n) else b.contiguous()
    return _multiply(a, _fold(b, seeds, b_format, b_rounding, block_size, True, False), bias, a_format, m, n, dtype)
