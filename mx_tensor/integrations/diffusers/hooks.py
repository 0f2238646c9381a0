"""diffusers' hooks that save memory, where they would take a packed weight for a plain one."""

import copy
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...tensor.core import MXTensor
from ...torch_internals import parameters_of
from ..methods import any_packed, has_packed, replace_body
from .internals import wrap_offload_to_disk


def _cast_layerwise(
    library: Any, original: Any, module: nn.Module, storage_dtype: Any, compute_dtype: Any, non_blocking: bool
) -> None:
    """A packed layer is stored in 8 bits or fewer already, so only the others get the hook."""
    if not has_packed(module):
        original(module, storage_dtype, compute_dtype, non_blocking)
    elif any_packed(parameters_of(module).values()):
        module.to(compute_dtype)
    else:
        library.apply_layerwise_casting(module, storage_dtype, compute_dtype, (), non_blocking=non_blocking)


def set_up_layerwise_casting(library: ModuleType) -> None:
    replace_body(library.apply_layerwise_casting_hook, functools.partial(_cast_layerwise, library))


class _PackedPlaceholders(torch.overrides.TorchFunctionMode):
    """A weight on disk leaves an `empty_like` in its place. A plain one would be cast, and so take memory and time."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.empty_like and isinstance(args[0], MXTensor):
            return args[0]._map(functools.partial(func, **(kwargs or {})))
        return func(*args, **(kwargs or {}))


def _offload_to_disk(original: Any, group: Any) -> None:
    if not any_packed(group.tensor_to_key):
        return original(group)
    with _PackedPlaceholders():
        return original(group)


def _check_for_disk(original: Any, group: Any) -> None:
    """diffusers refuses every wrapper subclass, as one that safetensors cannot store. It does store ours."""
    others = copy.copy(group)
    others.tensor_to_key = {t: key for t, key in group.tensor_to_key.items() if not isinstance(t, MXTensor)}
    original(others)


def set_up_group_offloading(library: ModuleType) -> None:
    wrap_offload_to_disk(library, _offload_to_disk, _check_for_disk)
