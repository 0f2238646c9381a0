"""The activation of a gated MLP."""

import torch
import triton
import triton.language as tl

from ..common.launch import Launch
from ..common.primitives import let_next_kernel_start, narrow, rounded, wait_for_inputs, widen
from .arguments import Activation

_TILE = 512


@triton.jit
def _gate(
    GATE_UP: tl.tensor,
    OUT: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = OUT.dtype.element_ty
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_real, values = column < WIDTH, GATE_UP + row * (2 * WIDTH)
    wait_for_inputs()
    let_next_kernel_start()
    if ACTIVATION == "clamped":
        gate = widen(tl.load(values + 2 * column, is_real, 0.0))
        up = widen(tl.load(values + 2 * column + 1, is_real, 0.0))
        # Unlike tl.minimum, this keeps a NaN.
        gate = rounded(tl.where(gate > LIMIT, LIMIT, gate), dtype)
        up = rounded(tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)), dtype)
        gate *= rounded(tl.sigmoid(rounded(gate * ALPHA, dtype)), dtype)
        up = rounded(up + 1.0, dtype)
    else:
        gate = widen(tl.load(values + column, is_real, 0.0))
        up = widen(tl.load(values + WIDTH + column, is_real, 0.0))
        if ACTIVATION == "silu":
            gate *= tl.sigmoid(gate)
        else:
            # (1 + tanh(z)) / 2 is sigmoid(2z), and the first constant is 2 * sqrt(2 / pi).
            gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    tl.store(OUT + row * WIDTH + column, narrow(rounded(gate, dtype) * up, dtype), is_real)


def gate(gate_up: torch.Tensor, activation: Activation, alpha: float = 0.0, limit: float = 0.0) -> torch.Tensor:
    """From contiguous rows of gate and up values. Only the clamped activation has an `alpha` and a `limit`."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    constants = {"WIDTH": width, "TILE": _TILE, "ACTIVATION": activation, "ALPHA": float(alpha), "LIMIT": float(limit)}
    Launch(_gate, (rows, triton.cdiv(width, _TILE)), out.device, **constants, launch_pdl=True)(gate_up, out)
    return out
