"""MX times MX on fp8 tensor cores that know nothing of blocks: fold the scales, multiply, repair."""

import torch

from .. import kernels
from ..numerics.formats import Format
from ..numerics.rounding import Rounding


def linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: Format,
    block_size: int,
    activation: Format,
    rounding: Rounding,
    keep_packed: bool,
) -> torch.Tensor:
    """With `keep_packed`, our own kernel multiplies, and folds the weight as it goes."""
    aligned = kernels.launch.with_rows_aligned
    x, data, scale = aligned(x), aligned(data, 16 if keep_packed else 4), aligned(scale)
    bias = None if bias is None else bias.contiguous()
    folded = kernels.fold.fold(x, data, scale, fmt, block_size, activation, rounding, keep_packed)
    if folded.weights is None:
        out = kernels.fp4_by_fp8.multiply(folded, data, scale, bias)
    else:
        out = _row_scaled_product(folded.inputs, folded.weights, folded.row_scale, bias, data.shape[0], x.dtype)
    kernels.repair.repair(out, folded, data, scale, bias, fmt, block_size, x.shape[1])
    return out


def _row_scaled_product(
    inputs: torch.Tensor,
    weights: torch.Tensor,
    row_scale: torch.Tensor,
    bias: torch.Tensor | None,
    n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows = weights.shape[0]
    if bias is not None and (rows != n or bias.data_ptr() % 16):
        bias = torch.nn.functional.pad(bias, (0, rows - n))
    a, b = inputs.view(torch.float8_e4m3fn), weights.view(torch.float8_e4m3fn).t()
    a_scale, b_scale = row_scale.as_strided((a.shape[0], 1), (1, 1), rows), row_scale.as_strided((1, rows), (rows, 1))
    if a.is_cpu:
        # Reached under Triton's interpreter. torch has no row-wise product for CPUs.
        out = ((a.float() @ b.float()) * a_scale * b_scale + (0 if bias is None else bias)).to(dtype)
    else:
        # Never use_fast_accum: on all-positive data its error reaches 20%.
        out = torch._scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=dtype)
    return out if rows == n else out[:, :n].clone(memory_format=torch.contiguous_format)
