"""Recomputes the outputs of a folded product that depend on a marked row, with no word to the host.

Each program looks at the marks of a run of rows of one operand, and nearly always exits there. Otherwise it gathers
the marked rows and multiplies them, in 16 bits, by one tile of the other operand.
"""

import functools

import torch
import triton
import triton.language as tl

from ..numerics.formats import Format
from .exact import exact_product
from .fold import Folded
from .launch import Launch
from .primitives import let_next_kernel_start, narrow, wait_for_inputs, widen

RUN = tl.constexpr(1024)
TILE = tl.constexpr(64)
STEP = tl.constexpr(128)


@triton.jit
def _nth_marked(marks: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Where TILE consecutive marks lie, from the `first` on. Past the last mark it gives RUN."""
    seen = tl.cumsum(marks, 0)
    place = tl.full((TILE,), RUN, tl.int32)
    for lane in range(tl.minimum(tl.sum(marks) - first, TILE)):
        place = tl.where(tl.arange(0, TILE) == lane, tl.sum((seen <= first + lane).to(tl.int32)), place)
    return place


@triton.jit(do_not_specialize=["M"])
def _repair(
    X_EXACT: tl.tensor,
    X_FOLDED: tl.tensor,
    X_SCALE: tl.tensor,
    X_MARKED: tl.tensor,
    DATA: tl.tensor,
    SCALE: tl.tensor,
    W_MARKED: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    data_stride: tl.tensor,
    scale_stride: tl.tensor,
    y_stride: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    FMT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    let_next_kernel_start()
    dtype: tl.constexpr = Y.dtype.element_ty
    input_programs = tl.cdiv(M, RUN) * tl.cdiv(N, TILE)
    of_input = tl.program_id(0) < input_programs
    program = tl.program_id(0) - tl.where(of_input, 0, input_programs)
    tiles = tl.cdiv(tl.where(of_input, N, M), TILE)
    run = (program // tiles).to(tl.int64) * RUN
    tile = (program % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    row = run + tl.arange(0, RUN)
    marks = tl.load(tl.where(of_input, X_MARKED, W_MARKED) + row, row < tl.where(of_input, M, N), 0).to(tl.int32)

    for first in range(0, tl.sum(marks), TILE):
        place = _nth_marked(marks, first)
        gathered = tl.where(place < RUN, run + place, tl.maximum(M, N))
        m, n = tl.where(of_input, gathered, tile), tl.where(of_input, tile, gathered)
        # Where both rows are marked, the input's program alone writes, so that no result depends on timing.
        use_m = (m < M) & (of_input | (tl.load(X_MARKED + m, m < M, 0) == 0))
        weight_row = tl.minimum(n, N - 1)[:, None]
        data, scales = DATA + weight_row * data_stride, SCALE + weight_row * scale_stride
        x_row, x_mask = m[:, None] * PADDED, use_m[:, None]
        if of_input:
            total = exact_product(X_EXACT + x_row, x_mask, data, scales, 0, K, K, FMT, BLOCK, dtype, STEP, 3)
        else:
            x_scale = tl.load(X_SCALE + m[:, None], x_mask, 0.0)
            total = exact_product(X_FOLDED + x_row, x_mask, data, scales, 0, K, K, FMT, BLOCK, dtype, STEP, 3, x_scale)
        if BIAS is not None:
            total += widen(tl.load(BIAS + n, n < N, 0.0))[:, None]
        tl.store(Y + m[None, :] * y_stride + n[:, None], narrow(total, dtype), use_m[None, :] & (n[:, None] < N))


@functools.lru_cache(maxsize=1024)
def _plan(device: torch.device, dtype: torch.dtype, has_bias: bool, m: int, n: int, **bound: object) -> Launch:
    run, tile = RUN.value, TILE.value
    programs = triton.cdiv(m, run) * triton.cdiv(n, tile) + triton.cdiv(n, run) * triton.cdiv(m, tile)
    return Launch(_repair, (programs,), device, M=m, N=n, launch_pdl=True, num_stages=1, **bound)


def repair(
    out: torch.Tensor,
    x: Folded,
    x_exact: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    weight_marked: torch.Tensor,
    bias: torch.Tensor | None,
    fmt: Format,
    block_size: int,
    k: int,
) -> None:
    launch = _plan(
        out.device,
        out.dtype,
        bias is not None,
        *out.shape,
        data_stride=data.stride(0),
        scale_stride=scale.stride(0),
        y_stride=out.stride(0),
        K=k,
        PADDED=x_exact.shape[1],
        FMT=fmt,
        BLOCK=block_size,
    )
    launch(x_exact, *x, data, scale, weight_marked, bias, out)
