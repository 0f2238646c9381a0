"""Descriptors with which Hopper's TMA moves tiles of a matrix to and from shared memory."""

import functools
from typing import NamedTuple

import torch

from ..common.errors import compiling
from ..common.triton_internals import TensorDescriptor, gl


class _Address(NamedTuple):
    """Stands for a tensor, so that a cached descriptor does not keep its memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class Tiling(NamedTuple):
    """A matrix whose rows start at multiples of 16 bytes. Reads past its edges give zeros, and writes are dropped."""

    dtype: torch.dtype
    shape: tuple[int, int]
    row_stride: int
    tile: tuple[int, int]


@functools.lru_cache(maxsize=4096)
def tensor_map(tiling: Tiling, address: int) -> TensorDescriptor:
    """Cached, because making one takes as long as a launch, and torch's allocator hands out the same addresses."""
    dtype, shape, row_stride, tile = tiling
    with compiling("a tensor descriptor"):
        layout = gl.NVMMASharedLayout(min(128, tile[1] * dtype.itemsize), 8 * dtype.itemsize)
        return TensorDescriptor(_Address(address, dtype), list(shape), [row_stride, 1], list(tile), layout)
