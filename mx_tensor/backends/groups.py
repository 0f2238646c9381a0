"""The custom ops for grouped matmuls of plain values, which training needs on any device and in any dtype.

torch's own reads the offsets on the host except in bfloat16 on a few GPUs, refuses widths that are not aligned, and
leaves rows past the last offset unwritten. Here those rows give zeros. `ends` is int32, and has the end of each group.
"""

import itertools

import torch

from .. import kernels
from ..numerics.hadamard import untagged
from ..numerics.parts import Parts
from ..numerics.rounding import as_rounding
from ..torch_internals import without_autocast
from .common import casts
from .common.casts import takes_kernel
from .ops import custom_op


def spread_ends(ends: torch.Tensor, unit: int, least: int = 0) -> torch.Tensor:
    """Where each group ends, counted in `unit` rows, once it is padded to a whole number of those, `least` or more."""
    sizes = torch.diff(ends, prepend=ends.new_zeros(1))
    return ((sizes + unit - 1) // unit).clamp(min=least).cumsum(0, dtype=torch.int32)


def spread_length(rows: int, groups: int, unit: int) -> int:
    """Enough for any sizes, since the host does not know them, and for the rows past the last group."""
    return (rows // unit + groups + 1) * unit


def spread(t: torch.Tensor, ends: torch.Tensor, unit: int, least: int = 0) -> torch.Tensor:
    """The matrix `t`, with zeros after each group up to its `spread_ends`."""
    row = torch.arange(t.shape[0], dtype=ends.dtype, device=t.device)
    moves = torch.nn.functional.pad(spread_ends(ends, unit, least) * unit - ends, (1, 0))
    place = row.long() + moves[torch.searchsorted(ends, row, right=True)]
    return t.new_zeros(spread_length(t.shape[0], ends.shape[0], unit), t.shape[1]).index_copy_(0, place, t)


def _bounds(ends: torch.Tensor, unit: int = 1) -> list[slice]:
    return [slice(start * unit, end * unit) for start, end in itertools.pairwise([0, *ends.tolist()])]


def multiply(x: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x[group] @ stack[expert]`, with a result of `dtype`."""
    if takes_kernel(x.device, x.dtype) and x.numel() and stack.numel():
        return kernels.grouped_dense.times_stack(x, stack, ends.contiguous(), dtype)
    out = x.new_zeros(len(x), stack.shape[2], dtype=dtype)
    with without_autocast():
        for expert, group in enumerate(_bounds(ends) if x.numel() else ()):
            out[group] = x[group] @ stack[expert]
    return out


def sum_over(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, unit: int, dtype: torch.dtype) -> torch.Tensor:
    """`a[group].T @ b[group]` for each group, with a result of `dtype`. `ends` counts `unit` rows."""
    if takes_kernel(a.device, a.dtype) and a.numel() and b.numel():
        return kernels.grouped_dense.sum_over_groups(a, b, ends.contiguous(), unit, dtype)
    out = a.new_zeros(len(ends), a.shape[1], b.shape[1], dtype=dtype)
    with without_autocast():
        for expert, group in enumerate(_bounds(ends, unit) if a.numel() else ()):
            out[expert] = a[group].t() @ b[group]
    return out


def _empty_product(x: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, down: bool, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape[0], stack.shape[2 if down else 1])


@custom_op(_empty_product)
def times_dense_stack(x: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, down: bool) -> torch.Tensor:
    """The sum runs `down` the columns of each matrix, or else along its rows. The stack may have another dtype."""
    return multiply(x, (stack if down else stack.mT).to(x.dtype), ends, x.dtype)


@custom_op(_empty_product)
def times_rounded_stack(
    x: torch.Tensor,
    stack: torch.Tensor,
    ends: torch.Tensor,
    down: bool,
    blocks_run_down: bool,
    fmt: str,
    rounding: str,
    block_size: int,
    seed: torch.Tensor | None,
    tensor_scale: torch.Tensor | None,
) -> torch.Tensor:
    """`times_dense_stack` after a cast. Were that an op of its own, the compiler could run it early and keep a copy."""
    lines, (format, hadamard) = stack.mT if blocks_run_down else stack, untagged(fmt)
    tensor_scale = None if tensor_scale is None else tensor_scale.expand(*lines.shape[:2], 1).contiguous()
    blocks = casts.quantize(lines, format, as_rounding(rounding), block_size, seed, tensor_scale, hadamard).blocks
    lines = casts.dequantize(Parts(*blocks, tensor_scale), format, lines.shape[2], x.dtype, hadamard)
    return multiply(x, lines.mT if down == blocks_run_down else lines, ends, x.dtype)


@custom_op(lambda a, b, ends, unit: a.new_empty(ends.shape[0], a.shape[1], b.shape[1]))
def sum_over_dense_groups(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, unit: int) -> torch.Tensor:
    return sum_over(a, b, ends, unit, a.dtype)
