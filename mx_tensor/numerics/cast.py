"""The cast and its inverse on a matrix, with blocks along the rows. Every backend gives these bits."""

import torch
import torch.nn.functional as F

from .elements import element_values, encode_elements
from .float64 import round_to_odd
from .formats import Format
from .packing import pack, unpack_pairs
from .parts import Parts
from .rounding import Rounding
from .stochastic import round_at_random, uniform
from .tables import lookup_table


def quantize(
    x: torch.Tensor,
    fmt: Format,
    rounding: Rounding,
    block_size: int,
    seed: torch.Tensor | None = None,
    first_row: int = 0,
) -> Parts:
    """Packed elements and scale bytes of a matrix that is not empty.

    A short last block is padded with zeros. A block holding NaN or Inf gets a NaN scale and zero elements.
    With a seed, elements are rounded at random, as those of the rows from `first_row` on of a larger matrix would be.
    """
    x = x if x.dtype == torch.float64 else x.float()
    blocks = F.pad(x, (0, -x.shape[1] % block_size)).contiguous().unflatten(1, (-1, block_size))
    scale = fmt.scale_type.choose(blocks, fmt, rounding)
    scaled = blocks / fmt.scale_type.values(scale)[..., None]
    scaled.masked_fill_((scale == fmt.scale_type.nan)[..., None], 0.0)
    if x.dtype == torch.float64:
        scaled = round_to_odd(scaled)
    if seed is not None:
        scaled = round_at_random(scaled, uniform(seed, first_row, *blocks.flatten(1).shape).view_as(blocks), fmt)
    return Parts(pack(encode_elements(scaled, fmt).flatten(1), fmt.bits), scale)


def dequantize(parts: Parts, fmt: Format, dtype: torch.dtype) -> torch.Tensor:
    """The values of a packed matrix that is not empty, padding included.

    Each is rounded once and saturates at the largest finite `dtype`. Inf and NaN codes decode as such, and
    a NaN scale makes its whole block NaN.
    """
    data, scale = parts
    pairs = _pair_table(data.device, fmt).index_select(0, unpack_pairs(data, fmt.bits).flatten())
    elements = pairs.view(torch.float32).view(*scale.shape, -1)
    # No product underflows float32, so each is exact unless it overflows, and then it saturates.
    values = elements.to(torch.promote_types(dtype, torch.float32)) * fmt.scale_type.values(scale)[..., None]
    limit = torch.finfo(dtype).max
    return torch.where(elements.isinf(), values, values.clamp(-limit, limit)).to(dtype).flatten(1)


@lookup_table
def _pair_table(device: torch.device, fmt: Format) -> torch.Tensor:
    """For each pair of codes, their two float32 values in one int64."""
    values = element_values(fmt, device)
    second, first = torch.meshgrid(values, values, indexing="ij")
    return torch.stack([first, second], -1).view(torch.int64).flatten()
