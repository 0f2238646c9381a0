"""MXTensors in safetensors, where other libraries' ways to save and load all end.

What `save_file` is given, `load_file` gives back: MXTensors go into our layout, and the file is marked so that they are
put together again. A file without the mark, such as one from `mx_tensor.save`, reads as the tensors that it stores.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

from ..checkpoint.files.shards import Headers, Stored
from ..checkpoint.layouts import NATIVE, native
from ..checkpoint.layouts.layout import Tensors
from ..checkpoint.modules import is_lazy_view, placed, put
from ..checkpoint.writing import flattened, unshared
from ..tensor.core import MXTensor
from ..workflow.layers.holders import holders_of, identity
from ..workflow.originals import after_weights_change
from .methods import any_packed, replace_body
from .on_load import refuse_disk

_MARK = "mx_tensor.assemble"
_DTYPE_NAMES = {torch.uint8: "U8", torch.float32: "F32"}


def _marked_metadata(tensors: Tensors, ties: dict[str, str] | None) -> dict[str, str]:
    metadata = native.metadata(tensors, ties)
    return metadata and metadata | {_MARK: "true"}


FOR_LOAD_FILE = NATIVE._replace(metadata=_marked_metadata)
"""Our layout, for files that a library will read with `load_file`."""


def _flattened(tensors: Any, metadata: dict[str, str] | None) -> tuple[Any, dict[str, str] | None]:
    is_copy = isinstance(metadata, dict) and _MARK in metadata
    if not isinstance(tensors, dict) or not (is_copy or any_packed(tensors.values())):
        return tensors, metadata
    tensors = {name: t.dequantize().contiguous() if is_lazy_view(t) else t for name, t in tensors.items()}
    packed: Tensors = {name: t for name, t in tensors.items() if isinstance(t, MXTensor)}
    if clash := [(name, part) for name in packed for part in native.part_names(name)[1:] if part in tensors]:
        raise ValueError(f"the scales of {clash[0][0]} are stored as {clash[0][1]}; rename the tensor of that name")
    flat = tensors | unshared(flattened(packed, NATIVE))

    # Metadata that was copied from another file still holds for what is passed on in parts, and for nothing else.
    theirs, ours = dict(metadata or {}), native.metadata(packed, {})
    header, earlier = json.loads(ours[native.NAME]), json.loads(theirs.pop(native.NAME, "{}"))
    theirs.pop(_MARK, None)
    header["tensors"] |= {name: e for name, e in earlier.get("tensors", {}).items() if f"{name}.scale" in tensors}
    header["ties"] = {name: to for name, to in earlier.get("ties", {}).items() if to in flat and name not in flat}
    header["version"] = native.version_of(header["tensors"])
    if not header["tensors"] and not header["ties"]:
        return flat, None if metadata is None else theirs
    return flat, ours | theirs | {native.NAME: json.dumps(header), _MARK: "true"}


def assembled(stored: Tensors, file: Any, read_metadata: Callable[[], dict[str, str]]) -> Tensors:
    """With the parts of a marked file put together."""
    # The names can save a second look at the header.
    if not any(name.endswith(".scale") for name in stored) or _MARK not in (metadata := read_metadata()):
        return stored
    headers = {
        name: Stored(file, _DTYPE_NAMES.get(t.dtype, str(t.dtype)), tuple(t.shape)) for name, t in stored.items()
    }
    packed, ties = native.read(Headers(file, headers, {file: metadata}), {})
    for name, each in packed.items():
        stored[name] = each.assemble(stored[name], *map(stored.pop, each.parts[1:]))
    return stored | {name: stored[source] for name, source in ties.items()}


def _metadata_of(file: Any) -> dict[str, str]:
    with safe_open(file, "pt") as opened:
        return opened.metadata() or {}


def _save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> Any:
    tensors, metadata = _flattened(tensors, metadata)
    return original(tensors, filename, metadata, *args, **kwargs)


def _save(original: Any, tensors: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(*_flattened(tensors, metadata), *args, **kwargs)


def _load_file(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Tensors:
    return assembled(original(filename, *args, **kwargs), filename, lambda: _metadata_of(filename))


def _load(original: Any, data: bytes, *args: Any, **kwargs: Any) -> Tensors:
    def metadata() -> dict[str, str]:
        """safetensors gives none from bytes. They begin with the length of a JSON header, which it has checked."""
        return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}

    return assembled(original(data, *args, **kwargs), "these bytes", metadata)


def _load_model(original: Any, model: nn.Module, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if _MARK in _metadata_of(filename):
        _pack_like(model, safetensors.torch.load_file(filename))
    return original(model, filename, *args, **kwargs)


def _pack_like(model: nn.Module, state: Tensors) -> None:
    """Copying would lose the format, and with it the cast of activations, in a model that was only just built."""
    groups = defaultdict(list)
    for holder in holders_of(model, remove_duplicate=False):
        groups[identity(holder.tensor)].append(holder)
    for holders in groups.values():
        old = holders[0].tensor
        new = next((state[holder.full_name] for holder in holders if holder.full_name in state), None)
        is_ordinary = type(old) in (torch.Tensor, nn.Parameter, MXTensor) and not old.is_meta
        if not (isinstance(new, MXTensor) and is_ordinary and old.is_floating_point() and new.shape == old.shape):
            continue
        with torch.inference_mode(False):
            value = placed(new, old, old.device)
            if not isinstance(old, MXTensor) or (value._spec, len(value._parts)) != (old._spec, len(old._parts)):
                put(value.clone(), holders, is_tied_alike=False)
    after_weights_change(model)


def set_up(library: ModuleType) -> None:
    for replacement in (_save_file, _save, _load_file, _load, _load_model):
        replace_body(getattr(library, replacement.__name__.removeprefix("_")), replacement)


def _load_for_devices(original: Any, checkpoint_file: str, device_map: Any = None, *args: Any, **kwargs: Any) -> Any:
    """For several devices accelerate would read with `safe_open`. It moves each tensor to its device later anyway."""
    if device_map and checkpoint_file.endswith(".safetensors") and _MARK in _metadata_of(checkpoint_file):
        refuse_disk(device_map.values())
        if len(set(device_map.values())) > 1:
            device_map = None
    return original(checkpoint_file, device_map, *args, **kwargs)


def set_up_accelerate(accelerate: ModuleType) -> None:
    replace_body(accelerate.utils.load_state_dict, _load_for_devices)
