"""Products that decode the weight in registers: picks between the two kernels."""

import torch

from ..numerics.formats import Format
from ..numerics.rounding import Rounding
from . import few_rows, many_rows
from .staging import stage
from .tiles import FEW_ROWS


def linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: Format,
    activation: Format | None,
    rounding: Rounding,
) -> torch.Tensor:
    """For 16-bit inputs and blocks of 32."""
    m, k = x.shape
    bias = None if bias is None else bias.contiguous()
    if m <= FEW_ROWS:
        return few_rows.linear(x if activation is None else stage(x, activation, rounding, 32), data, scale, bias, fmt)
    if data.shape[1] % 16:
        # An odd number of fp6 blocks: the copy engine cannot step from one such row to the next.
        data = torch.nn.functional.pad(data, (0, 32 * fmt.bits // 8))
    return many_rows.linear(stage(x, activation, rounding, 32, fmt.bits), data, scale, bias, fmt, k)
