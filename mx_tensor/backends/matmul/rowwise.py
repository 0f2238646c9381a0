"""MX times MX on fp8 tensor cores that know nothing of blocks: fold the scales, multiply, repair."""

import functools
from collections.abc import Callable

import torch

from ... import kernels
from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ...torch_internals import scaled_mm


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
    # For rows of a single block, the survey compiles to add.s16x2, which the assembler gets wrong.
    keep_packed &= x.shape[1] > block_size
    aligned = kernels.launch.with_rows_aligned
    x, data, scale = aligned(x), aligned(data, 16 if keep_packed else 4), aligned(scale)
    bias = None if bias is None else bias.contiguous()
    (m, k), strides = x.shape, (x.stride(0), data.stride(0), scale.stride(0))
    settings = fmt, block_size, activation, rounding, keep_packed
    fold, multiply, repair = _plan(x.device, x.dtype, bias is not None, (m, data.shape[0], k), strides, settings)
    scratch = fold(x, data, scale)
    out = multiply(scratch, data, scale, bias)
    repair(data, scale, bias, out, scratch=scratch)
    return out


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    has_bias: bool,
    sizes: tuple[int, int, int],
    strides: tuple[int, int, int],
    settings: tuple[Format, int, Format, Rounding, bool],
) -> tuple["kernels.fold.Fold", Callable[..., torch.Tensor], "kernels.launch.Launch"]:
    fold = kernels.fold.plan(device, dtype, sizes, strides, *settings)
    folded = fold.folded
    if folded.weights is None:
        multiply = kernels.gemm_fp4_fp8_sm90.plan(device, folded, sizes, strides[1:])
    else:
        multiply = _plan_row_scaled_product(folded, folded.weights, sizes[1])
    return fold, multiply, kernels.repair.plan(device, folded, sizes, strides[1:], *settings[:2])


def _plan_row_scaled_product(
    folded: "kernels.fold.Folded", weights: "kernels.launch.Region", n: int
) -> Callable[..., torch.Tensor]:
    (m, k), rows, dtype = folded.inputs.shape, weights.shape[0], folded.exact_inputs.dtype
    first_scale = folded.row_scale.offset // 4

    def multiply(
        scratch: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        elements = scratch.view(torch.float8_e4m3fn)
        a = elements.as_strided((m, k), (k, 1), folded.inputs.offset)
        b = elements.as_strided((k, rows), (1, k), weights.offset)
        a_scale = scratch.as_strided((m, 1), (1, 1), first_scale + rows)
        b_scale = scratch.as_strided((1, rows), (rows, 1), first_scale)
        return row_scaled_product(a, b, a_scale, b_scale, bias, n, dtype)

    return multiply


def row_scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The first `n` columns of a product of fp8 matrices. The others pad `b` to a multiple of 16."""
    padding = b.shape[1] - n
    if bias is not None and (padding or bias.data_ptr() % 16):
        bias = torch.nn.functional.pad(bias, (0, padding))
    if a.is_cpu:
        # Reached under Triton's interpreter. torch has no row-wise product for CPUs.
        out = ((a.float() @ b.float()) * a_scale * b_scale + (0 if bias is None else bias)).to(dtype)
    else:
        # Never use_fast_accum: on all-positive data its error reaches 20%.
        out = scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=dtype)
    return out[:, :n].clone(memory_format=torch.contiguous_format) if padding else out
