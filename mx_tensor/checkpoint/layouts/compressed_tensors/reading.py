"""The packed weights of a compressed-tensors checkpoint, from its config and its headers."""

import functools
import itertools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Container

import torch

from ....common.messages import listed
from ....tensor.spec import Spec
from ...files.shards import Shards
from ..layout import Json, Packed, dtype_of, quantization_of, refuse_dense_twin
from .schemes import Scheme, scheme_of_group

_CURE = "load this checkpoint with transformers"
_IN_THE_WEIGHTS = ("weight_input", "weight_output")
"""The locations of transforms that leave nothing to do at run time."""


def read(shards: Shards, model_config: Json) -> tuple[dict[str, Packed], dict[str, str]]:
    config, dtype = quantization_of(model_config), dtype_of(model_config)
    for feature in ("sparsity_config", "moe_sparsity_config"):
        if config.get(feature):
            raise ValueError(f"this checkpoint has a {feature}, which mx_tensor cannot apply; {_CURE}")
    _check_transforms(config.get("transform_config"))
    if config.get("quantization_status", "compressed") != "compressed" or config.get("format") == "dense":
        raise ValueError("this checkpoint was saved uncompressed; save it again with its weights compressed")
    try:
        groups = {name: group for name, group in config["config_groups"].items() if not _is_of_attention(group)}
        targets = _Targets([(list(group["targets"]), scheme_of_group(group)) for group in groups.values()])
    except (KeyError, TypeError, AttributeError):
        raise ValueError("the config_groups in config.json are damaged; fetch the checkpoint again") from None
    scaled = [name.removesuffix(".weight_scale") for name in shards.tensors if name.endswith(".weight_scale")]
    targets.refuse_foreign(scaled)
    packed = {}
    for name, stored in shards.tensors.items():
        if name.endswith(".weight_packed") or (name.endswith(".weight") and stored.dtype == "F8_E4M3"):
            layer = name.rpartition(".")[0]
            refuse_dense_twin(f"{layer}.weight", [name], shards)
            packed[f"{layer}.weight"] = _packed(layer, name, shards, targets, dtype)
    for layer in scaled:
        if f"{layer}.weight" not in packed:
            raise ValueError(f"{layer}.weight_scale has no MX elements beside it; fetch the checkpoint again")
    if config.get("kv_cache_scheme") or groups != config["config_groups"]:
        warnings.warn(
            "this checkpoint has a kv_cache_scheme, which mx_tensor does not apply: attention and its cache stay in "
            "high precision, and the k_scale and v_scale are not used",
            stacklevel=2,
        )
    return packed, {}


def _is_of_attention(group: Json) -> bool:
    """Such a group rounds queries, keys and values, and goes with a quantized cache."""
    return not group.get("weights") and all(target.endswith("Attention") for target in group["targets"])


def _check_transforms(config: Json | None) -> None:
    try:
        for name, group in (config["config_groups"] if config else {}).items():
            for use in group["apply"]:
                if use["location"] not in _IN_THE_WEIGHTS or group.get("requires_grad"):
                    targets = [use["targets"]] if isinstance(use["targets"], str) else use["targets"]
                    raise ValueError(
                        f"the transform_config of this checkpoint applies {name} to the {use['location']} of "
                        f"{listed(targets)} at run time, which mx_tensor cannot; {_CURE}"
                    )
    except (KeyError, TypeError, AttributeError):
        raise ValueError("the transform_config in config.json is damaged; fetch the checkpoint again") from None


class _Targets:
    """Which scheme a layer has. A config may name every layer, so names are looked up, not searched for."""

    def __init__(self, groups: list[tuple[list[str], Scheme | str]]) -> None:
        """A string says why a group's scheme is none of ours."""
        self.schemes = {scheme for _, scheme in groups if isinstance(scheme, Scheme)}
        self._foreign = {scheme: targets for targets, scheme in groups if isinstance(scheme, str)}
        self._by_target: dict[str, list[Scheme | str]] = defaultdict(list)
        for targets, scheme in groups:
            for target in targets:
                self._by_target[str(target)].append(scheme)

    @functools.cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        try:
            return {target: re.compile(target[3:]) for target in sorted(self._by_target) if target.startswith("re:")}
        except re.error as error:
            raise ValueError(f"a target in config.json is not a regular expression ({error}); repair it") from None

    def _first_match(self, layer: str, among: Container[Scheme | str]) -> Scheme | str | None:
        """As in compressed-tensors, a layer's name beats a regular expression, and that beats the name of a class."""
        matching = (target for target, pattern in self._patterns.items() if pattern.match(layer))
        targets = itertools.chain([layer], matching, ["Linear"])
        return next((s for target in targets for s in self._by_target.get(target, ()) if s in among), None)

    def best_match(self, layer: str, fitting: set[Scheme]) -> Scheme:
        found = next(iter(fitting)) if len(fitting) == 1 else self._first_match(layer, fitting)
        if not isinstance(found, Scheme):
            raise ValueError(f"no target in config.json matches {layer}, so its activations are unknown; add one")
        return found

    def refuse_foreign(self, layers: list[str]) -> None:
        for reason, targets in self._foreign.items():
            every: set[Scheme | str] = {*self.schemes, *self._foreign}
            names = [layer for layer in layers if self._first_match(layer, every) == reason]
            raise ValueError(f"mx_tensor has no format for the scheme of {listed(names or targets)}: {reason}; {_CURE}")


def _packed(layer: str, data_name: str, shards: Shards, targets: _Targets, dtype: torch.dtype) -> Packed:
    scale_name, data = f"{layer}.weight_scale", shards.tensors[data_name]
    scale, is_fp8 = shards.header(scale_name), data.dtype == "F8_E4M3"
    if len(data.shape) == 3:
        raise ValueError(f"{data_name} is a stack, and mx_tensor reads this layout only with a Linear for each expert")
    fitting = {
        scheme
        for scheme in targets.schemes
        if (len(scale.shape), scale.dtype) == (2, "F8_E4M3" if scheme.weight.has_tensor_scale else "U8")
        and data.dtype == ("F8_E4M3" if scheme.weight.bits == 8 else "U8")
        and data.shape == (scale.shape[0], scale.shape[1] * scheme.block_size * scheme.weight.bits // 8)
    }
    if not fitting:
        raise ValueError(
            f"{scale_name}, {scale.dtype} {scale.shape}, does not fit {data_name}, {data.dtype} {data.shape}, in any "
            f"{'8-bit' if is_fp8 else 'packed'} format of the config; fetch the checkpoint again"
        )
    weight, activation = scheme = targets.best_match(layer, fitting)
    spec = Spec(weight.value, 1, scheme.block_size, weight.best_rounding.value)
    if activation is not None:
        spec = spec._replace(activation=activation.value, activation_rounding=activation.best_rounding.value)
    divisors = [f"{layer}.{name}" for name in scheme.divisors]
    for name in divisors:
        if (found := shards.header(name)).dtype not in ("F32", "BF16", "F16") or math.prod(found.shape) != 1:
            raise ValueError(
                f"{name} must be one float, but is {found.dtype} {found.shape}; fetch the checkpoint again"
            )
    shape = scale.shape[0], scale.shape[1] * scheme.block_size
    return Packed((data_name, scale_name, *divisors), spec, dtype, shape, divides=True)
