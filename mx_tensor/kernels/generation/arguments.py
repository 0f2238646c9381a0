"""What the kernels of a decoding step are told. Nothing here needs Triton."""

from typing import Literal, NamedTuple

import torch

NormStyle = Literal["round first", "round last", "one plus"]
"""Whether a normalized value is rounded before its weight multiplies it, or only after; or after, by 1 + weight."""
Activation = Literal["silu", "gelu_tanh", "clamped"]
"""The last is gpt-oss's, whose gate and up values alternate."""
MOST_HEADS_IN_A_GROUP = 32
"""Query heads that share a head of keys. With more, Triton would use wgmma, whose race `primitives.dot` describes."""


class Norm(NamedTuple):
    """An RMSNorm."""

    weight: torch.Tensor
    epsilon: float
    style: NormStyle


class Update(NamedTuple):
    """What attention or an MLP adds to the residual stream."""

    rows: torch.Tensor
    weights: torch.Tensor | None = None
    """Of [tokens, top_k], if each token has a row from each of its experts."""
    norm: Norm | None = None


class Ring(NamedTuple):
    """Where a layer's keys and values are, as int64 on the device, so that one CUDA graph serves every length.

    Each is [batch, heads, capacity, width], with token t at t % capacity. Packed ones never wrap: they lack the
    `first` tokens, and `length` does not count those.
    """

    length: int
    """The tokens so far, without the new one."""
    keys: int
    values: int
    capacity: int
    window: int
    """How many tokens the new one sees, with itself. At most `capacity`."""
    mask: int
    """The address of [batch, mask_length] bytes, which are 0 for padding. Later tokens are never padding."""
    mask_length: int
    key_scales: int = 0
    value_scales: int = 0
    first: int = 0
