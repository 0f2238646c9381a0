"""The grouped matmuls of training, whose operands are lines of e4m3 bytes with a scale for each line and group.

All are contiguous, their rows are multiples of 16 bytes long, and n is a multiple of 8.
"""

import torch

from ...numerics.formats import Format
from ...numerics.settings import Matmul, Settings
from ..common.heuristics import FP8_TILE
from . import gemm_fp8_sm90, strips

_E4M3 = Settings(Format.mxfp8_e4m3)


def times_stack(
    a_data: torch.Tensor,
    a_scale: torch.Tensor,
    b_data: torch.Tensor,
    b_scale: torch.Tensor,
    offsets: torch.Tensor,
    m: int,
    n: int,
    dtype: torch.dtype,
    b_is_columns: bool,
) -> torch.Tensor:
    """Each group of the rows of `a` times its expert's n lines. Rows past the last offset give zeros.

    The experts lie one above the other in `b`, or if `b_is_columns` side by side, each padded to a multiple of 128.
    """
    k, experts, device = a_data.shape[1], len(offsets), a_data.device
    matmul, step = Matmul(m, n, k, dtype, _E4M3), (0, k + -k % FP8_TILE.k) if b_is_columns else (n, 0)
    table, out = strips.plan(device, matmul, experts, step, (True, False))(offsets, None)
    gemm_fp8_sm90.plan_folded(device, matmul, experts)(a_data, a_scale, b_data, b_scale, table, out)
    return out


def sum_over_groups(
    a_data: torch.Tensor,
    a_scale: torch.Tensor,
    b_data: torch.Tensor,
    b_scale: torch.Tensor,
    starts: torch.Tensor,
    m: int,
    n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """[groups, m, n]: `a @ b.T` over the columns from each start to the next, which are rising multiples of 128."""
    groups, device = len(starts) - 1, a_data.device
    matmul = Matmul(groups * m, n, a_data.shape[1], dtype, _E4M3)
    table, out = strips.plan(device, matmul, groups, (0, 0), (False, True))(None, starts)
    gemm_fp8_sm90.plan_folded(device, matmul, groups)(a_data, a_scale, b_data, b_scale, table, out)
    return out.view(groups, m, n)
