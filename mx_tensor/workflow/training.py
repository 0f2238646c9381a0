"""quantize_ with an MXTrainingConfig or an MXQATConfig: changes how layers multiply, and no weight."""

import dataclasses
import math
import warnings
from typing import NamedTuple

from torch import nn

from ..training.switching import start_training, why_not_trainable
from .config import MXQATConfig, MXTrainingConfig
from .layers.adapters import adapter_modules
from .layers.holders import Layer
from .layers.quirks import bypassed_layers
from .report import LayerReport
from .selection import Candidate
from .sharing import sharing_a_tensor_scale

# A step's matmuls grow with N * K, and the casts of its input and gradient with N + K. At this ratio of the two, a
# line through the H100's times for 8192 tokens, in docs/performance.md, meets bf16's.
_LEAST_WEIGHTS_FOR_EACH_FEATURE = 1250


class Switch(NamedTuple):
    layer: Layer
    config: MXTrainingConfig | MXQATConfig
    skipped: str | None
    siblings: tuple[nn.Module, ...] = ()
    """The layers with which it shares a tensor scale."""

    def reported(self, report: LayerReport) -> LayerReport:
        if self.skipped is not None:
            return dataclasses.replace(report, skipped=self.skipped)
        kind = "QAT" if isinstance(self.config, MXQATConfig) else "training"
        sides = report.shape[-2:]
        is_small = kind == "training" and math.prod(sides) < _LEAST_WEIGHTS_FOR_EACH_FEATURE * sum(sides)
        fmt = self.config._recipe.weight.format
        return dataclasses.replace(report, format=fmt, prepared_for=kind, too_small_to_gain=is_small)

    def apply(self) -> None:
        layer = self.layer
        if self.skipped is None and callable(mixin_for := layer.kind.mixin):
            mixin, recipe = mixin_for(layer.module), self.config._recipe
            start_training(layer.module, layer.attribute, layer.caller, mixin, recipe, self.siblings)


def switches_for(model: nn.Module, candidates: list[Candidate]) -> list[Switch]:
    """One for each layer whose weight has such a config. Changes nothing."""
    bypassed = bypassed_layers(model)

    def why_not(layer: Layer, config: MXTrainingConfig | MXQATConfig) -> str | None:
        if isinstance(mixin_for := layer.kind.mixin, str):
            return mixin_for
        if layer.kind.is_lookup and isinstance(config, MXTrainingConfig):
            return "an embedding has no matmul"
        return bypassed.get(layer.module) or why_not_trainable(layer.module, layer.caller, mixin_for(layer.module))

    chosen = [(c.layers, c.outcome) for c in candidates if isinstance(c.outcome, MXTrainingConfig | MXQATConfig)]
    siblings = {
        layer.full_name: tuple(other.layers[0].module for other in group if other is not candidate)
        for group in sharing_a_tensor_scale(candidates)
        for candidate in group
        for layer in candidate.layers
    }
    return [
        Switch(layer, config, why_not(layer, config), siblings.get(layer.full_name, ()))
        for layers, config in chosen
        for layer in layers
    ]


def warn_if_nothing_trains(model: nn.Module, switches: list[Switch]) -> None:
    """Only QAT has no other use: MX training also speeds up the frozen layers of a model."""
    weights = [each.layer.tensor for each in switches if isinstance(each.config, MXQATConfig) and each.skipped is None]
    if weights and not any(weight.requires_grad for weight in weights) and not adapter_modules(model):
        warnings.warn(
            "every weight that is prepared for QAT is frozen, so none will train; call model.requires_grad_()",
            stacklevel=3,
        )
