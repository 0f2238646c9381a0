"""Our entry in transformers' registry of quantizers. Importing this module registers it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint import native
from ..checkpoint.packed import Packed
from ..checkpoint.reading import Checkpoint
from ..checkpoint.writing import flattened
from ..numerics.formats import FormatLike, as_format
from ..tensor.core import MXTensor
from ..workflow.config import MXInferenceConfig
from ..workflow.layers import block_axis
from ..workflow.messages import listed
from ..workflow.patterns import Configs, as_patterns
from ..workflow.quantize import quantize_
from ..workflow.selection import select
from ..workflow.weights import cast_weight, is_finite
from . import experts  # Not its names: an unpickled model imports it first, and that leads here.
from .names import as_in_checkpoint, model_names, without_declared_ties
from .saving import any_packed, wrap_save_pretrained
from .transformers_internals import (
    ConversionOps,
    HfQuantizer,
    PreTrainedModel,
    QuantizationConfigMixin,
    register_quantization_config,
    register_quantizer,
)

wrap_save_pretrained(PreTrainedModel)


@register_quantization_config(native.NAME)
class MXQuantizationConfig(QuantizationConfigMixin):
    """A `quantization_config` that makes transformers' `from_pretrained` quantize each weight as it loads.

    It takes what `quantize_` takes as its config, or the fields of an MXInferenceConfig. None of that is saved: a
    checkpoint has each tensor's settings in its own files.
    """

    def __init__(self, config: Configs | None = None, **fields: Any) -> None:
        if config is not None and fields:
            raise TypeError("give MXQuantizationConfig a config or the fields of one, not both")
        self.quant_method = native.NAME  # type: ignore[assignment]
        self.patterns = as_patterns(MXInferenceConfig(**fields) if config is None else config)
        if not all(isinstance(value, MXInferenceConfig | None) for value in self.patterns.values()):
            raise TypeError("MXQuantizationConfig packs weights; to train them, load the model and then call quantize_")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        native.check_version(config_dict.get("version"), "the quantization_config")
        return (cls(), kwargs) if return_unused_kwargs else cls()

    def to_dict(self) -> dict[str, Any]:
        return native.quantization_config()


class PackedStateConfig(MXQuantizationConfig):
    """For a state dict that already holds a checkpoint's MXTensors.

    Without a quantizer, transformers would plan a device map, and reserve GPU memory, for the dense model.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.packed = checkpoint.packed


@dataclasses.dataclass(repr=False)
class _Pack(ConversionOps):
    """Turns each matrix that transformers has read into the parameter that it should set."""

    plan: dict[str, tuple[int, MXInferenceConfig]]
    checkpoint: Checkpoint | None

    def convert(self, input_dict: dict[str, Any], source_patterns: list[str], *_: Any, **context: Any) -> Any:
        results = {}
        for name, value in input_dict.items():
            value, wanted = value[0] if isinstance(value, list) else value, context["model"].get_parameter(name)
            if self.checkpoint is not None and source_patterns[0] in self.checkpoint.packed:
                # transformers has already given the bytes the device and dtype that it wants.
                value = self.checkpoint.read(source_patterns[0]).to(value.device, value.dtype)
            # transformers leaves this check to the quantizer.
            if value.shape != wanted.shape:
                raise ValueError(f"{name} has shape {value.shape} in the checkpoint, and {wanted.shape} in the model")
            if name in self.plan and is_finite(value):
                value = cast_weight(value, *self.plan[name])
            results[name] = nn.Parameter(value, requires_grad=not isinstance(value, MXTensor))
        return results


@register_quantizer(native.NAME)
class MXQuantizer(HfQuantizer):
    quantization_config: MXQuantizationConfig
    pre_quantized: bool

    def __init__(self, quantization_config: MXQuantizationConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        # transformers passes tensors through our operation only if it takes them for dense.
        self._reads_packed, self.pre_quantized = self.pre_quantized, False
        self._pack = _Pack({}, None)
        self._matrices: set[str] = set()
        self._element_bytes: dict[str, float] = {}
        self._shapes: dict[str, torch.Size] = {}
        self.misfits: set[str] = set()
        """The tensors of a packed state dict that have the wrong shape. transformers leaves this check to us."""
        self._state: dict[str, Any] | None = None
        """What to save in place of the model's own state dict."""

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        _check_device_map(device_map)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if isinstance(self.quantization_config, PackedStateConfig):
            self._element_bytes = _element_bytes_in(model, self.quantization_config.packed)
            self._shapes = {name: t.shape for name, t in model.state_dict().items()}
            return
        if not self._reads_packed:
            chosen = [
                c for c in select(model, self.quantization_config.patterns, None) if not isinstance(c.outcome, str)
            ]
            self._pack.plan = {
                layer.full_name: (block_axis(layer), c.outcome)  # type: ignore[misc]
                for c in chosen
                for layer in c.layers
            }
            self._matrices = set(self._pack.plan)
            self._element_bytes = {
                name: _element_bytes(config.weight, config.block_size) for name, (_, config) in self._pack.plan.items()
            }
            return
        if not checkpoint_files:
            raise ValueError("this config is that of a packed model; load it with mx_tensor.from_pretrained")
        files = [Path(file) for file in checkpoint_files]
        self._pack.checkpoint = checkpoint = Checkpoint(files[0].parent, files)
        if names := [name for name, found in model_names(model, list(checkpoint.packed)).items() if found.is_reshaped]:
            raise ValueError(
                f"transformers must reshape {listed(names)}, which is packed; use mx_tensor.from_pretrained"
            )
        self._element_bytes = _element_bytes_in(model, checkpoint.packed)
        self._matrices = {name for name, p in model.named_parameters(remove_duplicate=False) if p.ndim >= 2}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), r"\.scale$"}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._matrices

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return self._element_bytes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return self._pack

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._pack, self._matrices = _Pack({}, None), set()
        # With these, transformers would refuse to change the model's dtype or to train adapters, both of which work.
        model.is_quantized = False
        del model.quantization_method
        if isinstance(self.quantization_config, PackedStateConfig):
            self.misfits = {
                name for name, t in model.state_dict().items() if t.shape != self._shapes.get(name, t.shape)
            }
        elif not self._reads_packed:
            # For the layers that were not in the checkpoint.
            quantize_(model, self.quantization_config.patterns)
        _freeze_packed(model)
        experts.update_implementations(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        # transformers saves only the adapters, if it has added any; and a merge may have left nothing packed.
        state = model.state_dict() if self._state is None else self._state
        if getattr(model, "_hf_peft_config_loaded", False) or not any_packed(state.values()):
            vars(model.config).pop("quantization_config", None)
            return self._state, {}
        tensors = as_in_checkpoint(model, without_declared_ties(model, state)[0])
        # save_pretrained would convert them a second time, and now they are bytes.
        model._weight_conversions = []
        model.config.quantization_config = self.quantization_config
        return flattened(tensors, native.NAME), native.metadata(tensors)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _element_bytes(fmt: FormatLike, block_size: int) -> float:
    return (as_format(fmt).bits + 8 / block_size) / 8


def _element_bytes_in(model: Any, packed: dict[str, Packed]) -> dict[str, float]:
    """By the model's names."""
    names = model_names(model, list(packed))
    return {names[name].name: _element_bytes(p.spec.format, p.spec.block_size) for name, p in packed.items()}


def _check_device_map(device_map: Any) -> None:
    if isinstance(device_map, Mapping) and "disk" in device_map.values():
        raise ValueError("packed weights cannot be offloaded to disk; give a device_map of GPUs and the CPU")


def _freeze_packed(model: nn.Module) -> None:
    for parameter in model.parameters():
        if isinstance(parameter, MXTensor):
            parameter.requires_grad_(False)


def _has_packed(model: nn.Module) -> bool:
    return any_packed((*model.parameters(), *model.buffers()))


@contextlib.contextmanager
def ready_to_save(model: Any, state: dict[str, Any] | None) -> Iterator[None]:
    """Lends the model a quantizer for one save, and then undoes what that changed: submodels may share the config."""
    if not isinstance(getattr(model, "hf_quantizer", None), MXQuantizer | None):
        raise ValueError("this model has both packed weights and another library's quantizer; use mx_tensor.save")
    places = (model, "hf_quantizer"), (model, "_weight_conversions"), (model.config, "quantization_config")
    before = {name: vars(owner)[name] for owner, name in places if name in vars(owner)}
    model.hf_quantizer = MXQuantizer(MXQuantizationConfig())
    model.hf_quantizer._state = state
    try:
        yield
    finally:
        for owner, name in places:
            vars(owner).pop(name, None)
            if name in before:
                vars(owner)[name] = before[name]


def update_quantizers(model: nn.Module) -> None:
    """A model has our quantizer while it has packed weights. Unpickling that sets `save_pretrained` up again."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            quantizer = getattr(module, "hf_quantizer", None)
            is_packed = _has_packed(module)
            if is_packed and quantizer is None:
                module.hf_quantizer = MXQuantizer(MXQuantizationConfig())
            elif not is_packed and isinstance(quantizer, MXQuantizer):
                del module.hf_quantizer
                vars(module.config).pop("quantization_config", None)
