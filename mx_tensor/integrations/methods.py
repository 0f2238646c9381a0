"""Methods of other libraries' models that would take packed weights for dense. Each gets the original first."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType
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


def replace_body(function: Any, replacement: Callable[..., Any]) -> None:
    """Makes `function` call `replacement(original, ...)`. Libraries have long since bound it to names of their own."""
    function = inspect.unwrap(function)
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__

    def forward(*args: Any, _replacement: Any, _original: Any, **kwargs: Any) -> Any:
        return _replacement(_original, *args, **kwargs)

    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_replacement": replacement, "_original": original}
    function.__wrapped__ = original


def wrap_family(cls: Any, decorators: dict[str, Callable[[Any], Any]]) -> None:
    """Decorates the methods of those names, of the class and of every subclass, whenever that is defined."""

    def wrap(member: Any) -> None:
        for name in decorators.keys() & vars(member).keys():
            setattr(member, name, decorators[name](vars(member)[name]))
        for subclass in member.__subclasses__():
            wrap(subclass)

    def init_subclass(subclass: Any, **options: Any) -> None:
        super(cls, subclass).__init_subclass__(**options)
        wrap(subclass)

    wrap(cls)
    cls.__init_subclass__ = classmethod(init_subclass)


def any_packed(tensors: Iterable[Any]) -> bool:
    return any(isinstance(t, MXTensor) for t in tensors)


def has_packed(model: nn.Module) -> bool:
    return any_packed(model.parameters()) or any_packed(model.buffers())


def get_memory_footprint(original: Any, model: Any, return_buffers: bool = True) -> int:
    if not has_packed(model):
        return original(model, return_buffers)
    return sum(map(stored_bytes, (*model.parameters(), *(model.buffers() if return_buffers else ()))))


def dequantize(original: Any, model: Any, dtype: torch.dtype | None = None) -> Any:
    arguments = () if dtype is None else (dtype,)  # diffusers' takes none.
    if not has_packed(model):
        return original(model, *arguments)
    dequantize_(model)
    if getattr(model, "hf_quantizer", None) is not None:  # Another library's.
        return original(model, *arguments)
    return model if dtype is None else model.to(dtype)
