"""A tile of a matmul in plain Triton, right for any scales, codes and block size."""

import triton
import triton.language as tl

from ..common import blocks
from ..common.packing import load_blocks
from ..common.primitives import dot, narrow

STEP = tl.constexpr(128)


@triton.jit
def exact_matmul(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    data_rows: tl.tensor,
    scale_rows: tl.tensor,
    K: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    dtype: tl.constexpr,
    x_scale: tl.tensor = None,
    DEALT: tl.constexpr = False,
) -> tl.tensor:
    """Weight rows times input rows, in float32.

    The input is of `dtype`, or folded e4m3 bytes if it comes with `x_scale`. Those may be DEALT, as `fold` says.
    """
    FOLDED: tl.constexpr = blocks.E4M3.value
    total = tl.zeros((data_rows.shape[0], x_rows.shape[0]), tl.float32)
    for start in tl.range(0, K, STEP, num_stages=3):
        column = start + tl.arange(0, STEP)[None, :]
        if DEALT:
            x = tl.load(x_rows + column, x_mask, 0)
            x = x.reshape(x.shape[0], 8, 4, 4).permute(0, 2, 1, 3).reshape(x.shape)
        else:
            x = tl.load(x_rows + column, x_mask & (column < K), 0)
        if x_scale is not None:
            x = narrow(blocks.decode(x, FOLDED) * x_scale, dtype)
        elements, scale = load_blocks(data_rows, scale_rows, True, start, K, STEP, FMT, BLOCK)
        total = dot(blocks.apply_scales(elements, scale, FMT, dtype).reshape(data_rows.shape[0], STEP), x.T, total)
    return total
