"""quantize_ with an MXTrainingConfig or an MXQATConfig: changes how layers multiply, and no weight."""

import dataclasses
import warnings
from typing import NamedTuple

from torch import nn

from ..training.switching import start_training, why_not_trainable
from .config import MXQATConfig, MXTrainingConfig
from .layers.adapters import adapter_modules
from .layers.holders import Holder
from .layers.quirks import bypassed_layers
from .layers.selection import Candidate
from .report import LayerReport


class Switch(NamedTuple):
    layer: Holder
    config: MXTrainingConfig | MXQATConfig
    attention: nn.Module | None
    skipped: str | None

    def reported(self, report: LayerReport) -> LayerReport:
        if self.skipped is not None:
            return dataclasses.replace(report, skipped=self.skipped)
        kind = "QAT" if isinstance(self.config, MXQATConfig) else "training"
        return dataclasses.replace(report, format=self.config._recipe.weight.format, prepared_for=kind)

    def apply(self) -> None:
        if self.skipped is None:
            start_training(self.layer.module, self.layer.attribute, self.config._recipe, self.attention)


def switches_for(model: nn.Module, candidates: list[Candidate]) -> list[Switch]:
    """One for each layer whose weight has such a config. Changes nothing."""
    attentions: dict[nn.Module, nn.Module] = {
        part: module
        for module in model.modules()
        if isinstance(module, nn.MultiheadAttention)
        for part in (module, module.out_proj)
    }
    switches, bypassed = [], bypassed_layers(model)
    for candidate in candidates:
        if isinstance(config := candidate.outcome, MXTrainingConfig | MXQATConfig):
            for layer in candidate.layers:
                attention = attentions.get(layer.module)
                if isinstance(layer.module, nn.Embedding) and isinstance(config, MXTrainingConfig):
                    reason: str | None = "an embedding has no product"
                else:
                    reason = bypassed.get(layer.module) or why_not_trainable(layer.module, attention)
                switches.append(Switch(layer, config, attention, reason))
    return switches


def warn_if_nothing_trains(model: nn.Module, switches: list[Switch]) -> None:
    """Only QAT has no other use: MX training also speeds up the frozen layers of a model."""
    weights = [each.layer.tensor for each in switches if isinstance(each.config, MXQATConfig) and each.skipped is None]
    if weights and not any(weight.requires_grad for weight in weights) and not adapter_modules(model):
        warnings.warn(
            "every weight that is prepared for QAT is frozen, so none will train; call model.requires_grad_()",
            stacklevel=3,
        )
