"""What quantize_ changes in a module besides its weights, kept on the module so that dequantize_ can put it back."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..tensor.core import MXTensor
from ..training.switching import is_training, stop_training_where_packed
from .layers.holders import Holder
from .printing import update_printing

LISTENERS: dict[str, Callable[[nn.Module], None]] = {}
"""By library, what to call when a model's weights have been packed or unpacked. Each is there once it is imported."""

_KEPT = "_before_mx_tensor"
_FUSED_PATH_SWITCHES = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}


def _keep(module: nn.Module, attribute: str, value: Any) -> None:
    # A new dict, since a shallow copy of the module would share the old one.
    vars(module)[_KEPT] = vars(module).get(_KEPT, {}) | {attribute: value}


def _take(module: nn.Module, attribute: str, default: Any) -> Any:
    kept = dict(vars(module).pop(_KEPT, {}))
    value = kept.pop(attribute, default)
    if kept:
        vars(module)[_KEPT] = kept
    return value


def keep_requires_grad(holder: Holder) -> None:
    _keep(holder.module, holder.attribute, holder.tensor.requires_grad)


def take_requires_grad(holder: Holder, if_unknown: bool = True) -> bool:
    """A weight that was loaded packed has no record, and is frozen only because it is packed."""
    was_loaded = isinstance(holder.tensor, MXTensor)
    return _take(holder.module, holder.attribute, if_unknown if was_loaded else holder.tensor.requires_grad)


def after_weights_change(model: nn.Module) -> None:
    stop_training_where_packed(model)
    _update_fused_paths(model)
    update_printing(model)
    for listener in list(LISTENERS.values()):
        listener(model)


def _update_fused_paths(model: nn.Module) -> None:
    """torch's fast path for encoders would multiply by the weights itself, and feed the layers nested tensors."""
    for module in model.modules():
        for kind, switch in _FUSED_PATH_SWITCHES.items():
            if isinstance(module, kind):
                original = _take(module, switch, getattr(module, switch, False))
                is_converted = any(isinstance(p, MXTensor) for p in module.parameters())
                is_converted |= any(map(is_training, module.modules()))
                if is_converted:
                    _keep(module, switch, original)
                setattr(module, switch, False if is_converted else original)
