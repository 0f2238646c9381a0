"""Our entry in transformers' registry of implementations for experts."""

from typing import Any, NamedTuple

import torch
from torch import nn

from ...tensor.core import MXTensor
from ...torch_internals import grouped_mm
from ...training.mixture import first_stack, mix, project_packed
from ...workflow.layers.experts import expert_weights
from ..methods import any_packed
from . import internals
from .internals import PreTrainedModel, grouped_mm_experts_forward

NAME = "mx_tensor"
# transformers' defaults. Both gather a copy of an expert's weights for each token when they decode.
_DEFAULTS = (None, "auto", "grouped_mm")
_BEFORE = "_implementation_before_mx_tensor"


class _Before(NamedTuple):
    """Kept on packed experts. Pickled models name this class."""

    implementation: str | None


def experts_forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    # The choice is the config's, so layers that were left dense come here too.
    if not (isinstance(getattr(experts, first_stack(experts)), MXTensor) and isinstance(experts.down_proj, MXTensor)):
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    return mix(experts, hidden_states, top_k_index, top_k_weights, project_packed)


def grouped_mm_fallback(op: Any, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> Any:
    """transformers' "grouped_mm" compiles to this unless in bfloat16. Dequantizing would skip an activation cast."""
    if not isinstance(weight, MXTensor):
        return NotImplemented
    return grouped_mm(x.to(weight.dtype), weight, ends.int())


def update_implementations(model: nn.Module) -> None:
    """Packed experts get ours in place of transformers' default, which returns once none is packed."""
    # By identity: configs compare by value, and a submodel may have its own.
    by_config: dict[int, list[Any]] = {}
    for module in filter(expert_weights, model.modules()):
        by_config.setdefault(id(module.config), []).append(module)
    owned = {id(module.config) for module in model.modules() if isinstance(module, PreTrainedModel)}
    for modules in by_config.values():
        config = modules[0].config
        kept = [vars(module).pop(_BEFORE) for module in modules if _BEFORE in vars(module)]
        before = kept[0] if kept else _Before(internals.experts_implementation(config))
        packed = [module for module in modules if any_packed(module.parameters())]
        # Given only a part of a model, other layers with this config may still be packed.
        is_over = not packed and (id(config) in owned or not kept)
        for module in [] if is_over else packed or modules:
            vars(module)[_BEFORE] = before
        if packed and not kept and before.implementation in _DEFAULTS:
            internals.set_experts_implementation(config, NAME)
        elif kept and is_over and internals.experts_implementation(config) == NAME:
            internals.set_experts_implementation(config, before.implementation)
