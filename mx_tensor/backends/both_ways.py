"""The custom ops for training on fp8 tensor cores that know nothing of blocks. An operand is a list: its `Lines`."""

import torch

from .. import kernels
from ..kernels.arguments import Lines, folded_format
from ..numerics.formats import Format, as_format
from ..numerics.rounding import as_rounding
from .folded import row_scaled_product
from .hardware import hardware_of
from .ops import custom_op


def serves(device: torch.device, dtype: torch.dtype, activation: str, weight: str, gradient: str) -> bool:
    hardware = hardware_of(device)
    if not hardware.prefers_kernels or dtype not in hardware.architecture.torch_row_scaled:
        return False
    # torch's product takes e5m2 only on the left, and only the gradient is never on the right.
    return Format.mxint8 not in (activation, weight, gradient) and Format.mxfp8_e5m2 not in (activation, weight)


# What torch.compiler.assume_constant_result does, but without importing the compiler.
serves._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _empty_lines(x: torch.Tensor, block_size: int) -> Lines:
    lines, blocks = (x.shape[0] + 15) // 16 * 16, (x.shape[1] + block_size - 1) // block_size
    data, block_scale = (x.new_empty(lines, length, dtype=torch.uint8) for length in (blocks * block_size, blocks))
    return Lines(data, block_scale, x.new_empty(lines, dtype=torch.float32))


def _fold(
    x: torch.Tensor, seeds: torch.Tensor | None, fmt: str, rounding: str, block_size: int, rows: bool, columns: bool
) -> list[torch.Tensor]:
    along = _empty_lines(x, block_size) if rows else None
    down = _empty_lines(x.t(), block_size) if columns else None
    if x.numel():
        kernels.both_ways.fold(x, along, down, seeds, as_format(fmt), as_rounding(rounding), block_size)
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
    with torch._C._DisableAutocast():
        out = row_scaled_product(*elements, left.scale[:m, None], right.scale[None], bias, n, dtype)
    kernels.repair_lines.repair(out, left, stored, right, bias)
    return out


@custom_op
def fold_both_ways(
    x: torch.Tensor, seeds: torch.Tensor | None, fmt: str, rounding: str, block_size: int, rows: bool, columns: bool
) -> list[torch.Tensor]:
    """The rows of `x` and then its columns, as far as they are asked for."""
    return _fold(x.contiguous(), seeds, fmt, rounding, block_size, rows, columns)


@torch.library.register_fake(fold_both_ways)
def _(
    x: torch.Tensor, seeds: torch.Tensor | None, fmt: str, rounding: str, block_size: int, rows: bool, columns: bool
) -> list[torch.Tensor]:
    return [part for t, wanted in ((x, rows), (x.t(), columns)) if wanted for part in _empty_lines(t, block_size)]


@custom_op
def folded_by_folded(
    a: list[torch.Tensor], b: list[torch.Tensor], a_format: str, m: int, n: int, dtype: torch.dtype
) -> torch.Tensor:
    """`a @ b.T`, which is [m, n]."""
    return _multiply(a, b, None, a_format, m, n, dtype)


@torch.library.register_fake(folded_by_folded)
def _(a: list[torch.Tensor], b: list[torch.Tensor], a_format: str, m: int, n: int, dtype: torch.dtype) -> torch.Tensor:
    return a[0].new_empty(m, n, dtype=dtype)


@custom_op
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


@torch.library.register_fake(folded_by_dense)
def _(a: list[torch.Tensor], b: torch.Tensor, m: int, dtype: torch.dtype, *_: object) -> torch.Tensor:
    return b.new_empty(m, b.shape[0], dtype=dtype)
