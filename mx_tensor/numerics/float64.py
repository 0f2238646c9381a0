"""Narrowing float64 on the way to an MX format, without rounding twice."""

import torch


def round_to_odd(values: torch.Tensor) -> torch.Tensor:
    """As float32, saturating. Of the two neighbours of a value that does not fit, the one whose last bit is set.

    That is never a tie or a threshold of a coarser format, so the next rounding gives what it would for the value.
    """
    limit = torch.finfo(torch.float32).max
    values = values.clamp(-limit, limit)
    nearest = values.float()
    toward_zero = nearest.view(torch.int32) - (nearest.abs() > values.abs()).to(torch.int32)
    return (toward_zero | (nearest != values)).view(torch.float32)
