"""Temporary memory for eager calls, in less host time than allocating it. Nothing here needs Triton.

Only the default stream reuses any: no CUDA graph can capture that one, and it runs all its users' kernels in order.
Scratch is out of its pool while a call launches, so that no other thread's kernels come between that call's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...torch_internals import allocator

# In bytes. cuBLAS keeps as many as the first.
_SCRATCH, _ZEROS = 32 * 2**20, 8 * 2**20


def with_scratch(device: torch.device, size: int, launch: Callable[..., None]) -> Callable[..., None]:
    """A function of the raw stream and other arguments, which calls `launch` with the address of `size` bytes first."""
    pool = _pool_of(device, "scratch")
    empty, spare = (allocator(device, (length,), torch.uint8) for length in (size, _SCRATCH))

    def run(stream: int, *arguments: Any) -> None:
        if stream or size > _SCRATCH:
            scratch = empty()
            return launch(scratch.data_ptr(), stream, *arguments)
        try:
            scratch = pool.pop()
        except IndexError:
            scratch = spare()
        launch(scratch.data_ptr(), stream, *arguments)
        pool.append(scratch)

    return run


def zeros(device: torch.device, size: int) -> Callable[[int], tuple[int, torch.Tensor]]:
    """A function of the raw stream. It gives the address of `size` zero bytes, and a tensor to hold while launching.

    They are cut from a larger buffer, so that one kernel clears them for many calls.
    """
    size += -size % 16
    pool = _pool_of(device, "zeros")
    empty, spare = (allocator(device, (length,), torch.uint8) for length in (size, _ZEROS))

    def take(stream: int) -> tuple[int, torch.Tensor]:
        if stream or size > _ZEROS:
            buffer = empty().zero_()
            return buffer.data_ptr(), buffer
        try:
            buffer, left = pool.pop()
        except IndexError:
            left = 0
        if left < size:
            buffer, left = spare().zero_(), _ZEROS
        pool.append((buffer, left - size))
        return buffer.data_ptr() + left - size, buffer

    return take


@functools.cache
def _pool_of(device: torch.device, purpose: str) -> list[Any]:
    return []
