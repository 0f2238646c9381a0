"""Whole transformers models, from checkpoint folders."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import transformers

from ...checkpoint.diffusers_folders import is_diffusers
from ...checkpoint.files.shards import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG_FILE, INDEX_FILE, SINGLE_FILE, read_json
from ...checkpoint.layouts import native
from ...checkpoint.reading import Checkpoint
from ...common.messages import listed
from ..hub import local_folder
from .fit import check_fit, class_named, class_that_fits
from .internals import QuantizationConfigMixin, config_from_json
from .quantizer import MXQuantizationConfig

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
_HEADS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
"""For the task that an adapter was trained for, transformers' table of classes by config."""


def class_and_config(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Of the dense model."""
    config = _config_of(checkpoint)
    return _class_of(checkpoint, config), config


def _refuse_diffusers(folder: Path) -> None:
    if is_diffusers(folder):
        raise ValueError(
            f"{folder} is in diffusers' layout, and this takes a transformers model; load it with diffusers' own "
            "from_pretrained, after import mx_tensor"
        )


def _config_of(checkpoint: Checkpoint) -> Any:
    if not checkpoint.config:
        raise FileNotFoundError(f"{checkpoint.path} has no {CONFIG_FILE}, so it is not a transformers model; use load")
    fields = checkpoint.dense_config()
    if (kind := fields.get("model_type")) is None:
        _refuse_diffusers(checkpoint.path)
        raise ValueError(f"{checkpoint.path / CONFIG_FILE} has no model_type; give a folder in transformers' layout")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no model type {kind!r}, and code in a checkpoint is never run; upgrade it")
    return config_from_json(transformers.CONFIG_MAPPING[kind], fields)


def _class_of(checkpoint: Checkpoint, config: Any) -> Any:
    if not (names := checkpoint.config.get("architectures") or config.architectures):
        return class_that_fits(config, checkpoint.names, checkpoint.path)
    if not isinstance(names, list | tuple) or (found := class_named(names[0])) is None:
        name = names[0] if isinstance(names, list | tuple) else names
        raise ValueError(f"transformers has no model class {name!r}; correct the architectures in {CONFIG_FILE}")
    return found


def from_pretrained(folder_or_name: str | os.PathLike[str], **options: Any) -> Any:
    if options.get("variant"):
        raise ValueError("for a variant, use transformers' own from_pretrained")
    if options.pop("trust_remote_code", False):
        raise ValueError("mx_tensor never runs code from a checkpoint; build the model yourself, and use load")
    wants_info = options.pop("output_loading_info", False)
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    place = {key: options.pop(key) for key in ("subfolder", "revision") if key in options}
    if isinstance(config := options.get("config"), str | os.PathLike):
        options["config"] = transformers.AutoConfig.from_pretrained(
            os.path.expanduser(config), trust_remote_code=False, **hub
        )
    elif not isinstance(config, transformers.PreTrainedConfig | None):
        raise TypeError(f"config must be one of transformers' configs or a path, not {type(config).__name__}")
    folder = local_folder(folder_or_name, **place, **hub)
    has_weights = any((folder / name).is_file() for name in (SINGLE_FILE, INDEX_FILE))
    if not has_weights:
        _refuse_diffusers(folder)
    if (folder / ADAPTER_CONFIG).is_file() and not has_weights:
        model, info = _with_adapter(folder, hub, options)
    else:
        model, info = _load(folder, folder_or_name, None, options)
    return (model, info) if wants_info else model


def _load(folder: Path, name: object, adapter: dict[str, Any] | None, options: dict[str, Any]) -> tuple[Any, Any]:
    checkpoint = Checkpoint(folder, warns=False)  # The quantizer opens it again.
    config = copy.deepcopy(options.pop("config", None)) or _config_of(checkpoint)
    if (wanted := options.pop("quantization_config", None)) is not None:
        options["quantization_config"] = _quantization_config(wanted, checkpoint)
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    # Settings of the config may come as options too, as in transformers.
    for key in [key for key in options if hasattr(config, key) and key not in ("dtype", "quantization_config")]:
        setattr(config, key, options.pop(key))
    model_class = (adapter and _class_for(adapter, config)) or _class_of(checkpoint, config)
    # The checkpoint says what is packed, whatever the caller's config does.
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    # With an adapter in the folder, transformers reports only on that, so the quantizer must check the rest.
    has_adapter = (folder / ADAPTER_CONFIG).is_file()
    if is_ours := checkpoint.packed or (has_adapter and wanted is None):
        config.quantization_config = dict(native.QUANTIZATION_CONFIG)
    if checkpoint.packed and config.dtype is None:
        config.dtype = next(iter(checkpoint.packed.values())).dtype
    options |= {"config": config, "use_safetensors": True, "output_loading_info": True}
    model, info = model_class.from_pretrained(folder, **options)
    if has_adapter:
        _check_adapter(folder, info)
    elif not is_ours:
        saved = checkpoint.config.get("architectures") or [model_class.__name__]
        check_fit(model, info["missing_keys"], (), str(folder), saved, [])
    if is_ours:
        vars(model.config).pop("quantization_config", None)
    model.config.name_or_path = model.name_or_path = str(name)
    if options.get("experts_implementation") is not None:
        model.set_experts_implementation(options["experts_implementation"])
    return model, info


def _quantization_config(wanted: Any, checkpoint: Checkpoint) -> Any:
    if checkpoint.packed:
        raise ValueError(f"{checkpoint.path} is already quantized; leave quantization_config out")
    if isinstance(wanted, str):
        raise TypeError(
            f'quantization_config must be a config such as MXInferenceConfig(weight="mxfp4"), not {wanted!r}'
        )
    return wanted if isinstance(wanted, QuantizationConfigMixin) else MXQuantizationConfig(wanted)


def _class_for(adapter: dict[str, Any], config: Any) -> Any:
    """The one that the adapter was trained on, which may have another head than the base's checkpoint."""
    if (table := _HEADS.get(str(adapter.get("task_type")))) is None:
        return class_named((adapter.get("auto_mapping") or {}).get("base_model_class"))
    found = getattr(transformers, table).get(type(config), None)
    return found[0] if isinstance(found, tuple) else found


def _with_adapter(folder: Path, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    adapter = read_json(folder / ADAPTER_CONFIG)
    if not isinstance(base := adapter.get("base_model_name_or_path"), str) or not base:
        raise ValueError(
            f"{folder / ADAPTER_CONFIG} names no base model; load that yourself, and then call its load_adapter"
        )
    if "num_virtual_tokens" in adapter or not (folder / ADAPTER_FILE).is_file():
        raise ValueError(
            f"the adapter in {folder} is a learned prompt, or has no {ADAPTER_FILE}; load {base}, and give that to "
            "peft.PeftModel.from_pretrained"
        )
    name = options.pop("adapter_name", None)
    model, base_info = _load(local_folder(base, revision=adapter.get("revision"), **hub), base, adapter, options)
    info = model.load_adapter(str(folder), name).to_dict()
    _load_saved_modules(model, folder / ADAPTER_FILE, info)
    # A new head that the adapter brings has been wrapped, and so has other names by now.
    info["missing_keys"] |= base_info["missing_keys"] & model.state_dict().keys()
    _check_adapter(folder, info)
    return model, info


def _load_saved_modules(model: Any, file: Path, info: dict[str, Any]) -> None:
    """transformers does not match DoRA's magnitudes, nor in 5.17 the modules that an adapter holds in full."""
    checkpoint, only_in_model = Checkpoint(file), r"\.modules_to_save\.[^.]+|(?<=lora_magnitude_vector)\..+"
    keys = {key.removeprefix("base_model.model."): key for key in checkpoint.names}
    if found := {name: key for name in info["missing_keys"] if (key := re.sub(only_in_model, "", name)) in keys}:
        model.load_state_dict({name: checkpoint.read(keys[key]) for name, key in found.items()}, strict=False)
        info["missing_keys"] -= found.keys()
        info["unexpected_keys"] -= {*found.values(), *(name.removesuffix(".weight") for name in found)}


def _check_adapter(folder: Path, info: dict[str, Any]) -> None:
    for problem, names in (("lacks", info["missing_keys"]), ("has the unused", info["unexpected_keys"])):
        if names:
            raise ValueError(f"the adapter in {folder} {problem} {listed(names)}; check that it is for this base model")
