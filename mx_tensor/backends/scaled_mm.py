"""MX times MX on fp8 tensor cores that know nothing of blocks: fold the scales, multiply, repair."""

import torch

from .. import kernels
from ..numerics.formats import Format
from ..numerics.rounding import Rounding

_ROW_MULTIPLE = 16  # what torch._scaled_mm asks of its right operand


def linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: Format,
    block_size: int,
    activation: Format,
    rounding: Rounding,
) -> torch.Tensor:
    n, k = data.shape[0], x.shape[1]
    padding = -n % _ROW_MULTIPLE
    aligned = kernels.launch.with_rows_aligned
    x, data, scale = aligned(x), aligned(data, 4), aligned(scale)
    if bias is not None and (padding or not bias.is_contiguous() or bias.data_ptr() % 16):
        bias = torch.nn.functional.pad(bias, (0, padding))

    weight = kernels.fold.fold_packed(data, scale, fmt, block_size, k, x.dtype, n + padding)
    inputs, exact_inputs = kernels.fold.fold_dense(x, activation, rounding, block_size)
    out = _row_scaled_product(inputs, weight, bias, x.dtype)
    if padding:
        out = out[:, :n].clone(memory_format=torch.contiguous_format)
    kernels.repair.repair(out, inputs, exact_inputs, data, scale, weight.marked, bias, fmt, block_size, k)
    return out


def _row_scaled_product(
    inputs: "kernels.fold.Folded", weight: "kernels.fold.Folded", bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    a, b = inputs.elements.view(torch.float8_e4m3fn), weight.elements.view(torch.float8_e4m3fn).t()
    a_scale, b_scale = inputs.row_scale[:, None], weight.row_scale[None, :]
    if a.is_cpu:
        # Reached under Triton's interpreter. torch has no row-wise product for CPUs.
        return ((a.float() @ b.float()) * a_scale * b_scale + (0 if bias is None else bias)).to(dtype)
    # Never use_fast_accum: on all-positive data its error reaches 20%.
    return torch._scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=dtype)
