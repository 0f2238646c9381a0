"""The rotation of each group of a row's values by Sylvester's Hadamard matrix, over the root of its size.

That matrix is symmetric and orthogonal, so the rotation is its own inverse, and leaves a matmul as it was if both
operands get it. It spreads an outlier over its group, whose other values a 4-bit cast would otherwise lose.
"""

import torch

from .formats import Format, as_format

SIZES = (16, 32, 64, 128)
_TAG = "+hadamard"


def tagged(fmt: str, size: int | None) -> str:
    """A format's name as custom ops take it, such as "mxfp4+hadamard32".

    A release that lacked a new argument would load an exported program without it. An unknown format it refuses.
    """
    return fmt if size is None else f"{fmt}{_TAG}{size}"


def untagged(name: str) -> tuple[Format, int | None]:
    fmt, _, size = name.partition(_TAG)
    return as_format(fmt), int(size) if size else None


def check_size(size: int | None, length: int = 0) -> None:
    """`length` is that of the axis to rotate."""
    if size is not None and (type(size) is not int or size not in SIZES):
        raise ValueError(f"hadamard must be 16, 32, 64 or 128, or None for no rotation, not {size!r}")
    if size is not None and length % size:
        raise ValueError(f"hadamard={size} rotates whole groups, and {length} values are not a multiple of {size}")


def rotate(x: torch.Tensor, size: int) -> torch.Tensor:
    """Along the last axis, in float32 unless `x` is float64. Every backend keeps this order of operations."""
    # With a row for each place in a group, every step is on long contiguous runs.
    places = x.reshape(-1, size).t()
    now, after = (x.new_empty(places.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(2))
    now.copy_(places)
    for level in range(size.bit_length() - 1):
        pairs = (size >> (level + 1), 2, places.shape[1] << level)
        (first, second), (sums, differences) = now.view(pairs).unbind(1), after.view(pairs).unbind(1)
        torch.add(first, second, out=sums)
        torch.sub(first, second, out=differences)
        now, after = after, now
    return now.mul_(size**-0.5).t().reshape(x.shape)


def matrix(size: int) -> torch.Tensor:
    """Of ones and minus ones, in float32 on the CPU."""
    return rotate(torch.eye(size, dtype=torch.float32, device="cpu"), size).sign().contiguous()
