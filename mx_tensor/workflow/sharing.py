"""One tensor scale for the weights that engines join. They keep only one, and an export could not mend that later."""

import dataclasses
import typing

import torch

from ..numerics.formats import as_format
from ..numerics.tensor_scale import multiplier
from ..tensor.convert import tensor_scale_of
from ..tensor.core import MXTensor
from .config import MXInferenceConfig
from .layers.holders import block_axis
from .layers.siblings import joined_by_engines
from .selection import Candidate

# A weight takes the scale of a sibling that is already packed, as after adapters are merged into only some, unless its
# largest value would then be off by more than rounding leaves others.
_MOST_CLIPPING = 7 / 6


def sharing_a_tensor_scale(candidates: list[Candidate]) -> list[list[Candidate]]:
    having = {
        c.layers[0].full_name: c
        for c in candidates
        if not isinstance(c.outcome, str) and as_format(c.outcome.weight).has_tensor_scale
    }
    return [[having[name] for name in names] for names in joined_by_engines(having)]


def with_tensor_scales(candidates: list[Candidate]) -> list[Candidate]:
    """For those that are to be packed. QAT finds its own in every call."""
    to_pack = {c.layers[0].full_name: c for c in candidates if _is_to_share(c)}
    packed = {
        c.layers[0].full_name: t
        for c in candidates
        if isinstance(t := c.layers[0].tensor, MXTensor) and t._tensor_scale is not None and t.numel() and not t.is_meta
    }
    scales: dict[str, torch.Tensor] = {}
    for names in joined_by_engines(to_pack | packed):
        if new := [name for name in names if name in to_pack]:
            own = [_own_tensor_scale(to_pack[name]) for name in new]
            needed = torch.stack([scale.to(own[0].device) for scale in own]).amax()
            kept = (packed[name]._parts[2].flatten()[0].to(needed.device) for name in names if name in packed)
            fitting = (scale for scale in kept if needed <= multiplier(scale) * _MOST_CLIPPING)
            scales |= dict.fromkeys(new, next(fitting, needed))
    return [dataclasses.replace(c, tensor_scale=scales.get(c.layers[0].full_name)) for c in candidates]


def _own_tensor_scale(candidate: Candidate) -> torch.Tensor:
    layer, config = candidate.layers[0], typing.cast(MXInferenceConfig, candidate.outcome)
    return tensor_scale_of(layer.tensor, block_axis(layer), config.hadamard)


def _is_to_share(candidate: Candidate) -> bool:
    config = candidate.outcome
    has_one = isinstance(config, MXInferenceConfig) and as_format(config.weight).has_tensor_scale
    return has_one and not candidate.layers[0].tensor.is_meta
