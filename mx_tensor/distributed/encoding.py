"""Rows of a weight in 9.5 bits a value, from which its MXFP8 casts along both axes follow exactly.

The two casts of a value differ only in their scales. The value is sent as the e4m3 element of the cast with the smaller
scale, which rceil never clips. Rounding that again gives the other cast, unless it lands on a tie, so one more bit says
on which side the value lay. The receiver moves each element a little to that side, and has a plain weight that is not
the master weight but casts just as it does. So one all-gather serves forward, recomputation and backward alike.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..numerics.formats import Format
from ..numerics.rounding import Rounding
from ..tensor.convert import to_mx

FORMAT, ROUNDING = Format.mxfp8_e4m3, Rounding.RCEIL
# float16 lacks the range to hold an element times its scale.
DTYPES = (torch.bfloat16, torch.float32)

# More than a step of bfloat16, and less than half a step of e4m3.
_NUDGE = 2**-6


def part_shapes(rows: int, columns: int, block_size: int) -> list[torch.Size]:
    """Of the elements, the bits, and the scales along rows and along columns, when every shard has `rows` rows."""
    # A shard that starts inside a block reaches into one more.
    bands = -(-rows // block_size) + bool(rows % block_size)
    shapes = (rows, columns), (rows, -(-columns // 8)), (rows, -(-columns // block_size)), (bands, columns)
    return [torch.Size(shape) for shape in shapes]


def encode(shard: torch.Tensor, first_row: int, block_size: int) -> list[torch.Tensor]:
    """Tensors of bytes. A block that two ranks share gets a scale from each, neither larger than the true one."""
    rows, columns = shard.shape
    bands, above = part_shapes(rows, columns, block_size)[-1][0], first_row % block_size
    in_bands = F.pad(shard, (0, 0, above, bands * block_size - above - rows))
    scales = [to_mx(t, FORMAT, ROUNDING, axis, block_size)._scale for t, axis in ((shard, 1), (in_bands, 0))]
    exact = shard / _smaller_scales(scales[0], scales[1], first_row, block_size, shard.dtype)
    elements = exact.to(FORMAT.storage_dtype)
    magnitude, rounded = exact.abs(), elements.float().abs()
    # A tie goes to the even side, which is up if the two lowest bits that count are both set.
    significand = rounded.view(torch.int32) & ((1 << 23) - 1) | (1 << 23)
    tie_goes_up = significand & ((significand & -significand) << 1) != 0
    is_above = torch.where(magnitude == rounded, tie_goes_up, magnitude > rounded)
    bits = F.pad(is_above.view(torch.uint8), (0, -columns % 8)).unflatten(1, (-1, 8)) << _bit_places(shard.device)
    return [elements.view(torch.uint8), bits.sum(-1, dtype=torch.uint8), *scales]


def decode(parts: Sequence[torch.Tensor], first_row: int, block_size: int, dtype: torch.dtype) -> torch.Tensor:
    elements, bits, row_scales, column_scales = parts
    is_above = (bits[..., None] >> _bit_places(bits.device)).bitwise_and_(1).flatten(1)[:, : elements.shape[1]]
    values = is_above.to(dtype).mul_(2 * _NUDGE).add_(1 - _NUDGE).mul_(elements.view(FORMAT.storage_dtype).to(dtype))
    # Past the largest element, a block would take the next scale.
    values.clamp_(-FORMAT.largest, FORMAT.largest)
    values.mul_(_smaller_scales(row_scales, column_scales, first_row, block_size, dtype))
    return values.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)


def _bit_places(device: torch.device) -> torch.Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)


def _smaller_scales(
    row_scales: torch.Tensor, column_scales: torch.Tensor, first_row: int, block_size: int, dtype: torch.dtype
) -> torch.Tensor:
    """For each value. Where both of its blocks are NaN it is Inf, by which the value decodes as NaN."""
    along_rows, along_columns = (
        scale.view(FORMAT.scale_type.dtype).to(dtype).masked_fill_(scale == FORMAT.scale_type.nan, torch.inf)
        for scale in (row_scales, column_scales)
    )
    return torch.minimum(
        along_rows.repeat_interleave(block_size, 1)[:, : column_scales.shape[1]],
        along_columns.repeat_interleave(block_size, 0).narrow(0, first_row % block_size, len(row_scales)),
    )
