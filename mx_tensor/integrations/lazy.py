"""The entry points that need transformers, which is imported on their first use."""

import contextlib
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from torch import nn

from ..checkpoint.layouts import layout_named, native


def module_needing_transformers(name: str) -> ModuleType:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers: pip install 'mx_tensor[transformers]'")
    return importlib.import_module(f"{__package__}.transformers.{name}")


def from_pretrained(folder_or_name: str | os.PathLike[str], **options: Any) -> Any:
    """A transformers model from a folder or the Hub, in any of the layouts, with its weights packed.

    A dense checkpoint loads dense, or is quantized a tensor at a time if `quantization_config` is a config for
    `quantize_`. Other options, such as `dtype` and `device_map`, go to transformers. No code from the folder is run.
    An adapter's folder gives its base model with the adapter loaded. A weight that the checkpoint lacks is an error.
    """
    return module_needing_transformers("pretrained").from_pretrained(folder_or_name, **options)


def export(model: nn.Module, folder: str | os.PathLike[str], layout: str = "compressed-tensors") -> None:
    """Writes a quantized transformers model with its bytes unchanged, as "compressed-tensors" or "gpt-oss".

    What the layout cannot express is refused before anything is written. Save the tokenizer there yourself.
    """
    module_needing_transformers("exporting").export(model, folder, layout_named(layout))


class _ConfigOnFirstUse:
    @staticmethod
    def from_dict(*args: Any, **kwargs: Any) -> Any:
        return module_needing_transformers("quantizer").MXQuantizationConfig.from_dict(*args, **kwargs)


def offer_config() -> None:
    """Programs such as lm-eval parse a quantization_config before they import any model, which would register ours.

    transformers imports its registry midway through other modules that our quantizer needs, so a stand-in goes there.
    """
    # The import of a model gives the warning.
    with contextlib.suppress(ImportError):
        internals = module_needing_transformers("internals")
        internals.AUTO_QUANTIZATION_CONFIG_MAPPING.setdefault(native.NAME, _ConfigOnFirstUse)


def tell_transformers(model: nn.Module) -> None:
    # A model of theirs cannot exist unless that module is loaded.
    if sys.modules.get("transformers.modeling_utils") is None:
        return
    try:
        quantizer, experts = map(module_needing_transformers, ("quantizer", "experts"))
    except ImportError:
        return  # Its import gave a warning, and packed weights run without our help.
    quantizer.update_quantizers(model)
    experts.update_implementations(model)
