"""All that a CUDA graph of a model's decoding step takes for granted."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ....tensor.core import MXTensor
from ....torch_internals import buffers_of, parameters_of, without_subclass_functions
from .families import FAMILIES, decoder_of, windows_of

_CONTAINERS = (dict, list, set, tuple)
_VALUES = {bool, int, float, str, type(None)}
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


class Fingerprint(NamedTuple):
    key: tuple[Any, ...]
    """Equal for two states of a model if one graph serves both. Values that are written in place do not count."""
    storages: list[torch.UntypedStorage]
    """What the graph reads. Whoever replays it holds these, in case a weight is replaced meanwhile."""


def modules_of(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """Those that a decoding step runs."""
    yield from decoder_of(model).named_modules(prefix=FAMILIES[type(model).__name__].decoder)
    yield from model.lm_head.named_modules(prefix="lm_head")


def tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [t for t in (*parameters_of(module).values(), *buffers_of(module).values()) if t is not None]


def fingerprint_of(model: Any) -> Fingerprint:
    config = decoder_of(model).config
    key: list[Any] = [*windows_of(model), getattr(config, "final_logit_softcapping", None)]
    key.append(torch.backends.cuda.matmul.fp32_precision)
    storages = []
    # Every call of generate pays for this, and a packed weight's dtype would go through its __torch_function__.
    with without_subclass_functions():
        for _, module in modules_of(model):
            key.append(type(module))
            key += [_frozen(value) for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]
            for t in tensors_of(module):
                spec, parts = (t._spec, t._parts) if isinstance(t, MXTensor) else (None, (t,))
                key += spec, t.dtype
                for part in parts:
                    key += part.data_ptr(), part.shape, part.stride()
                    storages.append(part.untyped_storage())
    return Fingerprint(tuple(key), storages)


def _frozen(value: Any) -> Any:
    """A setting, such as an epsilon or the scaling of each adapter."""
    if type(value) in _VALUES:
        return value
    if isinstance(value, _CONTAINERS):
        return tuple(map(_frozen, value.items() if isinstance(value, dict) else value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else type(value)
