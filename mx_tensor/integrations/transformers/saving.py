"""transformers' `save_pretrained`, for packed weights and over them.

Its registry of quantizers is not enough. A quantizer is never shown the `state_dict` argument, and a model cannot be
given one when quantize_ sees only a part of it. And it writes in place, where it leaves a stale file that it would
later read in preference to new shards.
"""

import contextlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...checkpoint.files.shards import CONFIG_FILE, weight_files
from ...checkpoint.files.staging import staged_folder
from ...checkpoint.layouts import NATIVE, native
from ...checkpoint.layouts.layout import Layout
from ...checkpoint.reading import declared_layout
from ...training.mixins import class_from
from ..methods import any_packed, has_packed
from .internals import CONVERSIONS, saves_only_adapters, writes_alone
from .loading import are_ours
from .quantizer import MXQuantizer


def save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that has nothing to do with packed weights goes straight through."""
    options = dict(inspect.signature(original).bind(model, *args, **kwargs).arguments)
    del options["self"]
    options |= options.pop("kwargs", {})
    folder, state = options.pop("save_directory"), options.get("state_dict")
    is_ours = has_packed(model) or any_packed((state or {}).values())
    # A dense model that was built from a packed one's config must not be saved as packed.
    marks = getattr(model, "hf_quantizer", None), getattr(model.config, "quantization_config", None)
    is_ours |= any(class_from(mark, "mx_tensor") or _names_us(mark) for mark in marks)
    with contextlib.ExitStack() as stack:
        if is_ours:
            stack.enter_context(_ready_to_save(model, state))
        # As for transformers, and so for the tokenizer that is saved next, a ~ is a name like any other.
        path, variant = Path(folder).absolute(), options.get("variant")
        if (is_ours or _layout_in(path) or are_ours(weight_files(path, variant))) and writes_alone(model, options):
            if options.get("push_to_hub"):
                options.setdefault("repo_id", os.path.basename(os.path.abspath(folder)))
            folder = stack.enter_context(_staged(path, None if saves_only_adapters(model) else variant))
        return original(model, folder, **options)


def _names_us(mark: object) -> bool:
    return isinstance(mark, dict) and mark.get("quant_method") == native.NAME


@contextlib.contextmanager
def _ready_to_save(model: Any, state: dict[str, Any] | None) -> Iterator[None]:
    """Lends the model a quantizer for one save, and then undoes what that changed: submodels may share the config."""
    if not isinstance(getattr(model, "hf_quantizer", None), MXQuantizer | None):
        raise ValueError("this model has both packed weights and another library's quantizer; use mx_tensor.save")
    places = (model, "hf_quantizer"), (model, CONVERSIONS), (model.config, "quantization_config")
    before = {name: vars(owner)[name] for owner, name in places if name in vars(owner)}
    model.hf_quantizer = MXQuantizer(state=state)
    try:
        yield
    finally:
        for owner, name in places:
            vars(owner).pop(name, None)
            if name in before:
                vars(owner)[name] = before[name]


def _layout_in(folder: Path) -> Layout | None:
    with contextlib.suppress(OSError, ValueError):  # A damaged checkpoint can be replaced too.
        return declared_layout(folder)
    return None


@contextlib.contextmanager
def _staged(folder: Path, variant: str | None) -> Iterator[Path]:
    if variant is not None and (layout := _layout_in(folder)) and layout is not NATIVE and weight_files(folder):
        raise ValueError(
            f"the {layout.name} checkpoint in {folder} needs its {CONFIG_FILE}, which a variant would replace; "
            "save to another folder"
        )
    with staged_folder(folder) as staged:
        yield staged
        stale = weight_files(folder, variant) - {folder / file.name for file in staged.iterdir()}
    for file in stale if variant is not None else ():
        file.unlink()
