"""A tile of a product that is right for any scales and codes: what the fast kernels fall back on."""

import triton
import triton.language as tl

from . import blocks
from .packing import load_blocks
from .pairs import column_after_reordering
from .primitives import as_bits, dot, narrow


@triton.jit
def is_finite(tile: tl.tensor) -> tl.tensor:
    return tl.max(as_bits(tile) & 0x7FFFFFFF) < 0x7F800000


@triton.jit
def exact_product(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    data_rows: tl.tensor,
    scale_rows: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
    dtype: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    x_scale: tl.tensor = None,
    X_WIDTH: tl.constexpr = None,
) -> tl.tensor:
    """Weight rows times input rows, in float32, summed over columns `first` to `end` in whole steps.

    The input is of `dtype`, or folded e4m3 bytes if it comes with `x_scale`. X_WIDTH says that it is in operand order.
    """
    FOLDED: tl.constexpr = blocks.E4M3.value
    total = tl.zeros((data_rows.shape[0], x_rows.shape[0]), tl.float32)
    for start in tl.range(first, end, STEP, num_stages=STAGES):
        column = start + tl.arange(0, STEP)[None, :]
        place = column if X_WIDTH is None else column_after_reordering(column, FMT.bits, X_WIDTH)
        x = tl.load(x_rows + place, x_mask & (column < K), 0)
        if x_scale is not None:
            x = narrow(blocks.decode(x, FOLDED) * x_scale, dtype)
        elements, scale = load_blocks(data_rows, scale_rows, True, start, K, STEP, FMT, BLOCK)
        total = dot(blocks.apply_scales(elements, scale, FMT, dtype).reshape(data_rows.shape[0], STEP), x.T, total)
    return total
