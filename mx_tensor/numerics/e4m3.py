"""e4m3 block scales, held as bytes, as NVFP4 has them."""

import torch

from .tables import lookup_table

NAN, LEAST, LARGEST = 0x7F, 2.0**-9, 448.0


def choose_scales(peak: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    """The byte nearest to each block's largest magnitude over `unit`, the largest value under a scale of 1."""
    ratio = (peak / unit).nan_to_num_(1.0).clamp_(LEAST, LARGEST).masked_fill_(peak == 0, 1.0)
    return ratio.to(torch.float8_e4m3fn).view(torch.uint8).masked_fill_(~peak.isfinite(), NAN)


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """Scale bytes as float32."""
    return _scale_table(scale.device).index_select(0, scale.flatten().to(torch.int32)).view(scale.shape)


@lookup_table
def _scale_table(device: torch.device) -> torch.Tensor:
    return torch.arange(256, device=device).to(torch.uint8).view(torch.float8_e4m3fn).float()
