"""Which weights of a model quantize_ converts, and why it leaves the others."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ..numerics.formats import DENSE_DTYPES
from ..tensor.core import MXTensor

FilterFn = Callable[[nn.Module, str], bool]


@dataclass(frozen=True)
class Candidate:
    """One weight. It holds no reference to the tensor, which must be freed as soon as it is replaced."""

    layers: list[tuple[str, nn.Module]]
    """The supported layers that use it, by name."""
    owners: list[tuple[nn.Module, str]]
    """Every module and attribute that holds it, so that ties survive."""
    axis: int
    skipped: str | None


def select(model: nn.Module, filter_fn: FilterFn | None) -> list[Candidate]:
    """Every weight of a supported layer, in the model's order. Changes nothing."""
    owners = defaultdict(list)
    layers = defaultdict(list)
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[id(parameter)].append((module, attribute))
        if _block_axis(module) is not None:
            weight = module._parameters.get("weight")
            layers[id(module if weight is None else weight)].append((name, module))
    heads = _output_heads(model)
    return [
        Candidate(users, owners[key], _block_axis(users[0][1]) or 0, _why_skipped(users, heads, filter_fn))
        for key, users in layers.items()
    ]


def _block_axis(module: nn.Module) -> int | None:
    """The axis of its weight that a supported layer sums along, or looks up whole."""
    if isinstance(module, nn.Linear | nn.Embedding):
        return 1
    is_conv1d = any(
        cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.") for cls in type(module).mro()
    )
    return 0 if is_conv1d else None


def _output_heads(model: nn.Module) -> list[nn.Module]:
    heads = [module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head"]
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return heads + [getter() for getter in getters if callable(getter)]


def _why_skipped(users: list[tuple[str, nn.Module]], heads: list[nn.Module], filter_fn: FilterFn | None) -> str | None:
    modules = [module for _, module in users]
    if filter_fn is not None:
        if not any(filter_fn(module, name) for name, module in users):
            return "not chosen by filter_fn"
    elif any(isinstance(module, nn.Embedding) for module in modules):
        return "an embedding" if len(modules) == 1 else "a tied embedding"
    elif any(module in heads for module in modules):
        return "the output head"

    weight = modules[0]._parameters.get("weight")
    if weight is None:
        return "its weight is computed, not a parameter; remove the parametrization first"
    if isinstance(weight, MXTensor):
        return f"already {weight.format}"
    if nn.parameter.is_lazy(weight):
        return "not initialised yet; run the model once first"
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or weight.ndim != 2:
        return f"its weight is a {weight.ndim}-d {weight.layout} {type(weight).__name__}, not a plain matrix"
    if weight.dtype not in DENSE_DTYPES:
        return f"its weight is {weight.dtype}"
    if len({_block_axis(module) for module in modules}) > 1:
        return "shared by layers that sum along different axes"
    if any(getattr(module, "max_norm", None) is not None for module in modules):
        return "max_norm rewrites its weight on every call"
    if not weight.is_meta and weight.numel() and not torch.stack(weight.detach().aminmax()).float().isfinite().all():
        return "its weight holds NaN or Inf"
    return None
