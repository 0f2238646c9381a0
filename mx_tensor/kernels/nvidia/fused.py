"""Products that decode the weight to 16 bits in registers, on NVIDIA GPUs: picks between the two kernels."""

import torch

from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from ..cast.activation_cast import stage
from ..common.heuristics import prefers_few_rows
from ..common.launch import rows_are_aligned, with_rows_aligned
from . import gemm_sm90, gemv_mma


def linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: Format,
    activation: Format | None,
    rounding: Rounding,
    has_wgmma: bool,
) -> torch.Tensor:
    """For 16-bit inputs and blocks of 32. Without wgmma, the input has few rows."""
    m, k = x.shape
    # A block of fp6 is 24 bytes long.
    data, scale = with_rows_aligned(data, 8 if fmt.bits == 6 else 16), with_rows_aligned(scale)
    bias = None if bias is None else bias.contiguous()
    if has_wgmma and not prefers_few_rows(m, data.shape[0], k):
        return gemm_sm90.linear(x, data, scale, bias, fmt, activation, rounding)
    if activation is not None or k % 8 or not rows_are_aligned(x, 16):
        x = stage(x, activation, rounding, 32, pad_to=8)
    return gemv_mma.linear(x, data, scale, bias, fmt)
