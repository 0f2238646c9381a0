"""Whole transformers models, from checkpoint folders."""

import os
from typing import Any

import transformers

from ..checkpoint.reading import CONFIG_FILE, Checkpoint
from ..checkpoint.shards import read_json
from ..workflow.messages import listed
from ..workflow.originals import after_weights_change
from .hub import local_folder
from .quantizer import MXQuantizationConfig, PackedStateConfig

_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only", "force_download")


def class_and_config(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Of the dense model. Only transformers' own classes are used, so no code comes from the folder."""
    if not checkpoint.config:
        raise FileNotFoundError(f"{checkpoint.path} has no {CONFIG_FILE}, so it is not a transformers model; use load")
    fields = checkpoint.dense_config()
    kind, names = fields.get("model_type"), fields.get("architectures") or [None]
    if kind is None:
        raise ValueError(f"{checkpoint.path / CONFIG_FILE} has no model_type; give a folder in transformers' layout")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no model type {kind!r}, and code in a checkpoint is never run; upgrade it")
    config_class = transformers.CONFIG_MAPPING[kind]
    # transformers writes an infinity as an object, which from_dict does not take.
    config = config_class.from_dict(config_class._decode_special_floats(fields))
    found = getattr(transformers, str(names[0]), None) if names[0] else transformers.MODEL_MAPPING[type(config)]
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(f"transformers has no model class {names[0]!r}; correct the architectures in {CONFIG_FILE}")
    return found, config


def from_pretrained(folder_or_name: str | os.PathLike[str], **options: Any) -> Any:
    if options.get("variant"):
        raise ValueError("for a variant, import MXQuantizationConfig and use transformers' own from_pretrained")
    folder = local_folder(folder_or_name, **{key: options.pop(key) for key in _HUB_OPTIONS if key in options})
    checkpoint = Checkpoint(folder)
    model_class, config = class_and_config(checkpoint)
    if options.pop("trust_remote_code", False):
        raise ValueError("mx_tensor never runs code from a checkpoint; build the model yourself, and use load")
    if (wanted := options.get("quantization_config")) is not None:
        if checkpoint.packed:
            raise ValueError(f"{folder_or_name} is already quantized; leave quantization_config out")
        is_ours = not isinstance(wanted, transformers.utils.quantization_config.QuantizationConfigMixin)
        options["quantization_config"] = MXQuantizationConfig(wanted) if is_ours else wanted
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    # Settings of the config may come as options too, as in transformers.
    for key in [key for key in options if hasattr(config, key) and key != "dtype"]:
        setattr(config, key, options.pop(key))
    if not checkpoint.packed:
        return model_class.from_pretrained(folder, config=config, use_safetensors=True, **options)

    if (folder / "generation_config.json").is_file():
        fields = read_json(folder / "generation_config.json")
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(fields))
    # transformers renames, joins and moves MXTensors as it would plain ones, and they stay packed.
    state = {name: checkpoint.read(name) for name in checkpoint.names}
    wants_info = options.pop("output_loading_info", False)
    options |= {"config": config, "state_dict": state, "output_loading_info": True, "ignore_mismatched_sizes": True}
    options["quantization_config"] = PackedStateConfig(checkpoint)
    model, info = model_class.from_pretrained(None, **options)
    del model.config.quantization_config
    if info["missing_keys"]:
        raise ValueError(f"{folder} lacks {listed(info['missing_keys'])}; fetch or save it again")
    if misfits := {name for name, *_ in info["mismatched_keys"]} | model.hf_quantizer.misfits:
        raise ValueError(f"in {folder}, the shape of {listed(misfits)} does not fit the config")
    model.config.name_or_path = model.name_or_path = str(folder_or_name)
    del model.hf_quantizer
    after_weights_change(model)
    if options.get("experts_implementation") is not None:
        model.set_experts_implementation(options["experts_implementation"])
    return (model, info) if wants_info else model
