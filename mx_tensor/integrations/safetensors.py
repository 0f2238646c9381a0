"""MXTensors in safetensors, where other libraries' ways to save and load all end.

What `save_file` is given, `load_file` gives back: MXTensors go into our layout, and the file is marked so that they are
put together again. A file without the mark, such as one from `mx_tensor.save`, reads as the tensors that it stores.
"""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable
from types import FunctionType
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

from ..checkpoint.files.shards import Headers, Stored
from ..checkpoint.layouts import native
from ..tensor.core import MXTensor
from ..workflow.layers.holders import holders_of, identity
from ..workflow.originals import after_weights_change, keep_requires_grad

_MARK = "mx_tensor.assemble"
_Tensors = dict[str, torch.Tensor]


def _replace_body(function: Any, replacement: Callable[..., Any]) -> None:
    """Makes `function` call `replacement(original, ...)`. Libraries have long since bound it to names of their own."""
    function = inspect.unwrap(function)
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__

    def forward(*args: Any, _replacement: Any, _original: Any, **kwargs: Any) -> Any:
        return _replacement(_original, *args, **kwargs)

    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_replacement": replacement, "_original": original}
    function.__wrapped__ = original


def _flattened(tensors: Any, metadata: dict[str, str] | None) -> tuple[Any, dict[str, str] | None]:
    is_copy = isinstance(metadata, dict) and _MARK in metadata
    if not isinstance(tensors, dict) or not (is_copy or any(isinstance(t, MXTensor) for t in tensors.values())):
        return tensors, metadata
    packed: _Tensors = {}
    flat, seen = dict(tensors), set()
    for name, t in tensors.items():
        if not isinstance(t, MXTensor):
            continue
        if t._spec.window is not None:
            flat[name] = t.dequantize().contiguous()
            continue
        packed[name] = t
        for part_name, part in native.flatten(name, t).items():
            if part_name != name and part_name in tensors:
                raise ValueError(f"the scales of {name} are stored as {part_name}; rename the tensor of that name")
            # safetensors refuses tensors that share memory.
            storage = part.device, part.untyped_storage().data_ptr()
            flat[part_name] = part.clone() if storage in seen else part
            seen.add(storage)

    # Metadata that was copied from another file still holds for what is passed on in parts, and for nothing else.
    theirs, ours = dict(metadata or {}), native.metadata(packed, {})
    header, earlier = json.loads(ours[native.NAME]), json.loads(theirs.pop(native.NAME, "{}"))
    theirs.pop(_MARK, None)
    header["tensors"] |= {name: e for name, e in earlier.get("tensors", {}).items() if f"{name}.scale" in tensors}
    header["ties"] = {name: to for name, to in earlier.get("ties", {}).items() if to in flat and name not in flat}
    if not header["tensors"] and not header["ties"]:
        return flat, None if metadata is None else theirs
    return flat, ours | theirs | {native.NAME: json.dumps(header), _MARK: "true"}


def _assembled(stored: _Tensors, metadata: dict[str, str], file: Any) -> _Tensors:
    headers = {
        name: Stored(file, "U8" if t.dtype == torch.uint8 else str(t.dtype), tuple(t.shape))
        for name, t in stored.items()
    }
    packed, ties = native.read(Headers(file, headers, {file: metadata}), {})
    for name, each in packed.items():
        stored[name] = each.assemble(stored[name], *map(stored.pop, each.parts[1:]))
    return stored | {name: stored[source] for name, source in ties.items()}


def _metadata_if_marked(file: Any, stored: _Tensors | None = None) -> dict[str, str] | None:
    """The names of what is `stored` can save a second look at the header."""
    if stored is not None and not any(name.endswith(".scale") for name in stored):
        return None
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata() or {}
    return metadata if _MARK in metadata else None


def _save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> Any:
    tensors, metadata = _flattened(tensors, metadata)
    return original(tensors, filename, metadata, *args, **kwargs)


def _save(original: Any, tensors: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(*_flattened(tensors, metadata), *args, **kwargs)


def _load_file(original: Any, filename: Any, *args: Any, **kwargs: Any) -> _Tensors:
    stored = original(filename, *args, **kwargs)
    metadata = _metadata_if_marked(filename, stored)
    return stored if metadata is None else _assembled(stored, metadata, filename)


def _load(original: Any, data: bytes, *args: Any, **kwargs: Any) -> _Tensors:
    stored = original(data, *args, **kwargs)
    if not any(name.endswith(".scale") for name in stored):
        return stored
    # safetensors gives no metadata from bytes. They begin with the length of a JSON header, which it has just checked.
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    return _assembled(stored, metadata, "these bytes") if _MARK in metadata else stored


def _load_model(original: Any, model: nn.Module, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if _metadata_if_marked(filename) is not None:
        _pack_like(model, safetensors.torch.load_file(filename))
    return original(model, filename, *args, **kwargs)


def _pack_like(model: nn.Module, state: _Tensors) -> None:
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
        if isinstance(old, MXTensor):
            new = new._with(new._data, new._scale, new._spec._replace(backend=old._spec.backend))
            if new._spec == old._spec:
                continue
        with torch.inference_mode(False):
            value = new.to(old.device, old.dtype, copy=True)
            parameter = nn.Parameter(value, False)
        for holder in holders:
            if not isinstance(holder.tensor, MXTensor):
                keep_requires_grad(holder)
            holder.replace(parameter, value)
    after_weights_change(model)


def set_up_safetensors() -> None:
    for replacement in (_save_file, _save, _load_file, _load, _load_model):
        _replace_body(getattr(safetensors.torch, replacement.__name__.removeprefix("_")), replacement)


def _load_for_devices(original: Any, checkpoint_file: str, device_map: Any = None, *args: Any, **kwargs: Any) -> Any:
    """For several devices accelerate would read with `safe_open`. It moves each tensor to its device later anyway."""
    if device_map and checkpoint_file.endswith(".safetensors") and _metadata_if_marked(checkpoint_file):
        if "disk" in device_map.values():
            raise ValueError("packed weights cannot be offloaded to disk; give a device_map of GPUs and the CPU")
        if len(set(device_map.values())) > 1:
            device_map = None
    return original(checkpoint_file, device_map, *args, **kwargs)


def set_up_accelerate() -> None:
    from accelerate.utils import load_state_dict

    _replace_body(load_state_dict, _load_for_devices)
