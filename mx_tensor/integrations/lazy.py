"""The entry points that need transformers, which is imported on their first use."""

import importlib
import importlib.util
import os
from types import ModuleType
from typing import Any

from torch import nn

from ..checkpoint.diffusers_folders import DiffusersFolder
from ..checkpoint.layouts import GGUF, layout_named, native
from ..checkpoint.reading import Checkpoint
from .generation_report import GenerationReport
from .on_load import QuantizationConfig


def check_for_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers: pip install 'mx_tensor[transformers]'")


def module_needing_transformers(name: str) -> ModuleType:
    check_for_transformers()
    importlib.import_module(f"{__package__}.transformers.registration").set_up()
    return importlib.import_module(f"{__package__}.transformers.{name}")


def module_that_rewrites(source: Checkpoint, name: str) -> ModuleType:
    """That module of the integration for transformers, or what has its functions for a folder of diffusers'."""
    module = module_needing_transformers(name)
    is_diffusers = isinstance(source, DiffusersFolder)
    return importlib.import_module(f"{__package__}.diffusers.rewriting") if is_diffusers else module


def from_pretrained(folder_or_name: str | os.PathLike[str], **options: Any) -> Any:
    """Loads a transformers model from a folder or the Hub, in any layout that we read, with its weights kept packed.

    A dense checkpoint loads dense, or is quantized a tensor at a time if `quantization_config` is a config for
    `quantize_`. Other `options`, such as `dtype` and `device_map`, go to transformers. No code from the folder is run.
    An adapter's folder gives its base model with the adapter loaded. A weight that the checkpoint lacks is an error.
    """
    return module_needing_transformers("pretrained").from_pretrained(folder_or_name, **options)


def export(
    model: nn.Module, folder: str | os.PathLike[str], layout: str | None = None, *, tokenizer: Any = None
) -> None:
    """Writes a quantized transformers model to `folder`, with its config, and without rounding again.

    `layout` is "compressed-tensors" (for vLLM, and the default), "gpt-oss", "mx_tensor" or "gguf". What it cannot
    express is a ValueError before anything is written. Merge any adapters first, and save the tokenizer there yourself.

    "gguf" (for llama.cpp) writes one file, whose name ends in .gguf, and is the default for such a name. It holds the
    tokenizer too: that of the model's `name_or_path`, or `tokenizer`, which is an object, a folder or a name.
    """
    layout = default_layout(folder, "compressed-tensors") if layout is None else layout
    if layout == GGUF:
        _gguf_sources().export(model, folder, tokenizer)
    elif tokenizer is not None:
        raise ValueError(f"only the layout gguf holds a tokenizer; for {layout}, call its save_pretrained afterwards")
    else:
        module_needing_transformers("exporting").export(model, folder, layout_named(layout))


def default_layout(path: str | os.PathLike[str], otherwise: str) -> str:
    return GGUF if os.fspath(path).lower().endswith(".gguf") else otherwise


def convert_to_gguf(source: Checkpoint, path: str | os.PathLike[str], tokenizer: Any = None) -> int:
    """From a packed checkpoint's folder, a tensor at a time. Gives the size of the file."""
    return _gguf_sources().convert(source, path, tokenizer)


def _gguf_sources() -> ModuleType:
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("the layout gguf needs the package gguf: pip install 'mx_tensor[gguf]'")
    return module_needing_transformers("gguf.sources")


def optimize_for_generation_(model: nn.Module, compile: bool = False) -> GenerationReport:
    """Makes a transformers model's own `generate` fast on a GPU, by replaying each decoding step as a CUDA graph.

    The weights may be packed or dense. With `compile`, Inductor also compiles the torch ops that remain in a step.
    A model or a call that cannot be captured runs the ordinary way, and the report says why.
    """
    return module_needing_transformers("generation.optimize").optimize_for_generation_(model, compile)


def quantization_config_class() -> type[QuantizationConfig]:
    """diffusers takes it with or without its base class from transformers."""
    try:
        return module_needing_transformers("quantizer").MXQuantizationConfig
    except ImportError:
        if importlib.util.find_spec("diffusers") is None:
            raise
        return QuantizationConfig


class _ConfigOnFirstUse(QuantizationConfig):
    @staticmethod
    def from_dict(*args: Any, **kwargs: Any) -> Any:
        return module_needing_transformers("quantizer").MXQuantizationConfig.from_dict(*args, **kwargs)


def offer_config(registry: ModuleType) -> None:
    """Programs such as lm-eval parse a quantization_config before they import any model, which would register ours.

    transformers imports its registry midway through other modules that our quantizer needs, so a stand-in goes there.
    """
    registry.AUTO_QUANTIZATION_CONFIG_MAPPING.setdefault(native.NAME, _ConfigOnFirstUse)
