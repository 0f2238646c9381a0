"""Putting a layer into training in MX, and taking it out again."""

from typing import Any

from torch import nn

from ..tensor.core import MXTensor
from ..torch_internals import AttentionOutput, parameters_of
from .attention import AttentionForward
from .custom_forward import CustomForward, CustomTransposedForward, why_not_followed
from .layer import AnyRecipe, Conv1DForward, LinearForward, TrainingLayer
from .mixins import add_mixin, calls_forward_of_class, class_from, plain_class, remove_mixin
from .qat import QATRecipe


def is_training(module: nn.Module) -> bool:
    return isinstance(module, TrainingLayer | AttentionForward)


def _mixin_for(layer: nn.Module) -> type[TrainingLayer]:
    forward, conv1d = plain_class(type(layer)).forward, class_from(layer, "transformers", "Conv1D")
    if conv1d is not None:
        return Conv1DForward if forward is conv1d.forward else CustomTransposedForward
    return LinearForward if forward is nn.Linear.forward else CustomForward


def why_not_trainable(layer: nn.Module, attention: nn.Module | None) -> str | None:
    """`attention` is the module that multiplies by the layer's weight, if it is one's projection."""
    if not calls_forward_of_class(layer if attention is None else attention):
        return "a hook has replaced its forward"
    if attention is not None:
        has_own_forward = plain_class(type(attention)).forward is not nn.MultiheadAttention.forward
        return "its attention has a forward of its own" if has_own_forward else None
    if isinstance(layer, AttentionOutput):
        return "its attention multiplies by its weight; pass that too"
    return why_not_followed(layer) if issubclass(_mixin_for(layer), CustomForward) else None


def start_training(layer: nn.Module, attribute: str, recipe: AnyRecipe, attention: nn.Module | None) -> None:
    if attention is not None:
        add_mixin(attention, AttentionForward)
        # A new dict, since a shallow copy of the module would share the old one.
        recipes = vars(attention).get("mx_projection_recipes", {}) | ({attribute: recipe} if layer is attention else {})
        vars(attention)["mx_projection_recipes"] = recipes
    if layer is not attention:
        add_mixin(layer, _mixin_for(layer))
        _forget_recipes(layer)
        vars(layer)["mx_qat_recipe" if isinstance(recipe, QATRecipe) else "mx_recipe"] = recipe


def stop_training(module: nn.Module) -> None:
    if is_training(module):
        remove_mixin(module)
        _forget_recipes(module)


def stop_training_where_packed(model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    for module in modules:
        if isinstance(module, TrainingLayer) and isinstance(parameters_of(module).get("weight"), MXTensor):
            stop_training(module)
    for module in modules:
        if isinstance(module, AttentionForward):
            recipes = module.mx_projection_recipes.items()
            left = {name: recipe for name, recipe in recipes if not isinstance(getattr(module, name), MXTensor)}
            module.mx_projection_recipes = left
            if not left and not isinstance(module.out_proj, TrainingLayer):
                stop_training(module)


def _forget_recipes(module: nn.Module) -> None:
    for name in ("mx_recipe", "mx_qat_recipe", "mx_projection_recipes"):
        vars(module).pop(name, None)
