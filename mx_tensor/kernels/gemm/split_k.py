"""The reduction of split-K: adds up a matmul's float32 partial sums, always in the same order."""

import torch
import triton
import triton.language as tl

from ..common.heuristics import MAX_SPLIT
from ..common.launch import Launch
from ..common.primitives import let_next_kernel_start, narrow, wait_for_inputs

TILE = tl.constexpr(512)
_MAX_SPLIT = tl.constexpr(MAX_SPLIT)


@triton.jit(do_not_specialize=["split"])
def _split_k_reduce(
    SCRATCH: tl.tensor, Y: tl.tensor, offset: tl.tensor, width: tl.tensor, skipped: tl.tensor, split: tl.tensor
) -> None:
    let_next_kernel_start()
    row, column = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    first = (SCRATCH + offset).to(tl.pointer_type(tl.float32)) + row * width + column
    size = tl.num_programs(1).to(tl.int64) * width
    wait_for_inputs()
    total = tl.load(first, column < width)
    for k_slice in tl.static_range(1, _MAX_SPLIT):
        total += tl.load(first + k_slice * size, (column < width) & (k_slice < split), 0.0)
    tl.store(Y + row * width + (row + 1) * skipped + column, narrow(total, Y.dtype.element_ty), column < width)


def plan(device: torch.device, offset: int, shape: tuple[int, int], split: int, skipped: int = 0) -> Launch:
    """Takes a scratch tensor with `split` partial sums from element `offset` on, and the output, of this shape.

    The partial sums leave out the first `skipped` columns.
    """
    rows, width = (shape[0], shape[1] - skipped) if skipped else (1, shape[0] * shape[1])
    bound = {"offset": offset, "width": width, "skipped": skipped, "split": split}
    return Launch(_split_k_reduce, (triton.cdiv(width, TILE.value), rows), device, **bound, launch_pdl=True)
