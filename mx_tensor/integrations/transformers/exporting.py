"""Whole transformers models, written in a layout that other engines read."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn

from ...checkpoint.layouts import compressed_tensors, gpt_oss, native
from ...checkpoint.modules import unwrapped
from ...checkpoint.reading import CONFIG_FILE
from ...checkpoint.writing import MOST_SHARD_BYTES, check_layout, staged_folder, write_json, write_shards
from ...common.messages import listed
from ...numerics.formats import as_format
from ...tensor.core import MXTensor
from ...workflow.layers.adapters import adapter_modules
from ...workflow.layers.holders import layers_of
from .names import as_in_checkpoint, reshaped, without_declared_ties


def export(model: Any, folder: str | os.PathLike[str], layout: str) -> None:
    model = unwrapped(model, "export")
    check_layout(layout)
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"export takes a transformers model, not {type(model).__name__}; for any module, use save")
    if adapter_modules(model):
        raise ValueError("an export cannot hold adapters; merge them, call quantize_ again, and export that")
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
    with staged_folder(folder) as staged:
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
    linears = {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, nn.Linear)}
    tied = set(ties.values())
    for name, t in tensors.items():
        if isinstance(t, MXTensor):
            layer = name.removesuffix(".weight")
            if layer not in linears:
                reason: str | None = "it has only the weights of nn.Linear"
            else:
                reason = "it has no tied packed weights" if name in tied else compressed_tensors.why_inexpressible(t)
            if reason:
                raise ValueError(
                    f"compressed-tensors cannot hold {layer}: {reason}. Leave it dense, or use the layout mx_tensor"
                )

    # transformers matches the model's names, and vLLM the checkpoint's. It makes linear layers of routers and the like.
    by_any_name = tensors | {name: tensors[first] for name, first in ties.items()} | stored
    weights: dict[str, torch.Tensor | None]
    weights = {name.removesuffix(".weight"): t for name, t in by_any_name.items() if _is_matrix(name, t)}
    weights |= {name.rpartition(".")[0]: t for name, t in stored.items() if _is_stack(name, t)}
    weights |= dict.fromkeys(sorted(linears - weights.keys()))
    schemes = {
        layer: compressed_tensors.scheme_of(t) if isinstance(t, MXTensor) else None for layer, t in weights.items()
    }
    if any(_is_stack(name, t) for name, t in tensors.items()):
        warnings.warn("the experts stay dense, and transformers cannot read that in this layout", stacklevel=4)
    for caveat in (*compressed_tensors.vllm_caveats(schemes), *_rounding_caveat(weights.values())):
        warnings.warn(caveat, stacklevel=4)
    return compressed_tensors.quantization_config(schemes)


def _is_matrix(name: str, t: torch.Tensor) -> bool:
    return name.endswith(".weight") and t.ndim == 2


def _is_stack(name: str, t: torch.Tensor) -> bool:
    return name.rpartition(".")[0].endswith("experts") and t.ndim == 3


def _rounding_caveat(weights: Iterable[torch.Tensor | None]) -> list[str]:
    specs = (t._spec for t in weights if isinstance(t, MXTensor))
    if any(
        spec.activation and spec.activation_rounding != as_format(spec.activation).best_rounding.value for spec in specs
    ):
        return ["compressed-tensors does not record how activations are rounded, so each reader will use its default"]
    return []
