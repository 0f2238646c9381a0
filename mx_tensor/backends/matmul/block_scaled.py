"""MX times MX on matrix instructions that apply the block scales themselves."""

import typing
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ... import kernels
from ...kernels.common.arguments import Operand, aligned_parts, as_bytes
from ...numerics.formats import Format
from ...numerics.parts import Parts
from ...numerics.settings import Matmul, Settings
from ..common.architectures import Architecture, lacks
from .backend import calibrated_scales, tensor_scales, why_not_on_tensor_cores

REASON = "the matrix instructions apply the block scales"


def why_not(matmul: Matmul, architecture: Architecture) -> str | None:
    weight, block_size, activation, *_ = matmul.settings
    if reason := why_not_on_tensor_cores(matmul):
        return reason
    # On Hopper, Triton emulates them. That is slow, but lets the kernel be tested there.
    if not (architecture.block_scaled or architecture.wgmma):
        return lacks(architecture, "block-scaled matrix instructions")
    if activation is None:
        return "the block-scaled matmul needs MX activations"
    for fmt in (weight, activation):
        if fmt.bits == 6 or fmt.is_integer:
            return f"the block-scaled matmul takes fp8 and fp4, not {fmt}"
    if weight.has_tensor_scale or activation.has_tensor_scale:
        if architecture.is_amd:
            return lacks(architecture, "matrix instructions for nvfp4")
        return None if weight is activation else "the block-scaled matmul takes nvfp4 only with nvfp4"
    return None if block_size == 32 else f"the block-scaled matmul takes blocks of 32, not {block_size}"


def linear(
    x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, settings: Settings, multiply: Callable[..., torch.Tensor]
) -> torch.Tensor:
    activation = typing.cast(Format, settings.activation)
    tensor_scale = tensor_scales(x, settings, calibrated_scales(len(x), weight, None))
    tensor_scale = None if tensor_scale is None else tensor_scale.contiguous()
    blocks = kernels.quantize.quantize(
        x, activation, settings.rounding, settings.block_size, None, tensor_scale, settings.hadamard
    )
    inputs, weight = Operand(blocks.data, blocks.scale, activation, tensor_scale), aligned_parts(weight, 16)
    weights = Operand(weight.data, weight.scale, settings.weight, weight.tensor_scale)
    out = multiply(inputs, weights, bias, dtype=x.dtype)
    if tensor_scale is None:  # An e4m3 scale has no extremes.
        kernels.scale_fixup.recompute(out, inputs, weights, bias, x.shape[1])
    return out


def swizzle(scale: torch.Tensor) -> torch.Tensor:
    """A matrix of scale bytes in the order of NVIDIA's libraries: in tiles of 128 x 4, padded with zeros.

    Within a tile, rows that are 32 apart lie side by side.
    """
    rows, blocks = scale.shape
    if rows % 128 or blocks % 4:
        scale = F.pad(scale, (0, -blocks % 4, 0, -rows % 128))
    tiles = scale.reshape(len(scale) // 128, 4, 32, scale.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).contiguous().flatten()


def torch_matmul(
    inputs: Operand, weights: Operand, bias: torch.Tensor | None, dtype: torch.dtype, is_amd: bool
) -> torch.Tensor:
    """`inputs @ weights.T + bias`, for the formats, sizes and bias that `scaled_mm` lets through."""
    rows = len(inputs.data)
    a, a_scale = _for_torch(inputs, is_amd)
    b, b_scale = _for_torch(weights, is_amd)
    bias = None if bias is None else _aligned(bias)
    recipe, order = F.ScalingType.BlockWise1x32, F.SwizzleType.NO_SWIZZLE if is_amd else F.SwizzleType.SWIZZLE_32_4_4
    out = F.scaled_mm(a, b.t(), a_scale, recipe, b_scale, recipe, order, order, bias, dtype)
    return out if len(out) == rows else out[:rows]


def _for_torch(operand: Operand, is_amd: bool) -> tuple[torch.Tensor, torch.Tensor]:
    data, scale = as_bytes(operand.data), as_bytes(operand.scale)
    if is_amd and len(data) % 32:
        data, scale = (F.pad(part, (0, 0, 0, -len(part) % 32)) for part in (data, scale))
    elements = torch.float4_e2m1fn_x2 if operand.format is Format.mxfp4 else operand.format.storage_dtype
    return _aligned(data).view(elements), (_aligned(scale) if is_amd else swizzle(scale)).view(
        operand.format.scale_type.dtype
    )


def _aligned(t: torch.Tensor) -> torch.Tensor:
    return t if t.is_contiguous() and t.data_ptr() % 16 == 0 else t.clone(memory_format=torch.contiguous_format)
