"""Which weights of a model quantize_ converts, and why it leaves the others."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ..common.messages import shown
from ..numerics import hadamard
from ..numerics.formats import DENSE_DTYPES, as_format
from ..numerics.parts import stored_lengths
from ..tensor.core import MXTensor
from ..torch_internals import local_part
from ..training.mixins import class_from
from ..training.switching import is_training
from .config import Config, MXInferenceConfig, MXTrainingConfig
from .layers.adapters import adapter_modules, without_adapters
from .layers.holders import Holder, Layer, block_axis, holders_by_tensor, identity, layers_of, overlaps
from .layers.quirks import rewritten_layers
from .layers.routers import router_modules
from .patterns import Matcher, Patterns
from .weights import is_finite

FilterFn = Callable[[nn.Module, str], bool]
NOT_CHOSEN = "not chosen by filter_fn"
UNPACK_FIRST = "; call dequantize_ first"
ROUTER = "a router"
EMBEDDINGS_AND_HEADS = _EMBEDDING, _TIED, _HEAD = "an embedding", "a tied embedding", "the output head"


@dataclass(frozen=True)
class Candidate:
    """One weight."""

    layers: list[Layer]
    """The supported layers that use it."""
    holders: list[Holder]
    """Every place that holds it, so that ties survive."""
    outcome: Config | str
    """Its config, or why it is skipped."""
    pattern: str | None
    """The one that decided for it, if any did."""
    tensor_scale: torch.Tensor | None = None
    """The one that it shares with other weights, once `with_tensor_scales` has found it."""


def select(model: nn.Module, patterns: Patterns, filter_fn: FilterFn | None) -> list[Candidate]:
    """Every weight of a supported layer, in the model's order. Changes nothing."""
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of (module, name), not {filter_fn!r}")
    holders, users = holders_by_tensor(model), defaultdict(list)
    for layer in layers_of(model):
        users[(id(layer.module), layer.attribute) if layer.tensor is None else identity(layer.tensor)].append(layer)
    pairs = [pair for key, other, _ in overlaps(holders) for pair in ((key, other), (other, key))]
    sharers = {key: holders[other][0] for key, other in reversed(pairs)}
    heads, adapters = _output_heads(model), adapter_modules(model)
    routers, rewritten = router_modules(model), rewritten_layers(model)
    matcher = Matcher(patterns, (layer.name for layers in users.values() for layer in layers))
    candidates = []
    for key, layers in users.items():
        pattern, places = _deciding_pattern(layers, patterns, matcher), holders.get(key, [])
        asked_for = filter_fn is not None or any(
            matcher.is_exact(pattern, layer.name) for layer in layers if pattern is not None
        )
        outcome: Config | str
        if filter_fn is not None and not any(filter_fn(layer.module, layer.module_name) for layer in layers):
            outcome = NOT_CHOSEN
        elif pattern is None or (config := patterns[pattern]) is None:
            outcome = "no pattern matches it" if pattern is None else f"the pattern {pattern!r} leaves it"
        elif layers[0].module in adapters:
            outcome, pattern = "part of an adapter", None
        elif not asked_for and (reason := _why_not_by_default(layers, heads, routers)):
            outcome, pattern = reason, None
        elif reason := _why_impossible(layers, places, config, sharers.get(key)):
            outcome = reason
        elif not isinstance(config, MXTrainingConfig) and (
            found := [h.module for h in places if h.module in rewritten]
        ):
            outcome = rewritten[found[0]]
        elif asked_for or isinstance(config, MXTrainingConfig) or _shrinks(layers[0], config):
            outcome = config
        else:
            outcome = "too narrow: whole blocks would be no smaller"
        if not isinstance(outcome, str | MXTrainingConfig):
            _check_whole_groups(layers[0], outcome.hadamard)
        candidates.append(Candidate(layers, places, outcome, pattern))
    return candidates


def _check_whole_groups(layer: Layer, size: int | None) -> None:
    """Skipping such layers could leave most of a model dense."""
    length = layer.kind.cuts(layer.module).get(layer.attribute) or layer.tensor.shape[block_axis(layer)]
    if size is not None and length % size:
        fitting = [each for each in hadamard.SIZES if length % each == 0]
        cure = f"use hadamard={fitting[-1]}, or give" if fitting else "give"
        raise ValueError(
            f"hadamard={size} cannot rotate {shown(layer.name)}, whose {length} inputs are not whole groups; "
            f"{cure} that layer a config without it"
        )


def _deciding_pattern(layers: list[Layer], patterns: Patterns, matcher: Matcher) -> str | None:
    """The first match; but if one of several tied layers is excluded by its very name, they all are."""
    firsts = [(found[0], layer) for layer in layers if (found := matcher.matching(layer.name))]
    excluded = [p for p, layer in firsts if patterns[p] is None and matcher.is_exact(p, layer.name)]
    return excluded[0] if excluded else min((p for p, _ in firsts), key=matcher.rank.__getitem__, default=None)


def _output_heads(model: nn.Module) -> set[int]:
    """Their ids, since a model may give anything as its head."""
    heads = [module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head"]
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return {id(without_adapters(head)) for head in heads + [getter() for getter in getters if callable(getter)]}


def _why_not_by_default(layers: list[Layer], heads: set[int], routers: set[nn.Module]) -> str | None:
    modules = {layer.module for layer in layers}
    if modules & routers:
        return ROUTER
    if any(layer.kind.is_lookup for layer in layers):
        return _EMBEDDING if len(modules) == 1 else _TIED
    return _HEAD if any(id(module) in heads for module in modules) else None


def _why_impossible(layers: list[Layer], holders: list[Holder], config: Config, overlap: Holder | None) -> str | None:
    weight, kind, packs = layers[0].tensor, layers[0].kind, isinstance(config, MXInferenceConfig)
    is_sharded = class_from(weight, "torch", "DTensor") is not None
    if weight is None:
        return "its weight is computed, not a parameter; remove the parametrization first"
    if isinstance(packed := local_part(weight), MXTensor):
        if not isinstance(config, MXInferenceConfig):
            return f"already {packed.format}, and so frozen{UNPACK_FIRST} to train it"
        return _already(packed, config)
    if isinstance(kind.mixin, str) and not packs:
        return kind.mixin
    if nn.parameter.is_lazy(weight):
        return "not initialised yet; run the model once first"
    is_known = type(weight) in (nn.Parameter, torch.Tensor)
    is_known |= not packs and (is_sharded or is_training(layers[0].module))
    if not is_known or weight.layout != torch.strided or weight.ndim != kind.ndim:
        return f"its weight is a {weight.ndim}-d {weight.layout} {type(weight).__name__}, not a plain matrix"
    if weight.dtype not in DENSE_DTYPES:
        return f"its weight is {weight.dtype}"
    if weight.is_meta and any(hasattr(layer.module, "_hf_hook") for layer in layers):
        return "accelerate has offloaded its weight; quantize before offloading"
    if isinstance(config, MXTrainingConfig):
        return None
    # QAT leaves alone what could not be packed after it.
    if len({block_axis(layer) for layer in layers}) > 1:
        return "shared by layers that sum along different axes"
    if (piece := kind.cuts(layers[0].module).get(layers[0].attribute, 0)) % config.block_size:
        return f"the model cuts it into pieces of {piece}, which are not whole blocks of {config.block_size}"
    if any(isinstance(holder.module, torch.jit.ScriptModule) for holder in holders):
        return "a scripted module holds its weight too"
    if overlap is not None:
        return f"it shares memory with {shown(overlap.name)}, in another shape"
    if packs and not is_finite(weight):
        return "its weight holds NaN or Inf"
    return None


def _already(packed: MXTensor, config: MXInferenceConfig) -> str:
    if packed.format != config.weight:
        return f"already {packed.format}{UNPACK_FIRST} to change its config"
    spec = packed._spec
    settings: dict[str, tuple[object, object]] = {
        "block_size": (spec.block_size, config.block_size),
        "rounding": (spec.rounding, config._cast_to(config.weight).rounding),
        "activation": (spec.activation, config.activation),
        "backend": (spec.backend, config.backend),
        "hadamard": (spec.hadamard, config.hadamard),
    }
    if (cast := config._recipe.activation) is not None and spec.activation == config.activation:
        settings["activation rounding"] = spec.activation_rounding, cast.rounding
    others = ", ".join(f"{name}={has}" for name, (has, asked) in settings.items() if has != asked)
    return f"already {packed.format}" + (f" with {others}{UNPACK_FIRST} to change its config" if others else "")


def _shrinks(layer: Layer, config: Config) -> bool:
    length = layer.tensor.shape[block_axis(layer)]
    fmt = as_format(config.weight)
    row_bytes = sum(stored_lengths(length, fmt, config.block_size)) + fmt.has_tensor_scale * torch.float32.itemsize
    return row_bytes < length * layer.tensor.itemsize
