"""Our entry in transformers' registry of quantizers."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...checkpoint.files.shards import CONFIG_FILE, SINGLE_FILE
from ...checkpoint.layouts import NATIVE, native
from ...checkpoint.reading import Checkpoint
from ...checkpoint.writing import flattened
from ...workflow.layers.holders import layers_of
from ...workflow.quantize import quantize_
from ..methods import any_packed, has_packed
from ..on_load import TO_QUANTIZE, Plan, QuantizationConfig, element_bytes, refuse_to_quantize_again
from . import internals
from .internals import CONVERSIONS, ConversionOps, HfQuantizer, PreTrainedModel, QuantizationConfigMixin
from .names import as_in_checkpoint, model_names, without_declared_ties


class MXQuantizationConfig(QuantizationConfig, QuantizationConfigMixin):
    """A `quantization_config` with which transformers' or diffusers' `from_pretrained` packs each weight as it loads.

    `config` is an `MXInferenceConfig`, or a dict from patterns to such configs or None, as for `quantize_`. Or give
    the `fields` of one, as in `MXQuantizationConfig(weight="mxfp4")`. A packed checkpoint needs none, and refuses one.
    """

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes this for a dict when a loaded model's config is given to from_pretrained."""
        return self.to_dict().get(key, default)


@dataclasses.dataclass(repr=False)
class _Pack(ConversionOps):
    """Casts each weight as soon as transformers has read it."""

    plan: Plan = dataclasses.field(default_factory=Plan)

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> Any:
        results = {}
        for name, value in input_dict.items():
            value = value[0] if isinstance(value, list) else value
            # One of the wrong shape is dealt with once all are read.
            if name in self.plan.weights and value.shape == context["model"].get_parameter(name).shape:
                value = self.plan.packed(name, value)
            results[name] = value
        return results


class MXQuantizer(HfQuantizer):
    """Plans a device map for the packed sizes, quantizes on load, and flattens to save."""

    quantization_config: MXQuantizationConfig
    pre_quantized: bool

    def __init__(self, quantization_config: Any = None, state: Any = None, **kwargs: Any) -> None:
        super().__init__(quantization_config or MXQuantizationConfig(), **kwargs)
        # transformers casts tensors to the model's dtype, and shows them to us, only if it takes them for dense.
        self._reads_packed, self.pre_quantized = self.pre_quantized, False
        self._pack = _Pack()
        self._element_bytes: dict[str, float] = {}
        self._state: dict[str, Any] | None = state
        """What to save in place of the model's own state dict."""
        self.checkpoint: Checkpoint | None = None
        """The one that is being loaded."""
        self.new_names: set[str] = set()
        """The model's tensors that it did not give."""

    # transformers' own hooks would mark the model as quantized. It would then refuse to change the dtype or to train
    # adapters, both of which work, and Jamba and FalconMamba would compute otherwise than after quantize_.
    def preprocess_model(self, model: Any, *_: Any, checkpoint_files: Any = None, **__: Any) -> None:
        self.checkpoint = checkpoint = checkpoint_of(model, checkpoint_files)
        if checkpoint is not None and checkpoint.packed:
            if not self._reads_packed:
                refuse_to_quantize_again(checkpoint.path)
            names = model_names(model, list(checkpoint.packed))
            self._element_bytes = {
                names[name].name: element_bytes(p.spec.format, p.spec.block_size)
                for name, p in checkpoint.packed.items()
            }
        elif not self._reads_packed or (checkpoint is not None and self.quantization_config.patterns):
            if not self.quantization_config.patterns:
                raise ValueError(f"this quantization_config fits only a packed checkpoint; {TO_QUANTIZE}")
            self._reads_packed = False
            self._pack.plan = Plan.of(model, self.quantization_config.patterns)
            self._element_bytes = self._pack.plan.element_bytes()

    def postprocess_model(self, model: Any, **_: Any) -> None:
        self._pack, self._element_bytes, self.checkpoint = _Pack(), {}, None
        if not self._reads_packed:
            # For its warnings, and for weights that transformers split from one that stays dense.
            new = dict.fromkeys(layer.name for layer in layers_of(model) if layer.full_name in self.new_names)
            quantize_(model, new | self.quantization_config.patterns | new)
        update_quantizers(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._pack.plan.weights

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return self._element_bytes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return self._pack

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        # transformers saves only the adapters, if it has added any; and a merge may have left nothing packed.
        state = model.state_dict() if self._state is None else self._state
        if internals.saves_only_adapters(model) or not any_packed(state.values()):
            vars(model.config).pop("quantization_config", None)
            return self._state, {}
        left_out = internals.names_not_saved(model)
        state = {name: t for name, t in state.items() if name not in left_out}
        tensors = as_in_checkpoint(model, without_declared_ties(model, state)[0])
        # save_pretrained would convert them a second time, and now they are bytes.
        setattr(model, CONVERSIONS, [])
        model.config.quantization_config = native.quantization_config(tensors)
        return flattened(tensors, NATIVE), native.metadata(tensors)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def folder_of(model: Any, file: Path) -> Path:
    """An index may put shards in a folder below the config's."""
    named = Path(model.config.name_or_path)
    return named if named in file.parents and not (file.parent / CONFIG_FILE).is_file() else file.parent


def checkpoint_of(model: Any, files: Sequence[str] | None) -> Checkpoint | None:
    paths = [Path(file) for file in files or ()]
    if not paths or any(path.suffix != ".safetensors" for path in paths):
        return None
    # transformers stops at a model.safetensors, even if an index has it as one shard of several.
    is_single = [path.name for path in paths] == [SINGLE_FILE]
    return Checkpoint(folder_of(model, paths[0]).absolute(), None if is_single else paths, model.state_dict())


def update_quantizers(model: nn.Module) -> None:
    """A model has our quantizer while it has packed weights. Unpickling that imports mx_tensor."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            quantizer = getattr(module, "hf_quantizer", None)
            is_packed = has_packed(module)
            if is_packed and quantizer is None:
                module.hf_quantizer = MXQuantizer()
            elif not is_packed and isinstance(quantizer, MXQuantizer):
                del module.hf_quantizer
                vars(module.config).pop("quantization_config", None)
