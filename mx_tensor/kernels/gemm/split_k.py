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
def _split_k_reduce(SCRATCH: tl.tensor, Y: tl.tensor, offset: tl.tensor, size: tl.tensor, split: tl.tensor) -> None:
    let_next_kernel_start()
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    first = (SCRATCH + offset).to(tl.pointer_type(tl.float32)) + index
    wait_for_inputs()
    total = tl.load(first, index < size)
    for k_slice in tl.static_range(1, _MAX_SPLIT):
        total += tl.load(first + k_slice * tl.cast(size, tl.int64), (index < size) & (k_slice < split), 0.0)
    tl.store(Y + index, narrow(total, Y.dtype.element_ty), index < size)


def plan(device: torch.device, offset: int, size: int, split: int) -> Launch:
    """Takes a scratch tensor with `split` partial sums of `size` values from element `offset` on, and the output."""
    grid = (triton.cdiv(size, TILE.value),)
    return Launch(_split_k_reduce, grid, device, offset=offset, size=size, split=split, launch_pdl=True)
