"""Whole transformers models, written in a layout that other engines read."""

import os
from typing import Any

import transformers

from ...checkpoint.files.shards import CONFIG_FILE
from ...checkpoint.files.staging import staged_folder
from ...checkpoint.layouts.layout import Export, Layout
from ...checkpoint.modules import unwrapped
from ...checkpoint.writing import MOST_SHARD_BYTES, write_json, write_shards
from ...tensor.core import MXTensor
from ...workflow.layers.adapters import adapter_modules
from ..methods import has_packed
from .names import arrangement, as_in_checkpoint, without_declared_ties


def exportable(model: Any) -> Any:
    model = unwrapped(model, "export")
    # First, since a PeftModel is not one of transformers' either.
    if adapter_modules(model):
        raise ValueError("an export cannot hold adapters; merge them, call quantize_ again, and export that")
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"export takes a transformers model, not {type(model).__name__}; for any module, use save")
    return model


def check_packed(model: Any) -> None:
    if not has_packed(model):
        raise ValueError("this model has no packed weights; call quantize_ first")


def export(model: Any, folder: str | os.PathLike[str], layout: Layout) -> None:
    check_packed(model := exportable(model))
    tensors, ties = without_declared_ties(model, model.state_dict())
    # A GPU that holds the model packed may have no room for its experts dense.
    tensors = layout.unpacking(model, tensors, "cpu")
    if not any(isinstance(t, MXTensor) for t in tensors.values()):
        raise ValueError(f"{layout.name} would store all of this model's packed weights dense; use save_pretrained")
    stored = arrangement(model, layout)(as_in_checkpoint(model, tensors))
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    config |= {"dtype": str(model.dtype).removeprefix("torch.")}
    config["quantization_config"] = layout.quantization_config(Export(model, tensors, stored, ties))
    with staged_folder(folder) as staged:
        write_shards(staged, stored.items(), layout, MOST_SHARD_BYTES)
        write_json(staged / CONFIG_FILE, config)
        if model.can_generate():
            model.generation_config.to_json_file(staged / "generation_config.json")
