"""Adding to the residual stream, and the RMSNorm that follows, in one kernel."""

import torch
import triton
import triton.language as tl

from ..common.launch import Launch
from ..common.primitives import let_next_kernel_start, narrow, rounded, wait_for_inputs, widen
from .arguments import Norm, Update


@triton.jit
def inverse_rms(x: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    """Along the last axis, which is 0 from WIDTH on."""
    return tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / WIDTH + EPSILON)


@triton.jit
def weighted(x: tl.tensor, weight: tl.tensor, STYLE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    if STYLE == "round first":
        x = rounded(x, dtype)
    if STYLE == "one plus":
        weight += 1.0
    return rounded(x * weight, dtype)


@triton.jit
def _add_norm(
    RESIDUAL: tl.tensor,
    ROWS: tl.tensor,
    ROW_WEIGHTS: tl.tensor,
    ROWS_NORM: tl.tensor,
    NORM: tl.tensor,
    SUM: tl.tensor,
    OUT: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS_EPSILON: tl.constexpr,
    EPSILON: tl.constexpr,
    STYLE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = OUT.dtype.element_ty
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    is_real = column < WIDTH
    # No step writes a model's weights, so they can be on their way while the kernel before this one runs.
    weight = widen(tl.load(NORM + column, is_real, 0.0))
    if ROWS_NORM is not None:
        rows_weight = widen(tl.load(ROWS_NORM + column, is_real, 0.0))
    wait_for_inputs()
    let_next_kernel_start()
    x = widen(tl.load(RESIDUAL + token * WIDTH + column, is_real, 0.0))
    if ROWS is not None:
        update = tl.zeros((TILE,), tl.float32)
        for k in tl.static_range(TOP_K):
            row = widen(tl.load(ROWS + (token * TOP_K + k) * WIDTH + column, is_real, 0.0))
            if ROW_WEIGHTS is not None:
                row = rounded(row * widen(tl.load(ROW_WEIGHTS + token * TOP_K + k)), dtype)
            update += row
        update = rounded(update, dtype)
        if ROWS_NORM is not None:
            update = weighted(update * inverse_rms(update, WIDTH, ROWS_EPSILON), rows_weight, STYLE, dtype)
        x = rounded(x + update, dtype)
        tl.store(SUM + token * WIDTH + column, narrow(x, dtype), is_real)
    out = weighted(x * inverse_rms(x, WIDTH, EPSILON), weight, STYLE, dtype)
    tl.store(OUT + token * WIDTH + column, narrow(out, dtype), is_real)


def add_norm(residual: torch.Tensor, update: Update | None, norm: Norm) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum, and its norm. All tensors are contiguous, with a row for each token."""
    (tokens, width), out = residual.shape, torch.empty_like(residual)
    rows, weights, rows_norm = update or (None, None, None)
    total, tile = torch.empty_like(residual) if update else residual, triton.next_power_of_2(width)
    Launch(
        _add_norm,
        (tokens,),
        residual.device,
        WIDTH=width,
        TILE=tile,
        TOP_K=1 if weights is None else weights.shape[1],
        ROWS_EPSILON=rows_norm.epsilon if rows_norm else 0.0,
        EPSILON=norm.epsilon,
        STYLE=norm.style,
        num_warps=min(max(tile // 256, 1), 16),
        launch_pdl=True,
    )(residual, rows, weights, rows_norm.weight if rows_norm else None, norm.weight, total, out)
    return total, out
