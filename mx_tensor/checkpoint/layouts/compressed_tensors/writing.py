"""Packed weights as compressed-tensors stores them, and the config that tells its readers which layer has what."""

import re
import warnings
from collections import defaultdict

import torch
from torch import nn

from ....common.messages import listed
from ....numerics.tensor_scale import compact, divisor
from ....tensor.core import MXTensor
from ....workflow.layers.holders import layers_of
from ..layout import Export, Json, Tensors, reshaped, stored_parts
from .caveats import Schemes, caveats, is_stack, schemes_of_experts
from .schemes import EXPERT, FORMATS, NAME, Scheme, group_of_scheme, scheme_of
from .transforms import stored_matrix, transform_config

_CURE = "dense, or use the layout mx_tensor"
_ASKED_BY_VLLM = ("0.gate_proj", "0.up_proj", "0.down_proj")
"""For the scheme of a module of experts, whatever the checkpoint calls their projections."""


def flatten(name: str, t: MXTensor) -> Tensors:
    data, scale, *floats = stored_parts(t)
    parts = {name: data.view(torch.float8_e4m3fn)} if t.format.bits == 8 else {f"{name}_packed": data}
    parts |= stored_matrix(name, t)
    if not floats:
        return parts | {f"{name}_scale": scale}
    if not floats[0].any():
        # Other tools give a weight of zeros a tensor scale of 0, which no divisor stands for.
        scale, floats[0] = torch.zeros_like(scale), torch.ones_like(floats[0])
    parts[f"{name}_scale"] = scale.view(t.format.scale_type.dtype)
    for leaf, part in zip(scheme_of(t).divisors, floats, strict=False):
        parts[name.removesuffix("weight") + leaf] = divisor(part[0])
    return parts


def quantization_config(export: Export) -> Json:
    model, tensors, stored, ties = export
    linears = {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, nn.Linear)}
    _check_expressible(export, linears)
    # transformers matches the model's names, and vLLM the checkpoint's. It makes linear layers of routers and the like.
    by_any_name = tensors | {name: tensors[first] for name, first in ties.items()} | stored
    weights = {name.rpartition(".")[0]: t for name, t in by_any_name.items() if _is_matrix(name, t)}
    weights |= {name.rpartition(".")[0]: t for name, t in stored.items() if is_stack(name, t)}
    schemes = {layer: scheme_of(t) if isinstance(t, MXTensor) else None for layer, t in weights.items()}
    schemes |= dict.fromkeys(sorted(linears - schemes.keys()))
    rotated = {layer: t.hadamard for layer, t in weights.items() if isinstance(t, MXTensor) and t.hadamard}
    for caveat in caveats(export, schemes, rotated):
        warnings.warn(caveat, stacklevel=4)
    by_size = defaultdict(list)
    for layer, size in sorted(rotated.items()):
        by_size[size].append(_target(layer))
    return config_of_schemes(schemes) | ({"transform_config": transform_config(by_size)} if rotated else {})


def _is_matrix(name: str, t: torch.Tensor) -> bool:
    return name.endswith(".weight") and t.ndim == 2


def _check_expressible(export: Export, linears: set[str]) -> None:
    tensors, stored = ({n: t for n, t in d.items() if isinstance(t, MXTensor)} for d in (export.tensors, export.stored))
    stacks = {layer.full_name for layer in layers_of(export.model) if layer.is_experts}
    if whole := [name for name, t in stored.items() if t.ndim == 3]:
        modules = {layer.module_name for layer in layers_of(export.model) if layer.is_experts}
        # JetMoE's are called input_linear and output_linear.
        patterns = sorted({f"*.{name.rpartition('.')[2]}" for name in modules}) or ["*.experts"]
        raise ValueError(
            f"{NAME} cannot hold {listed(whole)}: it has a Linear for each expert, and this model's checkpoints have "
            "only stacks. Use the layout mx_tensor or gpt-oss, or leave them dense: map the pattern "
            f"{' and '.join(map(repr, patterns))} to None, or give it to --skip"
        )
    if names := set(reshaped(export.tensors, export.stored)) - stacks:
        raise ValueError(
            f"{NAME} cannot hold {listed(names)}: this model's checkpoints join or reshape them. Leave them {_CURE}"
        )
    if rotated := [name for name, t in stored.items() if t.hadamard and EXPERT.fullmatch(name.removesuffix(".weight"))]:
        raise ValueError(
            f"{NAME} cannot hold {listed(rotated)}: vLLM would not rotate the inputs of experts. Quantize them without "
            "hadamard, or use the layout mx_tensor"
        )
    tied = set(export.ties.values())
    # The model's own first, which knows what kind of layer each is in. The rest are experts, or not the model's.
    weights = [(name, t, name.removesuffix(".weight") in linears) for name, t in tensors.items() if name not in stacks]
    for name, t, is_linear in weights + [(name, t, _is_matrix(name, t)) for name, t in stored.items()]:
        if reason := _why_inexpressible(t, is_linear, name in tied):
            raise ValueError(f"{NAME} cannot hold {name.removesuffix('.weight')}: {reason}")


def _why_inexpressible(t: MXTensor, is_linear: bool, is_tied: bool) -> str | None:
    scheme, cure = scheme_of(t), f"Leave it {_CURE}"
    if not is_linear:
        return f"it has only the weights of nn.Linear. {cure}"
    if is_tied:
        return f"it has no tied packed weights. {cure}"
    for fmt in filter(None, scheme):
        if fmt not in FORMATS:
            return f"it has no {fmt}, only {', '.join(FORMATS)}. {cure}"
    if (t.block_size, t.axis) != (scheme.block_size, 1):
        return f"it has only blocks of {scheme.block_size} along the input features. {cure}"
    if t.shape[1] % t.block_size:
        return f"its {t.shape[1]} input features are not a multiple of {t.block_size}. {cure}"
    if scheme.activation and scheme.activation.has_tensor_scale and t._parts.activation_scale is None:
        return (
            f"it has {scheme.activation} activations only with a calibrated input_global_scale, and here each token "
            "has its own. Quantize the weights alone, or use the layout mx_tensor"
        )
    if any(compact(part).numel() > 1 for part in t._parts.floats):
        return f"it has one tensor scale for a matrix, and the rows of this one differ in theirs. {cure}"
    return None


def config_of_schemes(layers: Schemes) -> Json:
    targets = _targets(layers)
    ignored = targets.pop(None, [])
    if len(targets) == 1:
        # In vLLM, the head's class is not a Linear.
        targets = {
            s: ["Linear", *(n for n in names if n.rpartition(".")[2] == "lm_head")] for s, names in targets.items()
        }
    groups = [group_of_scheme(scheme, names) for scheme, names in targets.items() if scheme is not None]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": NAME,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


def _target(layer: str) -> str:
    """Readers would take some names for a class, or for a regular expression."""
    return f"re:{re.escape(layer)}$" if layer == "Linear" or layer.startswith("re:") else layer


def _targets(layers: Schemes) -> dict[Scheme | None, list[str]]:
    alike = {name: schemes.pop() for name, schemes in schemes_of_experts(layers).items() if len(schemes) == 1}
    targets = defaultdict(list)
    for name, scheme in layers.items():
        if not ((expert := EXPERT.fullmatch(name)) and expert["experts"] in alike):
            targets[scheme].append(_target(name))
    for name, scheme in alike.items():
        # transformers finds the experts' group only by a regular expression, and vLLM renames only plain names.
        targets[scheme] += [rf"re:{re.escape(name)}\.\d+\.[^.]+$", *(f"{name}.{each}" for each in _ASKED_BY_VLLM)]
    return {scheme: sorted(names) for scheme, names in targets.items()}
