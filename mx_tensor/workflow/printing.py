"""The formats of a module's packed weights, in what `print(model)` shows."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..tensor.core import MXTensor
from ..torch_internals import buffers_of, local_part, parameters_of


class ExtraRepr:
    """Stands in for one module's `extra_repr`, so that its class stays as it is. Pickled models name it.

    It reads the weights each time, since they may be replaced behind our back, as when an adapter is merged.
    """

    def __init__(self, module: nn.Module | None) -> None:
        # A cycle would keep a deleted model's memory until the next garbage collection.
        self._module: Callable[[], Any] = (lambda: None) if module is None else weakref.ref(module)

    def __call__(self) -> str:
        module = self._module()
        if module is None:  # Only a shallow copy of it is left.
            return ""
        return ", ".join(filter(None, [type(module).extra_repr(module), formats_of(module)]))

    def __reduce__(self) -> tuple[Any, ...]:
        return ExtraRepr, (self._module(),)


def formats_of(module: nn.Module) -> str:
    """Of its own tensors. Empty if none is packed."""
    packed = _packed_in(module)
    formats = [f"{name}={t.format}" for name, t in packed.items()]
    formats += [f"block_size={t.block_size}" for t in packed.values() if t.block_size != t.format.scale_type.block_size]
    formats += [f"hadamard={t.hadamard}" for t in packed.values() if t.hadamard]
    # A lookup has no input to cast.
    if not isinstance(module, nn.Embedding):
        formats += [f"activation={t._spec.activation}" for t in packed.values() if t._spec.activation]
    return ", ".join(dict.fromkeys(formats))


def _packed_in(module: nn.Module) -> dict[str, MXTensor]:
    tensors = (*parameters_of(module).items(), *buffers_of(module).items())
    return {name: part for name, t in tensors if t is not None and isinstance(part := local_part(t), MXTensor)}


def update_printing(model: nn.Module) -> None:
    """An `extra_repr` that another library has put on a module is left there."""
    for module in model.modules():
        if isinstance(vars(module).get("extra_repr"), ExtraRepr):
            del vars(module)["extra_repr"]
        if not isinstance(module, torch.jit.ScriptModule) and _packed_in(module):
            vars(module).setdefault("extra_repr", ExtraRepr(module))
