"""Stochastic rounding. An element's random number is a hash of a seed and of its place, so every backend agrees."""

import torch

from .formats import Format

# The multipliers of MurmurHash3's finalizer, and 2^32 over the golden ratio.
FIRST_MULTIPLIER, SECOND_MULTIPLIER, COLUMN_STEP = 0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9
_WORD = 0xFFFFFFFF


def draw_seeds(count: int, device: torch.device) -> torch.Tensor:
    """From torch's generator for `device`, which seeding, checkpointing and CUDA graphs all know how to treat."""
    return torch.randint(2**62, (count,), device=device)


def _times(words: torch.Tensor, multiplier: int) -> torch.Tensor:
    # Taken as signed, the multiplier gives the same low bits, and the product fits 64.
    return words * (multiplier - (multiplier >> 31 << 32)) & _WORD


def _mix(words: torch.Tensor) -> torch.Tensor:
    words = _times(words ^ (words >> 16), FIRST_MULTIPLIER)
    return _times(words ^ (words >> 13), SECOND_MULTIPLIER)


def uniform(seed: torch.Tensor, first_row: int, rows: int, columns: int) -> torch.Tensor:
    """A float32 matrix of odd multiples of 2^-24, between 0 and 1."""
    row = torch.arange(first_row, first_row + rows, device=seed.device)[:, None]
    key = _mix((_mix((row ^ seed) & _WORD) + (seed >> 32)) & _WORD)
    words = _mix((key + _times(torch.arange(columns, device=seed.device) & _WORD, COLUMN_STEP)) & _WORD)
    return ((words >> 8) | 1).float() * 2.0**-24


def round_at_random(values: torch.Tensor, noise: torch.Tensor, fmt: Format) -> torch.Tensor:
    """Moves each finite float32 to one of the two elements beside it, with the odds that keep its mean. Saturates."""
    magnitude = values.abs().clamp_(max=fmt.largest)
    binade = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**fmt.emin)
    step = binade * 2.0**-fmt.mantissa_bits
    steps = magnitude / step
    whole = steps.floor()
    return ((whole + (steps - whole > noise)) * step).copysign(values)
