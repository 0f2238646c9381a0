"""The compressed-tensors layout, which vLLM serves. Bytes are carried over as they are."""

import functools
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from ...common.messages import listed
from ...numerics.formats import Format, as_format
from ...tensor.core import MXTensor
from ...tensor.spec import Spec
from ...workflow.layers.holders import layers_of
from ..files.shards import Shards
from .layout import (
    Export,
    Json,
    Layout,
    Packed,
    Tensors,
    dtype_of,
    quantization_of,
    refuse_dense_twin,
    reshaped,
    stored_parts,
)

NAME = "compressed-tensors"
_BLOCK = 32
_LAYOUT_NAMES = {
    Format.mxfp4: "mxfp4-pack-quantized",
    Format.mxfp6_e2m3: "mxfp6-pack-quantized",
    Format.mxfp8_e4m3: "mxfp8-quantized",
}
_FUSED_IN_VLLM = {"q_proj": ("k_proj", "v_proj"), "gate_proj": ("up_proj",)}
_BY_BITS = {fmt.bits: fmt for fmt in _LAYOUT_NAMES}
_MX = {"type": "float", "strategy": "group", "group_size": _BLOCK, "symmetric": True, "scale_dtype": "torch.uint8"}


class Scheme(NamedTuple):
    weight: Format
    activation: Format | None


def _scheme_of(t: MXTensor) -> Scheme:
    return Scheme(t.format, None if t._spec.activation is None else as_format(t._spec.activation))


def _check_expressible(export: Export, linears: set[str]) -> None:
    stacks = (layer for layer in layers_of(export.model) if layer.is_experts)
    if experts := [layer.name for layer in stacks if isinstance(layer.tensor, MXTensor)]:
        raise ValueError(
            f"{NAME} cannot hold {listed(experts)}: it has no stacked experts. Use the layout mx_tensor "
            "or gpt-oss, or leave them dense: map the pattern '*.experts' to None, or give it to --skip"
        )
    cure, tied = "dense, or use the layout mx_tensor", set(export.ties.values())
    if names := reshaped(export.tensors, export.stored):
        reason: str | None = "this model's checkpoints join or reshape them"
        raise ValueError(f"{NAME} cannot hold {listed(names)}: {reason}. Leave them {cure}")
    for name, t in export.tensors.items():
        layer = name.removesuffix(".weight")
        if isinstance(t, MXTensor) and (reason := _why_inexpressible(t, layer in linears, name in tied)):
            raise ValueError(f"{NAME} cannot hold {layer}: {reason}. Leave it {cure}")


def _why_inexpressible(t: MXTensor, is_linear: bool, is_tied: bool) -> str | None:
    if not is_linear:
        return "it has only the weights of nn.Linear"
    if is_tied:
        return "it has no tied packed weights"
    for fmt in filter(None, _scheme_of(t)):
        if fmt not in _LAYOUT_NAMES:
            return f"it has no {fmt}, only {', '.join(_LAYOUT_NAMES)}"
    if (t.block_size, t.axis) != (_BLOCK, 1):
        return f"it has only blocks of {_BLOCK} along the input features"
    return f"its {t.shape[1]} input features are not a multiple of {_BLOCK}" if t.shape[1] % _BLOCK else None


def _flatten(name: str, t: MXTensor) -> Tensors:
    data, scale = stored_parts(t)
    elements = {name: data.view(torch.float8_e4m3fn)} if t.format.bits == 8 else {f"{name}_packed": data}
    return elements | {f"{name}_scale": scale}


def _quantization_config(export: Export) -> Json:
    model, tensors, stored, ties = export
    linears = {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, nn.Linear)}
    _check_expressible(export, linears)
    # transformers matches the model's names, and vLLM the checkpoint's. It makes linear layers of routers and the like.
    by_any_name = tensors | {name: tensors[first] for name, first in ties.items()} | stored
    weights = {name.rpartition(".")[0]: t for name, t in by_any_name.items() if _is_matrix(name, t)}
    weights |= {name.rpartition(".")[0]: t for name, t in stored.items() if _is_stack(name, t)}
    schemes = {layer: _scheme_of(t) if isinstance(t, MXTensor) else None for layer, t in weights.items()}
    schemes |= dict.fromkeys(sorted(linears - schemes.keys()))
    for caveat in _caveats(tensors, schemes):
        warnings.warn(caveat, stacklevel=4)
    return config_of_schemes(schemes)


def _is_matrix(name: str, t: torch.Tensor) -> bool:
    return name.endswith(".weight") and t.ndim == 2


def _is_stack(name: str, t: torch.Tensor) -> bool:
    return name.rpartition(".")[0].endswith("experts") and t.ndim == 3


def _is_head(name: str) -> bool:
    """In vLLM, its class is not a Linear."""
    return name.rpartition(".")[2] == "lm_head"


def _caveats(tensors: Tensors, layers: dict[str, Scheme | None]) -> Iterator[str]:
    """What the layout can say, but transformers or vLLM 0.35 would refuse or change."""
    if any(_is_stack(name, t) for name, t in tensors.items()):
        yield "the experts stay dense, and transformers cannot read that in this layout"
    for name, scheme in layers.items():
        parent, _, last = name.rpartition(".")
        if any(layers.get(f"{parent}.{other}", scheme) != scheme for other in _FUSED_IN_VLLM.get(last, ())):
            yield f"vLLM fuses {name} with {' and '.join(_FUSED_IN_VLLM[last])}, and needs one config for them all"
            break
    if any(s and s.weight.bits == 6 and s.activation not in (None, Format.mxfp8_e4m3) for s in layers.values()):
        yield "vLLM serves mxfp6 weights only with mxfp8 activations, or with none"
    specs = (t._spec for t in tensors.values() if isinstance(t, MXTensor))
    if any(s.activation and s.activation_rounding != as_format(s.activation).best_rounding.value for s in specs):
        yield f"{NAME} does not record how activations are rounded, so each reader will use its default"


def config_of_schemes(layers: dict[str, Scheme | None]) -> Json:
    """From the name and the scheme, if any, of every layer that has a matrix."""
    names: dict[Scheme | None, set[str]] = defaultdict(set)
    for name, scheme in layers.items():
        names[scheme].add(name)
    ignored = names.pop(None, set())
    groups = {
        f"group_{index}": {
            "targets": ["Linear", *sorted(filter(_is_head, targets))] if len(names) == 1 else _exactly(targets),
            "weights": _MX | {"num_bits": scheme.weight.bits, "dynamic": False},
            "input_activations": scheme.activation and _MX | {"num_bits": scheme.activation.bits, "dynamic": True},
            "output_activations": None,
            "format": _LAYOUT_NAMES[scheme.weight],
        }
        for index, (scheme, targets) in enumerate(names.items())
        if scheme is not None
    }
    formats = {str(group["format"]) for group in groups.values()}
    return {
        "quant_method": NAME,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": _exactly(ignored),
        "kv_cache_scheme": None,
    }


def _exactly(names: set[str]) -> list[str]:
    """Readers would take some names for a class, or for a regular expression."""
    return [f"re:{re.escape(name)}$" if name == "Linear" or name.startswith("re:") else name for name in sorted(names)]


def _read(shards: Shards, model_config: Json) -> tuple[dict[str, Packed], dict[str, str]]:
    config, dtype = quantization_of(model_config), dtype_of(model_config)
    for feature in ("kv_cache_scheme", "transform_config", "sparsity_config", "moe_sparsity_config"):
        if config.get(feature):
            raise ValueError(
                f"this checkpoint has a {feature}, which mx_tensor cannot apply; load it with transformers"
            )
    if config.get("quantization_status", "compressed") != "compressed" or config.get("format") == "dense":
        raise ValueError("this checkpoint was saved uncompressed; save it again with its weights compressed")
    try:
        groups = [(list(group["targets"]), _scheme(name, group)) for name, group in config["config_groups"].items()]
    except (KeyError, TypeError, AttributeError):
        raise ValueError("the config_groups in config.json are damaged; fetch the checkpoint again") from None
    packed, targets = {}, _Targets(groups)
    for name, stored in shards.tensors.items():
        if name.endswith(".weight_packed") or (name.endswith(".weight") and stored.dtype == "F8_E4M3"):
            layer = name.rpartition(".")[0]
            refuse_dense_twin(f"{layer}.weight", [name], shards)
            packed[f"{layer}.weight"] = _packed(layer, name, shards, targets, dtype)
    for name in shards.tensors:
        if name.endswith(".weight_scale") and name.removesuffix("_scale") not in packed:
            raise ValueError(f"{name} has no MX elements beside it; fetch the checkpoint again")
    return packed, {}


def _scheme(name: str, group: Json) -> Scheme:
    def format_of(role: str, dynamic: bool) -> Format:
        arguments = group[role] or {}
        for key, value in (_MX | {"dynamic": dynamic}).items():
            # Older files do not name the type of a weight's scales, which is checked on the tensors in any case.
            if arguments.get(key) != value and (dynamic or key != "scale_dtype"):
                raise ValueError(
                    f"the {role} of {name} are not MX: their {key} is {arguments.get(key)!r}, not {value!r}; "
                    "load this checkpoint with transformers"
                )
        if arguments["num_bits"] not in _BY_BITS:
            raise ValueError(f"the {role} of {name} have {arguments['num_bits']!r} bits, and MX floats have 4, 6 or 8")
        return _BY_BITS[arguments["num_bits"]]

    if group.get("output_activations"):
        raise ValueError(f"{name} quantizes outputs, which mx_tensor does not; load this checkpoint with transformers")
    return Scheme(
        format_of("weights", False), format_of("input_activations", True) if group.get("input_activations") else None
    )


class _Targets:
    """Which scheme a layer has. A config may name every layer, so names are looked up, not searched for."""

    def __init__(self, groups: list[tuple[list[str], Scheme]]) -> None:
        self.schemes = {scheme for _, scheme in groups}
        self._by_target: dict[str, list[Scheme]] = defaultdict(list)
        for targets, scheme in groups:
            for target in targets:
                self._by_target[str(target)].append(scheme)

    @functools.cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        try:
            return {target: re.compile(target[3:]) for target in sorted(self._by_target) if target.startswith("re:")}
        except re.error as error:
            raise ValueError(f"a target in config.json is not a regular expression ({error}); repair it") from None

    def best_match(self, layer: str, fitting: set[Scheme]) -> Scheme:
        """As in compressed-tensors, a layer's name beats a regular expression, and that beats the name of a class."""
        if len(fitting) == 1:
            return next(iter(fitting))
        matching = (target for target, pattern in self._patterns.items() if pattern.match(layer))
        for target in itertools.chain([layer], matching, ["Linear"]):
            for scheme in self._by_target.get(target, ()):
                if scheme in fitting:
                    return scheme
        raise ValueError(f"no target in config.json matches {layer}, so its activations are unknown; add one")


def _packed(layer: str, data_name: str, shards: Shards, targets: _Targets, dtype: torch.dtype) -> Packed:
    scale_name, data = f"{layer}.weight_scale", shards.tensors[data_name]
    scale, is_fp8 = shards.header(scale_name), data.dtype == "F8_E4M3"
    fitting = {
        scheme
        for scheme in targets.schemes
        if (len(scale.shape), scale.dtype, data.dtype) == (2, "U8", "F8_E4M3" if scheme.weight.bits == 8 else "U8")
        and data.shape == (scale.shape[0], scale.shape[1] * _BLOCK * scheme.weight.bits // 8)
    }
    if not fitting:
        raise ValueError(
            f"{scale_name}, {scale.dtype} {scale.shape}, does not fit {data_name}, {data.dtype} {data.shape}, in any "
            f"{'8-bit' if is_fp8 else 'packed'} format of the config; fetch the checkpoint again"
        )
    weight, activation = targets.best_match(layer, fitting)
    spec = Spec(weight.value, 1, _BLOCK, weight.best_rounding.value)
    if activation is not None:
        spec = spec._replace(activation=activation.value, activation_rounding=activation.best_rounding.value)
    return Packed((data_name, scale_name), spec, dtype, (scale.shape[0], scale.shape[1] * _BLOCK))


LAYOUT = Layout(NAME, "is for vLLM", NAME, _read, _flatten, _quantization_config, scale_suffixes=(".weight_scale",))
