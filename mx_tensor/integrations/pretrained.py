"""Whole transformers models, to and from checkpoint folders."""

import contextlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn

from ..checkpoint import compressed_tensors, gpt_oss, native
from ..checkpoint.modules import unwrapped
from ..checkpoint.reading import CONFIG_FILE, Checkpoint
from ..checkpoint.shards import SINGLE_FILE, read_json
from ..checkpoint.writing import MOST_SHARD_BYTES, check_layout, staged_folder, write_json, write_shards
from ..numerics.formats import as_format
from ..tensor.core import MXTensor
from ..workflow.layers import layers_of
from ..workflow.messages import listed
from ..workflow.originals import after_weights_change
from .names import as_in_checkpoint, reshaped, without_declared_ties
from .quantizer import MXQuantizationConfig, PackedStateConfig

_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only", "force_download")
COMPANIONS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.spm", "*.codes", "LICENSE*", "NOTICE*")
"""The files besides weights that make up a model: configs, tokenizers, chat templates and licences."""


def local_folder(folder_or_name: str | os.PathLike[str], subfolder: str = "", **hub_options: Any) -> Path:
    if (path := Path(folder_or_name).expanduser()).is_dir():
        return path / subfolder
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the model's folder")
    wanted = [str(PurePosixPath(subfolder, name)) for name in (*COMPANIONS, SINGLE_FILE, "model*-of-*.safetensors")]
    try:
        return Path(
            huggingface_hub.snapshot_download(str(folder_or_name), allow_patterns=wanted, **hub_options), subfolder
        )
    except (OSError, ValueError) as error:
        # Offline, the Hub's client refuses a cached model that lacks any of those files, such as its licence.
        with contextlib.suppress(ValueError):
            place = {key: hub_options.get(key) for key in ("revision", "cache_dir")}
            if isinstance(
                cached := huggingface_hub.try_to_load_from_cache(str(folder_or_name), CONFIG_FILE, **place), str
            ):
                return Path(cached).parent / subfolder
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{folder_or_name} is not a folder, and could not be fetched from the Hub: {cause}"
        ) from None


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


def export(model: Any, folder: str | os.PathLike[str], layout: str) -> None:
    model = unwrapped(model, "export")
    check_layout(layout)
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"export takes a transformers model, not {type(model).__name__}; for any module, use save")
    tensors, ties = without_declared_ties(model, model.state_dict())
    if not any(isinstance(t, MXTensor) for t in tensors.values()):
        raise ValueError("this model has no packed weights; call quantize_ first")
    check_layout_suits(model, layout)
    stored = as_in_checkpoint(model, tensors)
    if layout == compressed_tensors.NAME and (names := reshaped(tensors, stored)):
        raise ValueError(
            f"compressed-tensors cannot hold {listed(names)}: this model's checkpoints join or reshape them. "
            "Leave them dense, or use the layout mx_tensor"
        )
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    config |= {"dtype": str(model.dtype).removeprefix("torch.")}
    config["quantization_config"] = quantization_config(model, layout, tensors, stored, ties)
    with staged_folder(Path(folder)) as staged:
        write_shards(staged, stored.items(), layout, MOST_SHARD_BYTES)
        write_json(staged / CONFIG_FILE, config)
        if model.can_generate():
            model.generation_config.to_json_file(staged / "generation_config.json")


def check_layout_suits(model: Any, layout: str) -> None:
    if layout == gpt_oss.NAME:
        gpt_oss.check_model_type(model.config.model_type)
    experts = [layer.name for layer in layers_of(model) if layer.is_experts and isinstance(layer.tensor, MXTensor)]
    if layout == compressed_tensors.NAME and experts:
        raise ValueError(
            f"compressed-tensors cannot hold {listed(experts)}: it has no stacked experts. Use the layout mx_tensor "
            "or gpt-oss, or leave them dense: map the pattern '*.experts' to None, or give it to --skip"
        )


def quantization_config(
    model: nn.Module,
    layout: str,
    tensors: dict[str, torch.Tensor],
    stored: dict[str, torch.Tensor],
    ties: dict[str, str],
) -> dict[str, Any]:
    """Raises for what `layout` cannot express. `tensors` go by the model's names, and `stored` by the checkpoint's."""
    if layout == native.NAME:
        return native.quantization_config()
    if layout == gpt_oss.NAME:
        return gpt_oss.quantization_config(tensors)
    linears = [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, nn.Linear)]
    for name, t in tensors.items():
        if isinstance(t, MXTensor):
            layer = name.removesuffix(".weight")
            if layer not in linears:
                reason: str | None = "it has only the weights of nn.Linear"
            else:
                reason = (
                    "it has no tied packed weights"
                    if name in ties.values()
                    else compressed_tensors.why_inexpressible(t)
                )
            if reason:
                raise ValueError(
                    f"compressed-tensors cannot hold {layer}: {reason}. Leave it dense, or use the layout mx_tensor"
                )

    # transformers matches the model's names, and vLLM the checkpoint's.
    renamed = [
        name.removesuffix(".weight") for name, t in stored.items() if name not in tensors and _is_matrix(name, t)
    ]
    by_either_name = tensors | stored
    weights = {layer: by_either_name.get(f"{layer}.weight") for layer in (*linears, *renamed)}
    schemes = {
        layer: compressed_tensors.scheme_of(t) if isinstance(t, MXTensor) else None for layer, t in weights.items()
    }
    if any(name.rpartition(".")[0].endswith("experts") and t.ndim == 3 for name, t in tensors.items()):
        warnings.warn("the experts stay dense, and transformers cannot read that in this layout", stacklevel=4)
    for caveat in (*compressed_tensors.vllm_caveats(schemes), *_rounding_caveat(weights.values())):
        warnings.warn(caveat, stacklevel=4)
    return compressed_tensors.quantization_config(schemes)


def _is_matrix(name: str, t: torch.Tensor) -> bool:
    return name.endswith(".weight") and t.ndim == 2


def _rounding_caveat(weights: Iterable[torch.Tensor | None]) -> list[str]:
    specs = (t._spec for t in weights if isinstance(t, MXTensor))
    if any(
        spec.activation and spec.activation_rounding != as_format(spec.activation).best_rounding.value for spec in specs
    ):
        return ["compressed-tensors does not record how activations are rounded, so each reader will use its default"]
    return []
