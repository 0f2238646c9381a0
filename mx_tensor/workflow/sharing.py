"""One tensor scale for the weights that engines join. They keep only one, and an export could not mend that later."""

import dataclasses

import torch

from ..numerics.formats import as_format
from ..tensor.convert import tensor_scale_of
from .config import MXInferenceConfig
from .layers.siblings import joined_by_engines
from .selection import Candidate


def sharing_a_tensor_scale(candidates: list[Candidate]) -> list[list[Candidate]]:
    having = {
        c.layers[0].full_name: c
        for c in candidates
        if not isinstance(c.outcome, str) and as_format(c.outcome.weight).has_tensor_scale
    }
    return [[having[name] for name in names] for names in joined_by_engines(having)]


def with_tensor_scales(candidates: list[Candidate]) -> list[Candidate]:
    """For those that are to be packed. QAT finds its own in every call."""
    scales: dict[int, torch.Tensor] = {}
    for group in sharing_a_tensor_scale([c for c in candidates if isinstance(c.outcome, MXInferenceConfig)]):
        if weights := [c.layers[0].tensor for c in group if not c.layers[0].tensor.is_meta]:
            scales |= dict.fromkeys(map(id, group), tensor_scale_of(*weights))
    return [dataclasses.replace(c, tensor_scale=scales.get(id(c))) for c in candidates]
