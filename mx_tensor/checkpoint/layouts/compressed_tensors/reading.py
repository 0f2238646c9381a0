"""The packed weights of a compressed-tensors checkpoint, from its config and its headers."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Container

import torch

from ....common.messages import listed
from ....numerics.formats import Format
from ...files.shards import Shards, Stored
from ..layout import Contents, Decoded, Json, Packed, dtype_of, quantization_of, refuse_dense_twin
from ..scaled import contents, in_blocks, in_plain_fp8, in_tiles, spec_of
from .schemes import PlainFp8, Scheme, scheme_of_group
from .transforms import Transforms

_Found = Scheme | PlainFp8 | str
"""A string says why a scheme is none that we read."""
_CURE = "load this checkpoint with transformers"


def read(shards: Shards, model_config: Json) -> Contents:
    config, dtype = quantization_of(model_config), dtype_of(model_config)
    for feature in ("sparsity_config", "moe_sparsity_config"):
        if config.get(feature):
            raise ValueError(f"this checkpoint has a {feature}, which mx_tensor cannot apply; {_CURE}")
    transforms = Transforms(model_config)
    if config.get("quantization_status", "compressed") != "compressed" or config.get("format") == "dense":
        raise ValueError("this checkpoint was saved uncompressed; save it again with its weights compressed")
    try:
        groups = {name: group for name, group in config["config_groups"].items() if not _is_of_attention(group)}
        targets = _Targets([(list(group["targets"]), scheme_of_group(group)) for group in groups.values()])
    except (KeyError, TypeError, AttributeError):
        raise ValueError("the config_groups in config.json are damaged; fetch the checkpoint again") from None
    scaled = [name.removesuffix(".weight_scale") for name in shards.tensors if name.endswith(".weight_scale")]
    targets.refuse_foreign(scaled)
    weights: dict[str, Packed | Decoded] = {}
    plain: dict[str, PlainFp8] = {}
    for name, stored in shards.tensors.items():
        if name.endswith(".weight_packed") or (name.endswith(".weight") and stored.dtype == "F8_E4M3"):
            layer = name.rpartition(".")[0]
            weight, parts = f"{layer}.weight", (name, f"{layer}.weight_scale")
            refuse_dense_twin(weight, [name], shards)
            if isinstance(scheme := _scheme(layer, parts, shards, targets), Scheme):
                divisors = [f"{layer}.{leaf}" for leaf in scheme.divisors]
                weights[weight] = in_blocks(shards, (*parts, *divisors), spec_of(*scheme), dtype)._replace(divides=True)
            else:
                weights[weight], plain[weight] = _plain_fp8(scheme, parts, shards, dtype), scheme
    for layer in scaled:
        if f"{layer}.weight" not in weights:
            raise ValueError(f"{layer}.weight_scale has no MX elements beside it; fetch the checkpoint again")
    matrices = transforms.apply(shards, weights)
    has_cache = bool(config.get("kv_cache_scheme")) or groups != config["config_groups"]
    if not (plain or has_cache):
        # No quantizer has left anything else, so a tensor that is named like a scale is the model's own.
        return Contents(weights, {}, set(matrices))
    unrounded = [name for name, scheme in plain.items() if scheme.rounds_activations]
    return contents(shards, weights, unrounded, has_cache, matrices)


def _is_of_attention(group: Json) -> bool:
    """Such a group rounds queries, keys and values, and goes with a quantized cache."""
    return not group.get("weights") and all(target.endswith("Attention") for target in group["targets"])


class _Targets:
    """Which scheme a layer has. A config may name every layer, so names are looked up, not searched for."""

    def __init__(self, groups: list[tuple[list[str], _Found]]) -> None:
        self.schemes = {scheme for _, scheme in groups if not isinstance(scheme, str)}
        self._foreign = {scheme: targets for targets, scheme in groups if isinstance(scheme, str)}
        self._by_target: dict[str, list[_Found]] = defaultdict(list)
        for targets, scheme in groups:
            for target in targets:
                self._by_target[str(target)].append(scheme)

    @functools.cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        try:
            return {target: re.compile(target[3:]) for target in sorted(self._by_target) if target.startswith("re:")}
        except re.error as error:
            raise ValueError(f"a target in config.json is not a regular expression ({error}); repair it") from None

    def _first_match(self, layer: str, among: Container[_Found]) -> _Found | None:
        """As in compressed-tensors, a layer's name beats a regular expression, and that beats the name of a class."""
        matching = (target for target, pattern in self._patterns.items() if pattern.match(layer))
        targets = itertools.chain([layer], matching, ["Linear"])
        return next((s for target in targets for s in self._by_target.get(target, ()) if s in among), None)

    def best_match(self, layer: str, fitting: set[Scheme | PlainFp8]) -> Scheme | PlainFp8:
        found = next(iter(fitting)) if len(fitting) == 1 else self._first_match(layer, fitting)
        if not isinstance(found, Scheme | PlainFp8):
            raise ValueError(f"no target in config.json matches {layer}, so its activations are unknown; add one")
        return found

    def refuse_foreign(self, layers: list[str]) -> None:
        for reason, targets in self._foreign.items():
            every: set[_Found] = {*self.schemes, *self._foreign}
            names = [layer for layer in layers if self._first_match(layer, every) == reason]
            raise ValueError(f"mx_tensor has no format for the scheme of {listed(names or targets)}: {reason}; {_CURE}")


def _scheme(layer: str, parts: tuple[str, str], shards: Shards, targets: _Targets) -> Scheme | PlainFp8:
    data, scale = map(shards.header, parts)
    if len(data.shape) == 3:
        raise ValueError(f"{parts[0]} is a stack, and mx_tensor reads this layout only with a Linear for each expert")
    if not (fitting := {scheme for scheme in targets.schemes if _fits(scheme, data, scale)}):
        raise ValueError(
            f"{parts[1]}, {scale.dtype} {scale.shape}, does not fit {parts[0]}, {data.dtype} {data.shape}, in any "
            f"{'8-bit' if data.dtype == 'F8_E4M3' else 'packed'} format of the config; fetch the checkpoint again"
        )
    return targets.best_match(layer, fitting)


def _fits(scheme: Scheme | PlainFp8, data: Stored, scale: Stored) -> bool:
    if isinstance(scheme, PlainFp8):
        return data.dtype == "F8_E4M3" and scale.dtype != "U8"
    fmt = scheme.weight
    return (
        (len(scale.shape), scale.dtype) == (2, "F8_E4M3" if fmt.has_tensor_scale else "U8")
        and data.dtype == ("F8_E4M3" if fmt.bits == 8 else "U8")
        and data.shape == (scale.shape[0], scale.shape[1] * scheme.block_size * fmt.bits // 8)
    )


def _plain_fp8(scheme: PlainFp8, parts: tuple[str, str], shards: Shards, dtype: torch.dtype) -> Packed | Decoded:
    if scheme.tile is None:
        return in_plain_fp8(shards, parts, dtype)
    return in_tiles(shards, parts, scheme.tile, spec_of(Format.mxfp8_e4m3), dtype)
