"""transformers' `save_pretrained`, for packed weights and over them.

Its registry of quantizers is not enough. A quantizer is never shown the `state_dict` argument, and a model cannot be
given one when quantize_ sees only a part of it. And it writes in place, where it leaves a stale file that it would
later read in preference to new shards.
"""

import contextlib
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...checkpoint.layouts import compressed_tensors, gpt_oss, native
from ...checkpoint.reading import CONFIG_FILE
from ...checkpoint.shards import read_json
from ...checkpoint.writing import staged_folder
from ...training.mixins import class_from
from ..methods import any_packed, has_packed
from .internals import saves_only_adapters, writes_alone
from .loading import are_ours

_OTHER_LAYOUTS = (compressed_tensors.NAME, gpt_oss.QUANT_METHOD)


def save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that has nothing to do with packed weights goes straight through."""
    options = dict(inspect.signature(original).bind(model, *args, **kwargs).arguments)
    del options["self"]
    options |= options.pop("kwargs", {})
    folder, state = options.pop("save_directory"), options.get("state_dict")
    is_ours = has_packed(model) or any_packed((state or {}).values())
    # A dense model that was built from a packed one's config must not be saved as packed.
    marks = getattr(model, "hf_quantizer", None), getattr(model.config, "quantization_config", None)
    is_ours |= any(class_from(mark, "mx_tensor") or mark == native.quantization_config() for mark in marks)
    with contextlib.ExitStack() as stack:
        if is_ours:
            from .quantizer import ready_to_save

            stack.enter_context(ready_to_save(model, state))
        # As for transformers, and so for the tokenizer that is saved next, a ~ is a name like any other.
        path = Path(folder).absolute()
        if (is_ours or _holds_packed(path, options.get("variant"))) and writes_alone(model, options):
            if options.get("push_to_hub"):
                options.setdefault("repo_id", os.path.basename(os.path.abspath(folder)))
            folder = stack.enter_context(_staged(path, None if saves_only_adapters(model) else options.get("variant")))
        return original(model, folder, **options)


def _weight_files(folder: Path, variant: str | None) -> list[Path]:
    tag = "" if variant is None else re.escape(f".{variant}")
    names = re.compile(rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json")
    return [file for file in folder.iterdir() if names.fullmatch(file.name)] if folder.is_dir() else []


def _quant_method(folder: Path) -> object:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return read_json(folder / CONFIG_FILE)["quantization_config"]["quant_method"]
    return None


def _holds_packed(folder: Path, variant: str | None) -> bool:
    return _quant_method(folder) in (native.NAME, *_OTHER_LAYOUTS) or are_ours(_weight_files(folder, variant))


@contextlib.contextmanager
def _staged(folder: Path, variant: str | None) -> Iterator[Path]:
    if variant is not None and (method := _quant_method(folder)) in _OTHER_LAYOUTS and _weight_files(folder, None):
        raise ValueError(
            f"the {method} checkpoint in {folder} needs its {CONFIG_FILE}, which a variant would replace; "
            "save to another folder"
        )
    with staged_folder(folder) as staged:
        try:
            yield staged
        except SafetensorError as error:
            raise OSError(f"could not write the checkpoint ({error}); is the disk full?") from None
        written = {file.name for file in staged.iterdir()}
    for file in _weight_files(folder, variant) if variant is not None else ():
        if file.name not in written:
            file.unlink()
