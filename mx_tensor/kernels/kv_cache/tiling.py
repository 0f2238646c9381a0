"""How attention over packed keys and values is divided among programs. Nothing here needs Triton."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...numerics.formats import Format
from ...numerics.parts import stored_lengths

BLOCK_SIZE, MOST_WIDTH = 32, 256
Formats = tuple[Format, Format]
"""Of the keys, and of the values."""
ROWS = 16
"""Of every matmul. That is too few for wgmma, and so for the race that `primitives.dot` describes."""


@dataclass(frozen=True)
class Head:
    """What the kernels are compiled for. Strides are in bytes, from one token to the next."""

    width: int
    keys: Format
    values: Format
    key_stride: int
    key_scale_stride: int
    value_stride: int
    value_scale_stride: int

    @staticmethod
    def contiguous(width: int, keys: Format, values: Format) -> "Head":
        return Head(width, keys, values, *(n for fmt in (keys, values) for n in stored_lengths(width, fmt, BLOCK_SIZE)))

    @property
    def blocks(self) -> int:
        return -(-self.width // BLOCK_SIZE)

    @property
    def tile_width(self) -> int:
        return max(64, _power_of_two(self.width))

    @property
    def alignments(self) -> tuple[int, int]:
        return alignment_of(self.keys), alignment_of(self.values)

    @property
    def partial_size(self) -> int:
        """In floats: a split's sum for one query, its two figures, and what keeps the next aligned."""
        return self.tile_width + 4


class Tiling(NamedTuple):
    queries: int
    """2, 4 or 8. With more, a plane of fp4 would be too narrow for a matmul."""
    tokens: int
    warps: int
    stages: int
    programs_per_sm: int = 1
    """As many as its registers and shared memory hold at once. Tokens are split to fill whole waves of them."""
    registers: int | None = None
    """The most that a thread may have, which lets more programs run at once."""


# By a head's tile width, and whether more than 4 queries share it. First for elements of 8 bits, then for fewer.
TILINGS = {
    (64, False): (Tiling(8, 32, 1, 3, 12, 168), Tiling(8, 64, 1, 3, 8)),
    (64, True): (Tiling(8, 32, 1, 3, 12, 168), Tiling(8, 64, 1, 3, 8)),
    (128, False): (Tiling(4, 64, 2, 3, 4), Tiling(4, 32, 1, 3, 8)),
    (128, True): (Tiling(8, 32, 1, 3, 8), Tiling(8, 32, 1, 3, 8)),
    (256, False): (Tiling(4, 32, 2, 3, 4), Tiling(4, 32, 2, 3, 4)),
    (256, True): (Tiling(4, 32, 2, 3, 4), Tiling(4, 32, 2, 3, 4)),
}
# Likewise, by tile width alone. With 8 queries a plane of fp4 is so narrow that every warp would do all the work.
ONE_LAUNCH_TILINGS = {
    64: (Tiling(4, 256, 8, 3), Tiling(4, 256, 4, 3)),
    128: (Tiling(4, 256, 8, 3), Tiling(4, 256, 4, 3)),
    256: (Tiling(4, 128, 8, 3), Tiling(4, 128, 8, 3)),
}
MOST_TOKENS_IN_ONE_LAUNCH = 768
"""For heads up to 128 wide. Wider ones get half as many."""
LEAST_TOKENS_IN_A_SPLIT, MOST_SPLITS = 64, 256
_FULL_ENOUGH = 0.85


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def suits_one_launch(head: Head, tokens: int | None, dtype: torch.dtype) -> bool:
    """For at most `tokens`."""
    most = MOST_TOKENS_IN_ONE_LAUNCH // (2 if head.width > 128 else 1)
    return dtype != torch.float32 and tokens is not None and tokens <= most


def tiling_for(head: Head, queries: int, in_one_launch: bool = False) -> Tiling:
    """`queries` share the head."""
    tilings = ONE_LAUNCH_TILINGS[head.tile_width] if in_one_launch else TILINGS[head.tile_width, queries > 4]
    return tilings[max(head.keys.bits, head.values.bits) < 8]


def split_count(tiling: Tiling, programs: int, sm_count: int, tokens: int | None, dtype: torch.dtype) -> int:
    """For `programs` without splitting, and at most `tokens`. It is 0 in float32, which the first pass would round."""
    if dtype == torch.float32:
        return 0
    most = MOST_SPLITS if tokens is None else -(-tokens // LEAST_TOKENS_IN_A_SPLIT)
    # The fewest waves that are nearly full. Each further wave pays again for the start and the end of a program.
    places = wave = tiling.programs_per_sm * sm_count
    while places // programs * programs < _FULL_ENOUGH * places:
        places += wave
    return max(min(places // programs, most, MOST_SPLITS), 1)


def alignment_of(fmt: Format) -> int:
    """In bytes, of the rows of elements that the kernels read."""
    return 4 if fmt.bits == 6 else 16
