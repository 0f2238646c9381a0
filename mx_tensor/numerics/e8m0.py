"""e8m0 block scales, held as bytes: byte b stands for 2^(b - 127), and 255 for NaN."""

from typing import Protocol

import torch

from .float64 import round_to_odd
from .rounding import Rounding
from .tables import lookup_table

NAN, ONE = 255, 127
_BINADE = 1 << 23  # one step of a float32's exponent, in its bits
_INFINITY = 0x7F800000


class Element(Protocol):
    """What the choice of a scale depends on, of a format."""

    mantissa_bits: int
    emax: int
    largest: float


def exponent_carry(fmt: Element, rounding: Rounding) -> int:
    """Added to a float32's bits, this carries into the exponent exactly when `rounding` bumps the scale."""
    first_bumped_fraction = {
        Rounding.FLOOR: _BINADE,
        Rounding.CEIL: 1,
        Rounding.RNE: _BINADE - (_BINADE >> (fmt.mantissa_bits + 1)),
        Rounding.RCEIL: int((fmt.largest / 2**fmt.emax - 1) * _BINADE) + 1,
    }
    return _BINADE - first_bumped_fraction[rounding]


def choose_scales(blocks: torch.Tensor, fmt: Element, rounding: Rounding) -> torch.Tensor:
    """The scale byte of each float32 or float64 block on the last axis: 0 if all zero, 255 if it holds NaN or Inf."""
    if blocks.dtype == torch.float64:
        return _choose_for_float64(blocks.abs().amax(-1), fmt, rounding)
    peak = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1).clamp_(max=_INFINITY)
    # Subnormals from 2^-127 up are normalised to exponent field 0. Smaller ones go negative, and clamp.
    normalised = torch.where(peak < _BINADE, 2 * peak - _BINADE, peak)
    scale = (((normalised + exponent_carry(fmt, rounding)) >> 23) - fmt.emax).clamp_(0, 254)
    return scale.masked_fill_(peak == _INFINITY, NAN).to(torch.uint8)


def _choose_for_float64(peak: torch.Tensor, fmt: Element, rounding: Rounding) -> torch.Tensor:
    # The largest scales serve values beyond float32's range, so large peaks are judged some binades lower.
    is_large = peak > 2.0**64
    lowered = round_to_odd(torch.where(is_large, peak * 2.0**-32, peak))
    scale = choose_scales(lowered[..., None], fmt, rounding).to(torch.int32) + 32 * is_large
    return scale.clamp_(max=254).masked_fill_(~peak.isfinite(), NAN).to(torch.uint8)


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """Scale bytes as float32. Byte 0 is the subnormal 2^-127, and byte 255 is NaN."""
    return _scale_table(scale.device).index_select(0, scale.flatten().to(torch.int32)).view(scale.shape)


@lookup_table
def _scale_table(device: torch.device) -> torch.Tensor:
    bits = (torch.arange(256, dtype=torch.int32, device=device) << 23).clamp_(min=_BINADE >> 1)
    return bits.masked_fill_(bits == _INFINITY, _INFINITY | (_BINADE >> 1)).view(torch.float32)
