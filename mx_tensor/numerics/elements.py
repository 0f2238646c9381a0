"""Element codes: rounding a value to its code, and the value of each code."""

import torch

from .formats import Format


def encode_elements(values: torch.Tensor, fmt: Format) -> torch.Tensor:
    """The uint8 code nearest to each finite float32, ties to even, saturating. Floats keep -0; int8 has none."""
    magnitude = values.abs().clamp_(max=fmt.largest)
    exponent = (magnitude.view(torch.int32) >> 23).clamp_(min=127 + fmt.emin)
    # The last place of this power of two is the element's last place, so adding it does the rounding
    # and leaves the count of those places in the low bits of the sum.
    rounder = (exponent + (23 - fmt.mantissa_bits)) << 23
    steps = magnitude.add_(rounder.view(torch.float32)).view(torch.int32).sub_(rounder)
    codes = steps.add_(exponent.sub_(127 + fmt.emin) << fmt.mantissa_bits).to(torch.uint8)
    negative = values.signbit()
    if fmt.is_integer:
        return torch.where(negative, -codes, codes)
    return codes | (negative.to(torch.uint8) << (fmt.bits - 1))


def element_values(fmt: Format, device: torch.device) -> torch.Tensor:
    """The float32 value of every code, in code order, with the Inf and NaN codes of fp8."""
    codes = torch.arange(1 << fmt.bits, device=device)
    if fmt.bits == 8:
        values = codes.to(torch.uint8).view(fmt.storage_dtype).float()
        return values / (1 << fmt.mantissa_bits) if fmt.is_integer else values
    binade_steps = 1 << fmt.mantissa_bits
    magnitude = codes % (1 << (fmt.bits - 1))
    binade = (magnitude // binade_steps - 1).clamp(min=0)
    values = ((magnitude - binade * binade_steps) << binade).float() * 2.0 ** (fmt.emin - fmt.mantissa_bits)
    return torch.where(codes == magnitude, values, -values)
