"""Quantizing each weight as a library loads it: what our quantizers for transformers and for diffusers share."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from ..checkpoint.layouts import native
from ..numerics.formats import FormatLike, as_format
from ..tensor.convert import cast_like
from ..workflow.config import MXInferenceConfig
from ..workflow.layers.holders import block_axis
from ..workflow.patterns import Configs, Patterns, as_patterns
from ..workflow.selection import select
from ..workflow.sharing import sharing_a_tensor_scale
from ..workflow.weights import cast_weight, is_finite

TO_QUANTIZE = 'to quantize a dense one, give mx_tensor.MXQuantizationConfig(weight="mxfp4")'


class _Method(str):
    """diffusers takes it for a member of its enum of methods."""

    @property
    def value(self) -> str:
        return str(self)


class QuantizationConfig:
    """`MXQuantizationConfig`, less its base class from transformers, which diffusers does without."""

    def __init__(self, config: Configs | None = None, **fields: Any) -> None:
        if config is not None and fields:
            raise TypeError("give MXQuantizationConfig a config or the fields of one, not both")
        self.quant_method: Any = _Method(native.NAME)
        self.patterns = as_patterns(MXInferenceConfig(**fields) if config is None else config)
        if not all(isinstance(value, MXInferenceConfig | None) for value in self.patterns.values()):
            raise TypeError("MXQuantizationConfig packs weights; to train them, load the model and then call quantize_")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if "version" not in config_dict:
            raise ValueError(
                f"a packed checkpoint has the quantization_config {native.QUANTIZATION_CONFIG}, not {config_dict}; "
                f"{TO_QUANTIZE}"
            )
        native.check_version(config_dict.get("version"), "the quantization_config")
        config = cls()
        config.patterns = {}  # The dict names no formats, so it asks for nothing to be packed.
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return dict(native.QUANTIZATION_CONFIG)


@dataclasses.dataclass(repr=False)
class _Sharing:
    """Weights with one tensor scale. They arrive one by one, so each is kept dense too until the last has come."""

    names: tuple[str, ...]
    arrived: list[tuple[torch.Tensor, Any]] = dataclasses.field(default_factory=list)

    @torch.no_grad()
    def add(self, dense: torch.Tensor, packed: Any) -> None:
        self.arrived.append((dense, packed))
        shared = torch.stack([each._tensor_scale.amax().cpu() for _, each in self.arrived]).amax()
        for values, each in self.arrived:
            if each._tensor_scale.amax().cpu() != shared:
                each.copy_(cast_like(each, values, shared))
        if len(self.arrived) == len(self.names):
            self.arrived = []


@dataclasses.dataclass(repr=False)
class Plan:
    """What quantize_ would do to a model, for weights that are yet to be read. All go by their names in its state."""

    weights: dict[str, tuple[int, MXInferenceConfig]] = dataclasses.field(default_factory=dict)
    """The block axis and the config of each that is to be packed."""
    groups: dict[str, _Sharing] = dataclasses.field(default_factory=dict)
    """For each that shares its tensor scale."""

    @classmethod
    def of(cls, model: nn.Module, patterns: Patterns) -> "Plan":
        plan, candidates = cls(), select(model, patterns, None)
        for group in sharing_a_tensor_scale(candidates):
            names = tuple(c.layers[0].full_name for c in group)
            plan.groups |= dict.fromkeys(names, _Sharing(names))
        for c in candidates:
            if isinstance(c.outcome, MXInferenceConfig):
                plan.weights |= {layer.full_name: (block_axis(layer), c.outcome) for layer in c.layers}
        return plan

    def element_bytes(self) -> dict[str, float]:
        return {name: element_bytes(config.weight, config.block_size) for name, (_, config) in self.weights.items()}

    def packed(self, name: str, dense: torch.Tensor) -> torch.Tensor:
        """A frozen parameter. Like quantize_, it leaves a weight that holds NaN or Inf, and gives that back."""
        if not is_finite(dense):
            return dense
        packed = nn.Parameter(cast_weight(dense, *self.weights[name]), requires_grad=False)
        if name in self.groups:
            self.groups[name].add(dense, packed)
        return packed


def element_bytes(fmt: FormatLike, block_size: int) -> float:
    return (as_format(fmt).bits + 8 / block_size) / 8


def refuse_to_quantize_again(checkpoint: object) -> NoReturn:
    raise ValueError(f"{checkpoint} is already quantized; leave quantization_config out")


def refuse_disk(devices: Iterable[Any]) -> None:
    """Those of a device map. accelerate keeps plain arrays on disk."""
    if "disk" in devices:
        raise ValueError("packed weights cannot be offloaded to disk; give a device_map of GPUs and the CPU")
