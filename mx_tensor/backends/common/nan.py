"""Looks for NaN in a tensor of any layout, eight bytes at a time wherever the layout allows."""

from collections.abc import Iterator

import torch

from ... import kernels
from ...numerics.nan import INTEGERS, NAN_TESTS, NanTest, any_lane_is_nan
from .hardware import hardware_of

# A CPU tile stays in cache between passes. Elsewhere a tile must be large enough to hide its launches.
_CPU_TILE_BYTES = 1 << 19
_GPU_TILE_BYTES = 1 << 23


def has_nan(t: torch.Tensor, dtype: torch.dtype, use_kernel: bool | None = None) -> torch.Tensor:
    """Reads the elements of `t` as `dtype`, which has their size."""
    found = t.new_zeros((), dtype=torch.bool)
    if t.numel() == 0:
        return found
    if use_kernel is None:
        use_kernel = hardware_of(t.device).prefers_kernels
    for piece in _pieces(_in_memory_order(t.view(INTEGERS[t.itemsize]))):
        test = NAN_TESTS[dtype].across(t.itemsize, piece.itemsize)
        if use_kernel:
            kernels.nan.find(piece, test, found)
        else:
            _find_in_tiles(piece, test, t.itemsize, found)
    return found


def _in_memory_order(t: torch.Tensor) -> torch.Tensor:
    """The same elements in as few axes as can be, the innermost last, and without the repeats of an expanded one."""
    sizes, strides = [1], [1]
    for stride, size in sorted(zip(t.stride(), t.shape, strict=True)):
        if size == 1 or stride == 0:
            continue
        if sizes[0] == 1:
            sizes[0], strides[0] = size, stride
        elif stride == sizes[0] * strides[0]:
            sizes[0] *= size
        else:
            sizes, strides = [size, *sizes], [stride, *strides]
    return t.as_strided(sizes, strides)


def _pieces(t: torch.Tensor) -> list[torch.Tensor]:
    """The aligned middle of each row as 64-bit words, and what is left at its two ends."""
    lanes = 8 // t.itemsize
    head = -t.storage_offset() % lanes
    end = head + (t.shape[-1] - head) // lanes * lanes
    rows_align = t.stride(-1) == 1 and all(stride % lanes == 0 for stride in t.stride()[:-1])
    if not rows_align or end <= head or (t.data_ptr() + head * t.itemsize) % 8:
        return [t]
    return [piece for piece in (t[..., :head], t[..., head:end].view(torch.int64), t[..., end:]) if piece.numel()]


def _find_in_tiles(words: torch.Tensor, test: NanTest, lane_bytes: int, found: torch.Tensor) -> None:
    most = (_CPU_TILE_BYTES * torch.get_num_threads() if words.is_cpu else _GPU_TILE_BYTES) // words.itemsize
    scratch = words.new_empty(min(most, words.numel()))
    for tile in _tiles(words, most):
        found |= any_lane_is_nan(tile, test, lane_bytes, scratch)


def _tiles(t: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    if rows := most // t.shape[1:].numel():
        yield from t.split(rows)
    else:
        for row in t:
            yield from _tiles(row, most)
