"""MX times MX on fp8 tensor cores that know nothing of blocks: fold the scales, multiply, repair."""

import functools
from collections.abc import Callable

import torch

from ... import kernels
from ...kernels.common.arguments import aligned_parts, with_rows_aligned
from ...numerics.formats import Format
from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ...torch_internals import scaled_mm
from ..common.architectures import Architecture, lacks
from .backend import why_not_on_tensor_cores


def why_not(matmul: Matmul, architecture: Architecture) -> str | None:
    weight, activation = matmul.settings.weight, matmul.settings.activation
    if reason := why_not_on_tensor_cores(matmul):
        return reason
    if activation is None:
        return "the fp8 matmul needs MX activations"
    if weight.is_integer or activation.is_integer:
        return "mxint8 does not fit the fp8 matmul's e4m3"
    if weight.has_tensor_scale or activation.has_tensor_scale:
        return "the scales of nvfp4 are not powers of two, so they cannot be folded into e4m3"
    if not architecture.fp8_matrix:
        return lacks(architecture, "matrix instructions for e4m3")
    if architecture.fp8 == "fnuz":
        return f"the e4m3 of {architecture.name} is the fnuz kind, not that of MX"
    if not architecture.torch_row_scaled:
        return "scales are folded into e4m3 only on Ada and Hopper"
    if matmul.dtype not in architecture.torch_row_scaled:
        return f"on {architecture.name}, the fp8 matmul takes only bfloat16 inputs"
    return None


def folds_in_registers(matmul: Matmul) -> bool:
    """Whether our own kernel takes the packed weight. Otherwise a launch before it folds a copy."""
    fmt, block_size = matmul.settings[:2]
    # The padding of a short block of e4m3 may hold NaN.
    return block_size == 32 and (fmt is Format.mxfp4 or (fmt is Format.mxfp8_e4m3 and matmul.k % 32 == 0))


def linear(x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, matmul: Matmul, is_ours: bool) -> torch.Tensor:
    """By our own matmul kernel, or else by torch's."""
    x, (data, scale) = with_rows_aligned(x), aligned_parts(weight, 16 if is_ours else 4)
    fold, multiply, repair = _plan(x.device, matmul, (x.stride(0), data.stride(0), scale.stride(0)), is_ours, 0)
    scratch = fold(x, data, scale)
    out = multiply(scratch, data, scale, bias)
    repair(data, scale, bias, None, out, scratch=scratch)
    return out


def grouped(x: torch.Tensor, weight: Parts, offsets: torch.Tensor | None, matmul: Matmul) -> torch.Tensor:
    """The experts' weights are folded as one tall matrix."""
    experts, x = len(weight.data), with_rows_aligned(x)
    data, scale = aligned_parts(weight.map(lambda part: part.flatten(0, 1)), 16)
    fold, multiply, repair = _plan(x.device, matmul, (x.stride(0), data.stride(0), scale.stride(0)), True, experts)
    table, out = kernels.strips.plan(x.device, matmul, experts, (matmul.n, 0), (offsets is not None, False))(
        offsets, None
    )
    scratch = fold(x, data, scale)
    multiply(scratch, data, scale, None, (table, out))
    repair(data, scale, None, table, out, scratch=scratch)
    return out


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device, matmul: Matmul, strides: tuple[int, int, int], is_ours: bool, experts: int
) -> tuple["kernels.fold.Fold", Callable[..., torch.Tensor], "kernels.launch.Launch"]:
    tall = matmul._replace(n=max(experts, 1) * matmul.n)
    fold = kernels.fold.plan(device, tall, strides, is_ours and folds_in_registers(matmul))
    folded = fold.folded
    if is_ours or folded.weights is None:
        multiply = kernels.gemm_fp8_sm90.plan(device, folded, matmul, strides[1:], experts)
    else:
        multiply = _plan_row_scaled_matmul(folded, folded.weights, matmul.n)
    return fold, multiply, kernels.repair.plan(device, folded, matmul, strides[1:], experts)


def _plan_row_scaled_matmul(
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
        return row_scaled_matmul(a, b, a_scale, b_scale, bias, n, dtype)

    return multiply


def row_scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The first `n` columns of a matmul of fp8 matrices. The others pad `b` to a multiple of 16."""
    padding = b.shape[1] - n
    if bias is not None and (padding or bias.data_ptr() % 16):
        bias = torch.nn.functional.pad(bias, (0, padding))
    if a.is_cpu:
        # Reached under Triton's interpreter. torch has no row-wise matmul for CPUs.
        out = ((a.float() @ b.float()) * a_scale * b_scale + (0 if bias is None else bias)).to(dtype)
    else:
        # Never use_fast_accum: on all-positive data its error reaches 20%.
        out = scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=dtype)
    return out[:, :n].clone(memory_format=torch.contiguous_format) if padding else out
