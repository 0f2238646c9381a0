"""The cast and its inverse on a matrix, with blocks along the rows. Every backend gives these bits."""

import torch
import torch.nn.functional as F

from . import e4m3, e8m0
from .elements import element_values, encode_elements
from .float64 import round_to_odd
from .formats import Format
from .packing import pack, unpack_pairs
from .parts import Parts
from .rounding import Rounding
from .stochastic import round_at_random, uniform
from .tables import lookup_table
from .tensor_scale import applied, as_float32


def choose_scales(
    blocks: torch.Tensor, fmt: Format, rounding: Rounding, tensor_scale: torch.Tensor | None
) -> torch.Tensor:
    """The scale byte of each block of [rows, blocks, block size]."""
    if tensor_scale is None:
        return e8m0.choose_scales(blocks, fmt, rounding)
    return e4m3.choose_scales(blocks.abs().amax(-1), applied(torch.full_like(tensor_scale, fmt.largest), tensor_scale))


def steps_of(scale: torch.Tensor, fmt: Format, tensor_scale: torch.Tensor | None) -> torch.Tensor:
    """The float32 by which each block's elements are multiplied."""
    return applied(fmt.scale_type.values(scale), tensor_scale)


def quantize(
    x: torch.Tensor,
    fmt: Format,
    rounding: Rounding,
    block_size: int,
    seed: torch.Tensor | None = None,
    first_row: int = 0,
    tensor_scale: torch.Tensor | None = None,
) -> Parts:
    """Packed elements and scale bytes of a matrix that is not empty.

    A short last block is padded with zeros. A block holding NaN or Inf gets a NaN scale and zero elements.
    With a seed, elements are rounded at random, as those of the rows from `first_row` on of a larger matrix would be.
    """
    x = x if x.dtype == torch.float64 and tensor_scale is None else as_float32(x)
    blocks = F.pad(x, (0, -x.shape[1] % block_size)).contiguous().unflatten(1, (-1, block_size))
    scale = choose_scales(blocks, fmt, rounding, tensor_scale)
    scaled = blocks / steps_of(scale, fmt, tensor_scale)[..., None]
    scaled.masked_fill_((scale == fmt.scale_type.nan)[..., None], 0.0)
    if x.dtype == torch.float64:
        scaled = round_to_odd(scaled)
    if seed is not None:
        scaled = round_at_random(scaled, uniform(seed, first_row, *blocks.flatten(1).shape).view_as(blocks), fmt)
    return Parts(pack(encode_elements(scaled, fmt).flatten(1), fmt.bits), scale)


def dequantize(parts: Parts, fmt: Format, dtype: torch.dtype) -> torch.Tensor:
    """The values of a packed matrix that is not empty, padding included.

    Each is its element times its step, and saturates at the largest finite `dtype`. Inf and NaN codes decode as such,
    and a NaN scale makes its whole block NaN.
    """
    data, scale = parts.blocks
    pairs = _pair_table(data.device, fmt).index_select(0, unpack_pairs(data, fmt.bits).flatten())
    elements = pairs.view(torch.float32).view(*scale.shape, -1)
    # Under a power of two no product underflows float32, so each is exact unless it overflows, and then it saturates.
    values = (
        elements.to(torch.promote_types(dtype, torch.float32)) * steps_of(scale, fmt, parts.tensor_scale)[..., None]
    )
    limit = torch.finfo(dtype).max
    return torch.where(elements.isinf(), values, values.clamp(-limit, limit)).to(dtype).flatten(1)


@lookup_table
def _pair_table(device: torch.device, fmt: Format) -> torch.Tensor:
    """For each pair of codes, their two float32 values in one int64."""
    values = element_values(fmt, device)
    second, first = torch.meshgrid(values, values, indexing="ij")
    return torch.stack([first, second], -1).view(torch.int64).flatten()
