"""Every private name of diffusers that we use."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from ..methods import wrapped


def stored_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """A checkpoint's names by those of the model. Attention had other ones in early checkpoints."""
    stored = {name: name for name in names}
    model._fix_state_dict_keys_on_load(stored)
    return stored


def wrap_offload_to_disk(group_offloading: ModuleType, write: Callable[..., None], check: Callable[..., None]) -> None:
    group = group_offloading.ModuleGroup
    group._offload_to_disk = wrapped(group._offload_to_disk, write)
    if hasattr(group, "_check_disk_offload_wrapper_tensors"):  # From 0.44 on.
        group._check_disk_offload_wrapper_tensors = wrapped(group._check_disk_offload_wrapper_tensors, check)
