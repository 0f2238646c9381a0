"""Reordering the columns of a tile. `nvidia.decode` says what order the tensor cores get them in, and why."""

import triton
import triton.language as tl


@triton.jit
def join4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Interleaves four matrices along their rows."""
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], a.shape[1] * 4)


@triton.jit
def split4(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Undoes join4."""
    even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 4, 2, 2).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@triton.jit
def pair_up(tile: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Reorders each eight columns of a matrix so that those which share a register are adjacent."""
    if BITS < 8:
        tile = tile.reshape(tile.shape[0], tile.shape[1] // 8, 2, 4).permute(0, 1, 3, 2).reshape(tile.shape)
    return tile


@triton.jit
def deal_to_threads(tile: tl.tensor, RUN: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Reorders each four runs of columns so that they take turns."""
    runs = tile.reshape(tile.shape[0], tile.shape[1] // (4 * RUN), 4, RUN // WIDTH, WIDTH)
    return runs.permute(0, 1, 3, 2, 4).reshape(tile.shape)
