"""Finding NaN in a word of several floats at once.

A float is NaN if its magnitude's code is above a threshold. With the signs masked off, adding the gap from there to the
top bit carries into that bit, and never into the next lane.
"""

from typing import NamedTuple

import torch

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By their size in bytes."""


class NanTest(NamedTuple):
    """A lane is NaN if the top bit of `(x & magnitude) + gap` is set, where `x` is its bits xor `flip`."""

    magnitude: int
    gap: int
    unsigned: bool = False
    """The top bit is no sign, and must be set in `x` too."""
    flip: int = 0

    def across(self, lane_bytes: int, word_bytes: int) -> "NanTest":
        """The same test for every lane of a word. No constant has its top bit set, so all fit a signed integer."""
        ones = (256**word_bytes - 1) // (256**lane_bytes - 1)
        return NanTest(self.magnitude * ones, self.gap * ones, self.unsigned, self.flip * ones)


_ONLY_0X80 = NanTest(0x7F, 1, unsigned=True, flip=0x7F)

NAN_TESTS = {
    torch.float8_e4m3fn: NanTest(0x7F, 1),
    torch.float8_e5m2: NanTest(0x7F, 3),
    torch.float8_e8m0fnu: NanTest(0x7F, 1, unsigned=True),
    torch.float8_e4m3fnuz: _ONLY_0X80,
    torch.float8_e5m2fnuz: _ONLY_0X80,
    torch.float16: NanTest(2**15 - 1, 2**10 - 1),
    torch.bfloat16: NanTest(2**15 - 1, 2**7 - 1),
    torch.float32: NanTest(2**31 - 1, 2**23 - 1),
    torch.float64: NanTest(2**63 - 1, 2**52 - 1),
}


def any_lane_is_nan(words: torch.Tensor, test: NanTest, lane_bytes: int, scratch: torch.Tensor) -> torch.Tensor:
    """For integers that are not empty, and a `test` across them. `scratch` is flat, and at least as large."""
    flat = scratch[: words.numel()]
    if test.flip:
        words = words ^ test.flip
    sums = torch.bitwise_and(words, test.magnitude, out=flat.view(words.shape)).add_(test.gap)
    if test.unsigned:
        sums &= words
    return flat.view(INTEGERS[lane_bytes]).amin() < 0
