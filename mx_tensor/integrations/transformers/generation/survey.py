"""Whether a model's decoding step can be a CUDA graph."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .... import kernels
from ....backends.common.hardware import hardware_of
from ....kernels.generation.arguments import MOST_HEADS_IN_A_GROUP
from ....tensor.core import MXTensor
from ....torch_internals import children_of, forward_hooks_of, parameters_of, without_subclass_functions
from ....workflow.layers.experts import expert_weights
from .. import internals
from .families import ACTIVATIONS, MEMBERS, decoder_of, family_of
from .fingerprint import modules_of, tensors_of
from .mixture import why_not_capturable

_LORA, _DORA = "peft.tuners.lora.layer.Linear", "DoraLinearVariant"
_REPLACED_METHODS = {"forward", "prepare_inputs_for_generation"}
_ONLY_IN_TRAINING = ("p", "attention_dropout", "jitter_noise", "gradient_checkpointing")


def why_not_on(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the model is on {device}, and CUDA graphs need a GPU"
    hardware = hardware_of(device)
    return hardware.no_kernels_because or ("Triton's interpreter is on" if hardware.interpreted else None)


def why_not(model: Any) -> str | None:
    if (family := family_of(model)) is None:
        return f"{type(model).__name__} is not an architecture whose decoding step is known"
    decoder = decoder_of(model)
    modules = [("the model", model), ("model", model.model), *modules_of(model)]
    tensors = [t for _, module in modules for t in tensors_of(module)]
    with without_subclass_functions():
        devices = {t.device for t in tensors}
    if len(devices) > 1 or any("_hf_hook" in vars(module) for _, module in modules):
        return "the model is offloaded, or spread over several devices"
    if others := {type(t) for t in tensors} - {torch.Tensor, nn.Parameter, MXTensor}:
        return f"some weights are of class {others.pop().__name__}"
    device = devices.pop()
    return (
        why_not_on(device)
        or kernels.why_none_for(model.dtype)
        or next(filter(None, (_why_not_skipped(name, module) for name, module in modules)), None)
        or _why_unknown("lm_head", model.lm_head, "")
        or _why_unknown(family.decoder, decoder, type(decoder).__module__)
        or _why_patched({type(module) for _, module in modules}, sys.modules[type(decoder).__module__])
        or _why_not_with_settings(decoder)
        or next(filter(None, (why_not_capturable(module) for _, module in modules if expert_weights(module))), None)
    )


def _why_not_skipped(name: str, module: nn.Module) -> str | None:
    """A replay runs no Python."""
    attributes = vars(module)
    if not all(map(internals.is_idle_hook, forward_hooks_of(module))):
        return f"{name} has a forward hook"
    for method in _REPLACED_METHODS & attributes.keys():
        # Removing one of accelerate's hooks leaves the class's own method there.
        is_own = attributes[method] == getattr(type(module), method).__get__(module)
        if not is_own and not internals.is_hub_kernel(module, attributes[method]):
            return f"{name} has a {method} of its own"
    if module.training and any(attributes.get(setting) for setting in _ONLY_IN_TRAINING):
        return f"{name} is in training mode, with dropout or checkpointing; call model.eval()"
    return None


def _why_unknown(name: str, module: nn.Module, home: str) -> str | None:
    """`home` is the file of transformers that defines the architecture."""
    kind = type(module)
    if f"{kind.__module__}.{kind.__name__}" == _LORA:
        if variants := {type(variant).__name__ for variant in vars(module)["lora_variant"].values()} - {_DORA}:
            return f"{name} has an adapter that is neither LoRA nor DoRA, but a {variants.pop()}"
        return _why_unknown(f"{name}.base_layer", module.get_submodule("base_layer"), home)
    is_activation = kind.__name__ in ACTIVATIONS and kind.__module__.startswith(("torch.", "transformers."))
    is_plain = kind in (nn.Linear, nn.Embedding, nn.ModuleList) or is_activation
    if not is_plain and kind.__module__ != home:
        return f"{name} is a {kind.__name__}, which the architecture does not have"
    children = children_of(module)
    if kind is not nn.ModuleList and (others := (children.keys() | parameters_of(module).keys()) - MEMBERS):
        return f"{name} has a member that the architecture does not: {min(others)}"
    return next(filter(None, (_why_unknown(f"{name}.{key}", child, home) for key, child in children.items())), None)


def _why_patched(kinds: set[type], home: ModuleType) -> str | None:
    places: list[tuple[Any, str]] = [(kind, name) for kind in kinds for name in internals.COMPUTING_METHODS]
    for owner, name in places + [(home, name) for name in internals.COMPUTING_FUNCTIONS]:
        if not internals.is_unpatched(getattr(owner, name, None)):
            return f"{owner.__name__}.{name} has been patched"
    return None


def _why_not_with_settings(decoder: Any) -> str | None:
    config, kinds = decoder.config, decoder.rotary_emb.rope_type
    if not internals.attends_plainly(config):
        return "the model has an attention implementation of its own"
    if not internals.mixes_plainly(config):
        return "the model has an implementation of experts of its own"
    if not getattr(config, "is_causal", True) or not all(layer.self_attn.is_causal for layer in decoder.layers):
        return "its attention is not causal"
    if any(
        "dynamic" in kind or kind == "longrope" for kind in (kinds.values() if isinstance(kinds, dict) else [kinds])
    ):
        return "its rotary embedding changes with the length"
    if any(layer.self_attn.num_key_value_groups > MOST_HEADS_IN_A_GROUP for layer in decoder.layers):
        return f"more than {MOST_HEADS_IN_A_GROUP} query heads share a head of keys"
    if len(decoder.layers) != config.num_hidden_layers:
        return f"it has {len(decoder.layers)} layers, and its config says {config.num_hidden_layers}"
    return None
