"""The two steps of transformers' `from_pretrained` that read and then complete a model. Each gets the original first.

Its registry of quantizers is not enough. A quantizer sees a tensor only after it has been joined with others, never
learns what was missing, and is not called at all unless the config names it. A load that has nothing to do with us
goes straight through.
"""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...checkpoint.files.shards import CONFIG_FILE, read_json
from ...checkpoint.layouts import LAYOUTS, native
from ...checkpoint.reading import Checkpoint
from ...common.messages import listed
from ...tensor.core import MXTensor
from ...workflow.layers.holders import holders_of
from ...workflow.originals import after_weights_change
from ..on_load import refuse_disk
from .fit import check_fit
from .names import model_names
from .quantizer import MXQuantizer, checkpoint_of, folder_of
from .stacking import Stack, read, sources_for

_CHECK = "_mx_tensor_check"
"""What `load` leaves for `finish`, on transformers' record of the load."""


@dataclasses.dataclass
class _Unread:
    """Stands for a safetensors slice, so that a tensor is read only when its turn comes."""

    checkpoint: Checkpoint
    source: str | Stack

    def get_shape(self) -> list[int]:
        return list(self.source.shape if isinstance(self.source, Stack) else self.checkpoint.shape(self.source))

    def __getitem__(self, index: Any) -> torch.Tensor:
        # transformers rounds it to the model's dtype.
        return read(self.checkpoint, self.source, torch.float32)[index]


def are_ours(files: Iterable[str | os.PathLike[str]], dense: Any = None) -> bool:
    """Whether any is in our layout, or has MX scales of another layout that the model `dense` would drop.

    A damaged one is left for its reader to report.
    """
    for file in files:
        if Path(file).suffix == ".safetensors":
            with contextlib.suppress(OSError, SafetensorError), safe_open(file, "pt") as opened:
                if native.NAME in (opened.metadata() or {}) or (dense is not None and _drops_scales(dense, opened)):
                    return True
    return False


def _drops_scales(model: Any, opened: Any) -> bool:
    stored, suffixes = opened.keys(), tuple(suffix for layout in LAYOUTS for suffix in layout.scale_suffixes)
    names = (name for name in stored if name.endswith(suffixes))
    leaves = {name.rpartition(".")[2] for name in names if opened.get_slice(name).get_dtype() in ("U8", "F8_E4M3")}
    return bool(leaves) and leaves.isdisjoint(name.rpartition(".")[2] for name in model.state_dict())


def load(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers renames, joins and moves MXTensors as it would plain ones, and they stay packed."""
    quantizer = load_config.hf_quantizer
    checkpoint = quantizer.checkpoint if isinstance(quantizer, MXQuantizer) else None
    if checkpoint is None and state_dict is None and are_ours(checkpoint_files or (), None if quantizer else model):
        checkpoint = checkpoint_of(model, checkpoint_files)
    packed = [name for name, t in (state_dict or {}).items() if isinstance(t, MXTensor)]
    if checkpoint is not None and checkpoint.packed:
        packed = list(checkpoint.packed)
        state_dict = {name: _Unread(checkpoint, source) for name, source in sources_for(model, checkpoint).items()}
    if not packed and not isinstance(quantizer, MXQuantizer):
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    where = str(load_config.pretrained_model_name_or_path or "the state dict")
    if quantizer is None:
        load_config = dataclasses.replace(load_config, hf_quantizer=MXQuantizer())
    elif not isinstance(quantizer, MXQuantizer):
        raise ValueError(f"{where} is already quantized by mx_tensor; leave quantization_config out")
    if isinstance(load_config.device_map, Mapping):
        refuse_disk(load_config.device_map.values())
    before = [(holder, holder.tensor) for holder in holders_of(model, remove_duplicate=False)]
    result = original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    info = result[0]
    for holder, old in before:
        # transformers leaves this check to the quantizer.
        if holder.tensor.shape != old.shape:
            info.mismatched_keys.add((holder.full_name, holder.tensor.shape, old.shape))
            holder.replace(old, old)
        elif isinstance(holder.tensor, MXTensor):
            holder.tensor.requires_grad_(False)
    if info.mismatched_keys and not load_config.ignore_mismatched_sizes:
        raise ValueError(
            f"in {where}, the shape of {listed({name for name, *_ in info.mismatched_keys})} does not fit the config; "
            "correct that, or fetch it again. To start a new head, give ignore_mismatched_sizes=True"
        )
    _warn_of_unpacked(model, packed, info.missing_keys)
    saved = _saved_architectures(model, checkpoint_files)
    vars(info)[_CHECK] = functools.partial(check_fit, where=where, architectures=saved, packed=packed)
    return result


def _warn_of_unpacked(model: Any, packed: list[str], missing: Container[str]) -> None:
    """Tensors that transformers joins stay packed only if they are all alike."""
    targets = {found.name for found in model_names(model, packed).values() if found.is_reshaped}
    state = model.state_dict(keep_vars=True)
    if dense := [name for name in targets & state.keys() if not (isinstance(state[name], MXTensor) or name in missing)]:
        warnings.warn(
            f"kept {listed(dense)} dense, with activations in high precision: transformers joins tensors of "
            "different formats or activation scales there, or cuts across their blocks",
            stacklevel=2,
        )


def _saved_architectures(model: Any, files: Sequence[str] | None) -> Any:
    """The model's config may be the caller's own."""
    if files and (config := folder_of(model, Path(files[0])) / CONFIG_FILE).is_file():
        return read_json(config).get("architectures")
    return model.config.architectures


def finish(original: Any, model: Any, load_config: Any, loading_info: Any, *args: Any, **kwargs: Any) -> Any:
    """Only once weights are tied is it known which are missing."""
    check = vars(loading_info).pop(_CHECK, None)
    info = original(model, load_config, loading_info, *args, **kwargs)
    if check is not None:
        check(model, info.missing_keys, info.unexpected_keys)
        if load_config.hf_quantizer is not None:
            load_config.hf_quantizer.new_names = info.missing_keys | {name for name, *_ in info.mismatched_keys}
        after_weights_change(model)
    return info
