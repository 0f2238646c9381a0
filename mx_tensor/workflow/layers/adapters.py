"""What PEFT has added to a model, recognised without importing it."""

from typing import Any

from torch import nn

from ...torch_internals import children_of
from ...training.mixins import class_from

# Under these names PEFT's modules hold parts of the original model.
_WRAPPED_LAYERS = ("base_layer", "original_module")
_WRAPPED_MODELS = ("base_model", "model", "word_embeddings", "token_adapter")


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Also the copies that PEFT trains in full, its `modules_to_save`."""
    return {
        part
        for module in model.modules()
        if class_from(module, "peft") is not None
        for name, child in module.named_children()
        if name not in _WRAPPED_LAYERS + _WRAPPED_MODELS
        for part in child.modules()
    }


def without_adapters(layer: Any) -> Any:
    for name in _WRAPPED_LAYERS:
        if isinstance(layer, nn.Module) and name in children_of(layer) and class_from(layer, "peft") is not None:
            return without_adapters(children_of(layer)[name])
    return layer
