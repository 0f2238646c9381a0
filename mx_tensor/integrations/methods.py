"""Methods of other libraries' models that would take packed weights for dense. Each gets the original first."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..tensor.core import MXTensor
from ..workflow.dequantize import dequantize_
from ..workflow.weights import stored_bytes


def wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    """A method that calls `wrapper(original, ...)`."""

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


def any_packed(tensors: Iterable[Any]) -> bool:
    return any(isinstance(t, MXTensor) for t in tensors)


def has_packed(model: nn.Module) -> bool:
    return any_packed(model.parameters()) or any_packed(model.buffers())


def get_memory_footprint(original: Any, model: Any, return_buffers: bool = True) -> int:
    if not has_packed(model):
        return original(model, return_buffers)
    return sum(map(stored_bytes, (*model.parameters(), *(model.buffers() if return_buffers else ()))))


def dequantize(original: Any, model: Any, dtype: torch.dtype | None = None) -> Any:
    if not has_packed(model):
        return original(model, dtype)
    dequantize_(model)
    if getattr(model, "hf_quantizer", None) is not None:  # Another library's.
        return original(model, dtype)
    return model if dtype is None else model.to(dtype)
