"""Putting a layer into training in MX, and taking it out again."""

from typing import Any

from torch import nn

from ..tensor.core import MXTensor
from ..torch_internals import AttentionOutput, parameters_of
from .attention import AttentionForward
from .custom_forward import CustomForward, CustomTransposedForward, why_not_followed
from .experts import ExpertsForward
from .internals import is_decorators_forward
from .layer import AnyRecipe, Conv1DForward, LinearForward, ProjectionsInTraining, TrainingLayer
from .mixins import Mixin, add_mixin, calls_forward_of_class, class_from, plain_class, remove_mixin
from .qat import QATRecipe


def is_training(module: nn.Module) -> bool:
    return isinstance(module, TrainingLayer | ProjectionsInTraining)


def linear_mixin(layer: nn.Module) -> type[Mixin]:
    return LinearForward if _has_forward_of(layer, nn.Linear) else CustomForward


def conv1d_mixin(layer: nn.Module) -> type[Mixin]:
    is_plain = _has_forward_of(layer, class_from(layer, "transformers", "Conv1D"))
    return Conv1DForward if is_plain else CustomTransposedForward


def attention_mixin(layer: nn.Module) -> type[Mixin]:
    return AttentionForward


def experts_mixin(layer: nn.Module) -> type[Mixin]:
    return ExpertsForward


def _has_forward_of(module: nn.Module, cls: Any) -> bool:
    return plain_class(type(module)).forward is cls.forward


def why_not_trainable(layer: nn.Module, caller: nn.Module, mixin: type[Mixin]) -> str | None:
    """`caller` is the module that multiplies by the layer's weight: itself, or its attention."""
    if not calls_forward_of_class(caller):
        return "a hook has replaced its forward"
    if isinstance(caller, nn.MultiheadAttention):
        return None if _has_forward_of(caller, nn.MultiheadAttention) else "its attention has a custom forward"
    if mixin is ExpertsForward:
        is_plain = is_decorators_forward(plain_class(type(layer)).forward)
        return None if is_plain else "its experts have a custom forward"
    if isinstance(layer, AttentionOutput):
        return "its attention multiplies by its weight; pass that too"
    return why_not_followed(layer) if issubclass(mixin, CustomForward) else None


def start_training(
    layer: nn.Module,
    attribute: str,
    caller: nn.Module,
    mixin: type[Mixin],
    recipe: AnyRecipe,
    siblings: tuple[nn.Module, ...],
) -> None:
    is_projection = issubclass(mixin, ProjectionsInTraining)
    if is_projection or isinstance(caller, nn.MultiheadAttention):
        add_mixin(caller, mixin if is_projection else AttentionForward)
        # A new dict, since a shallow copy of the module would share the old one.
        recipes = vars(caller).get("mx_projection_recipes", {}) | ({attribute: recipe} if layer is caller else {})
        vars(caller)["mx_projection_recipes"] = recipes
    if not is_projection:
        add_mixin(layer, mixin)
        _forget_recipes(layer)
        vars(layer)["mx_qat_recipe" if isinstance(recipe, QATRecipe) else "mx_recipe"] = recipe
        vars(layer).update({"mx_siblings": siblings} if siblings else {})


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
        if isinstance(module, ProjectionsInTraining):
            recipes = module.mx_projection_recipes.items()
            left = {name: recipe for name, recipe in recipes if not isinstance(getattr(module, name), MXTensor)}
            module.mx_projection_recipes = left
            if not left and not isinstance(getattr(module, "out_proj", None), TrainingLayer):
                stop_training(module)


def _forget_recipes(module: nn.Module) -> None:
    for name in ("mx_recipe", "mx_qat_recipe", "mx_projection_recipes", "mx_siblings"):
        vars(module).pop(name, None)
