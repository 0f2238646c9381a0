"""MX times MX on matrix instructions that apply the block scales themselves."""

import torch
import torch.nn.functional as F

from ... import kernels
from ...kernels.common.arguments import Operand, as_bytes
from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from .. import casts
from ..hardware import hardware_of


def linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: Format,
    activation: Format,
    rounding: Rounding,
    through_torch: bool,
) -> torch.Tensor:
    """For blocks of 32."""
    inputs = Operand(*casts.empty_parts(x, activation, 32), activation)
    kernels.quantize.quantize(x, inputs.data, inputs.scale, activation, rounding, 32)
    weights = Operand(kernels.launch.with_rows_aligned(data, 16), kernels.launch.with_rows_aligned(scale), fmt)
    bias = None if bias is None else bias.contiguous()
    if through_torch:
        out = torch_product(inputs, weights, bias, x.dtype, hardware_of(x.device).architecture.is_amd)
    else:
        out = kernels.dot_scaled.multiply(inputs, weights, bias, x.shape[1], x.dtype)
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


def torch_product(
    inputs: Operand, weights: Operand, bias: torch.Tensor | None, dtype: torch.dtype, is_amd: bool
) -> torch.Tensor:
    """`inputs @ weights.T + bias`, for the formats, sizes and bias that `obstacles` lets through."""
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
    return _aligned(data).view(elements), (_aligned(scale) if is_amd else swizzle(scale)).view(torch.float8_e8m0fnu)


def _aligned(t: torch.Tensor) -> torch.Tensor:
    return t if t.is_contiguous() and t.data_ptr() % 16 == 0 else t.clone(memory_format=torch.contiguous_format)
