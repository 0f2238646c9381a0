"""All that we add to diffusers' registry and to the base class of its models."""

import contextvars
import importlib.util
import json
from types import ModuleType
from typing import Any

from torch import nn

from ...checkpoint.layouts import native
from ...training.mixins import class_from
from ...workflow.originals import LISTENERS, after_weights_change
from ...workflow.quantize import quantize_
from .. import methods
from ..on_load import QuantizationConfig
from ..safetensors import assembled

_BUILDS_DENSE = contextvars.ContextVar("builds_dense", default=False)
"""Whether from_pretrained is to build a dense model and then fill it, which diffusers refuses to any quantizer."""


def register(registry: ModuleType) -> None:
    registry.AUTO_QUANTIZATION_CONFIG_MAPPING[native.NAME] = QuantizationConfig
    registry.AUTO_QUANTIZER_MAPPING[native.NAME] = _quantizer_for


def _quantizer_for(config: QuantizationConfig, **options: Any) -> Any:
    from .quantizer import MXQuantizer  # It imports diffusers, whose import may be what has brought us here.

    # A packed checkpoint loads without one too.
    return None if _BUILDS_DENSE.get() and not config.patterns else MXQuantizer(config, **options)


def set_up(library: ModuleType) -> None:
    models, configs = library.ModelMixin, importlib.import_module("diffusers.configuration_utils").ConfigMixin
    models.from_pretrained = classmethod(methods.wrapped(models.from_pretrained.__func__, _from_pretrained))
    models.get_memory_footprint = methods.wrapped(models.get_memory_footprint, methods.get_memory_footprint)
    models.dequantize = methods.wrapped(models.dequantize, methods.dequantize)
    configs.to_json_string = methods.wrapped(configs.to_json_string, _to_json_string)
    LISTENERS["diffusers"] = _drop_idle_quantizers


def set_up_reading(library: ModuleType) -> None:
    methods.replace_body(library.load_state_dict, _load_state_dict)


def _load_state_dict(original: Any, checkpoint_file: Any, *args: Any, **options: Any) -> Any:
    """From 0.44 on, diffusers reads with `safe_open`, which gives the parts. Its dict then has the file's metadata."""
    state = original(checkpoint_file, *args, **options)
    # It also takes a dict in place of a file, and hands that back, so the parts may be together already.
    if isinstance(state, dict) and hasattr(state, "metadata") and not methods.any_packed(state.values()):
        state.update(assembled(state, checkpoint_file, lambda: state.metadata))
    return state


def _from_pretrained(original: Any, *args: Any, **options: Any) -> Any:
    builds_dense = not options.get("low_cpu_mem_usage", True) or importlib.util.find_spec("accelerate") is None
    token = _BUILDS_DENSE.set(builds_dense)
    try:
        result = original(*args, **options)
    finally:
        _BUILDS_DENSE.reset(token)
    model = result[0] if isinstance(result, tuple) else result
    wanted: Any = options.get("quantization_config")
    used = model.config.get("quantization_config")
    is_overruled = all(isinstance(each, QuantizationConfig) for each in (wanted, used)) and not used.patterns
    if is_overruled and not (builds_dense or methods.has_packed(model)):
        # Variants share one config.json, and diffusers prefers a packed one's to the caller's even for a dense one.
        quantize_(model, wanted.patterns)
    if methods.has_packed(model) and not hasattr(model, "hf_quantizer"):
        after_weights_change(model)
    return result


def _to_json_string(original: Any, model: Any) -> str:
    """A saved config names our quantizer just if the model has packed weights, however it came by or lost them."""
    text = original(model)
    if not isinstance(model, nn.Module):
        return text
    fields, is_packed = json.loads(text), methods.has_packed(model)
    method = (fields.pop("quantization_config", None) or {}).get("quant_method")
    if method != native.NAME and not (is_packed and method is None):
        return text
    if is_packed:
        fields["quantization_config"] = native.quantization_config(dict(model.named_parameters()))
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"


def _drop_idle_quantizers(model: nn.Module) -> None:
    for module in model.modules():
        quantizer = vars(module).get("hf_quantizer")
        is_ours = class_from(quantizer, "diffusers") and class_from(quantizer, "mx_tensor")
        if is_ours and not methods.has_packed(module):
            del module.hf_quantizer
