"""The custom ops for training on fp8 tensor cores that know nothing of blocks. An operand is a list: its `Lines`."""

from collections.abc import Callable

import torch

from .. import kernels
from ..kernels.common.arguments import Lines, as_bytes, folded_format
from ..kernels.common.errors import CompileError
from ..numerics import e8m0
from ..numerics.formats import Format, as_format
from ..numerics.parts import Parts
from ..numerics.rounding import Rounding, as_rounding
from ..torch_internals import constant_when_compiled, without_autocast
from .common import casts
from .common.hardware import give_up_tuned_kernels, hardware_of
from .matmul.rowwise import row_scaled_matmul
from .ops import custom_op


@constant_when_compiled
def serves(device: torch.device, dtype: torch.dtype, activation: str, weight: str, gradient: str) -> bool:
    hardware = hardware_of(device)
    if not hardware.prefers_kernels or dtype not in hardware.architecture.torch_row_scaled:
        return False
    if any(kernels.why_none_for(dtype, as_format(name)) for name in (activation, weight, gradient)):
        return False
    # torch's matmul takes e5m2 only on the left, and only the gradient is never on the right.
    return Format.mxint8 not in (activation, weight, gradient) and Format.mxfp8_e5m2 not in (activation, weight)


def _empty_lines(x: torch.Tensor, block_size: int) -> Lines:
    lines, blocks = (x.shape[0] + 15) // 16 * 16, (x.shape[1] + block_size - 1) // block_size
    data, block_scale = (x.new_empty(lines, length, dtype=torch.uint8) for length in (blocks * block_size, blocks))
    return Lines(data, block_scale, x.new_empty(lines, dtype=torch.float32))


def _ran(device: torch.device, launch: Callable[[], object]) -> bool:
    """Runs a tuned kernel, unless Triton cannot compile them. `serves` stays true, since graphs rely on it."""
    if hardware_of(device).only_portable_because:
        return False
    try:
        launch()
    except CompileError as error:
        give_up_tuned_kernels(device, error)
        return False
    return True


def _fill_unfolded(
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


def _dequantized(lines: Lines, fmt: Format, count: int, dtype: torch.dtype) -> torch.Tensor:
    data, block_scale, scale = lines.data[:count], lines.block_scale[:count], lines.scale[:count, None]
    exponents = torch.where(scale == 0, block_scale, (scale.view(torch.int32) >> 23).to(torch.uint8))
    return casts.dequantize(Parts(data, exponents), fmt, data.shape[1], dtype)


def _fold(
    x: torch.Tensor, seeds: torch.Tensor | None, fmt: str, rounding: str, block_size: int, rows: bool, columns: bool
) -> list[torch.Tensor]:
    along = _empty_lines(x, block_size) if rows else None
    down = _empty_lines(x.t(), block_size) if columns else None
    cast = as_format(fmt), as_rounding(rounding), block_size
    if x.numel() and not _ran(x.device, lambda: kernels.row_col_cast.fold(x, along, down, seeds, *cast)):
        for index, (lines, t) in enumerate(((along, x), (down, x.t()))):
            if lines is not None:
                _fill_unfolded(lines, t, *cast, None if seeds is None else seeds[index : index + 1])
    return [*(along or ()), *(down or ())]


def _multiply(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    bias: torch.Tensor | None,
    fmt: str,
    m: int,
    n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    left, right, stored = Lines(*a), Lines(*b), folded_format(as_format(fmt))
    if m * n * left.data.shape[1] == 0:
        out = left.data.new_zeros(m, n, dtype=dtype)
        return out if bias is None else out.add_(bias)
    bias = None if bias is None else bias.contiguous()
    elements = left.data[:m].view(stored.storage_dtype), right.data.view(torch.float8_e4m3fn).t()
    with without_autocast():
        if not hardware_of(left.data.device).only_portable_because:
            out = row_scaled_matmul(*elements, left.scale[:m, None], right.scale[None], bias, n, dtype)
            if _ran(out.device, lambda: kernels.repair_lines.repair(out, left, stored, right, bias)):
                return out
        operands = _dequantized(left, stored, m, dtype), _dequantized(right, Format.mxfp8_e4m3, n, dtype)
        return torch.nn.functional.linear(*operands, bias)


def _empty_both_ways(
    x: torch.Tensor, seeds: object, fmt: str, rounding: str, size: int, *wanted: bool
) -> list[torch.Tensor]:
    return [
        part for t, is_wanted in zip((x, x.t()), wanted, strict=True) if is_wanted for part in _empty_lines(t, size)
    ]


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
    folded = _fold(b if b.t().is_contiguous() else b.contiguous(), seeds, b_format, b_rounding, block_size, True, False)
    return _multiply(a, folded, bias, a_format, m, len(b), dtype)
