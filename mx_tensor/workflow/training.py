"""quantize_ with an MXTrainingConfig: changes how layers multiply, and no weight."""

import dataclasses

from torch import nn

from ..training.layer import MXTrainingLinear, start_training
from .config import MXTrainingConfig
from .layers import Holder
from .originals import after_weights_change
from .report import LayerReport
from .selection import TOO_NARROW, Candidate


def prepare(
    model: nn.Module, candidates: list[Candidate], config: MXTrainingConfig, reports: dict[str, LayerReport]
) -> dict[str, LayerReport]:
    """Takes the layers that would be converted for inference, and their reports as skipped ones."""
    recipe = config._recipe
    for candidate in candidates:
        is_chosen = not isinstance(candidate.outcome, str) or candidate.outcome == TOO_NARROW
        for layer in candidate.layers if is_chosen else ():
            reason = _why_not(layer)
            if reason is None:
                start_training(layer.module, recipe)
            fmt = None if reason else recipe.weight.format
            reports[layer.full_name] = dataclasses.replace(reports[layer.full_name], format=fmt, skipped=reason)
    after_weights_change(model)
    return reports


def _why_not(layer: Holder) -> str | None:
    if type(layer.module) not in (nn.Linear, MXTrainingLinear):
        return f"only nn.Linear itself trains in MX, not {type(layer.module).__name__}"
    return "a hook has replaced its forward" if "forward" in vars(layer.module) else None
