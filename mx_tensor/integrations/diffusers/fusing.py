"""`fuse_qkv_projections()`, which copies the weights of attention's projections into a new, dense layer."""

import functools
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...tensor.core import MXTensor
from ...workflow.originals import after_weights_change
from ..methods import any_packed, has_packed, wrap_family, wrapped

_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _fuse_projections(original: Any, attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not has_packed(attention):
        return original(attention, *args, **kwargs)
    before = set(attention.children())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a packed weight was copied into a plain one")
        result = original(attention, *args, **kwargs)
    for name, layer in attention.named_children():
        if name in _PARTS and layer not in before:
            _pack(layer, name, [attention.get_submodule(part).weight for part in _PARTS[name]])
    after_weights_change(attention)
    return result


def _pack(layer: nn.Module, name: str, weights: list[Any]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(joined := torch.cat(weights), MXTensor):
            layer.weight = nn.Parameter(joined, requires_grad=False)
        elif any_packed(weights):
            warnings.warn(
                f"the fused {name} is dense, with activations in high precision, since {', '.join(_PARTS[name])} are "
                "not packed alike; give them one config, or call unfuse_qkv_projections",
                stacklevel=1,
            )


def _set_up(cls: type) -> None:
    wrap_family(cls, {"fuse_projections": functools.partial(wrapped, wrapper=_fuse_projections)})


def set_up_attention(library: ModuleType) -> None:
    """The class of UNets and older transformers."""
    _set_up(library.Attention)


def set_up_mixin(library: ModuleType) -> None:
    """The base of newer models' own classes, such as Flux's."""
    _set_up(library.AttentionModuleMixin)
