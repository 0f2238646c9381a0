"""Keeps a tensor packed while FSDP2 or DTensor cuts it into shards, pads them and joins them.

Both make a shard by writing into `new_zeros` or `empty_like`, which for anyone else are plain, and neither has a hook
there. A plain shard would be four times the size and drop the activation cast, with no error. So the methods that do
this are wrapped, to say when they run.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from ...torch_internals import SHARDING_METHODS
from ..core import MXTensor
from ..table import ATEN_HANDLERS, Handler
from . import copies, fallback, views  # noqa: F401  (Their handlers must be in the table before these wrap them.)

aten = torch.ops.aten


class _Thread(threading.local):
    is_sharding = False


_thread = _Thread()
_moved: list[str] = []
"""The methods that this torch does not have where we look for them."""


def _marked_as_sharding(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def marked(*args: Any, **kwargs: Any) -> Any:
        # Dynamo only records ops. They reach the handlers later.
        if torch.compiler.is_dynamo_compiling() or _thread.is_sharding:
            return method(*args, **kwargs)
        try:
            _thread.is_sharding = True
            return method(*args, **kwargs)
        finally:
            _thread.is_sharding = False

    return marked


def mark_methods(module: ModuleType) -> None:
    for class_name, names in SHARDING_METHODS[module.__name__].items():
        owner = getattr(module, class_name, None)
        for name in names:
            method = inspect.getattr_static(owner, name, None)
            if isinstance(method, classmethod):
                setattr(owner, name, classmethod(_marked_as_sharding(method.__func__)))
            elif inspect.isfunction(method):
                setattr(owner, name, _marked_as_sharding(method))
            else:
                _moved.append(f"{class_name}.{name}")


def _torch_is_sharding() -> bool:
    if _moved and torch.distributed.is_initialized():
        warnings.warn(
            f"torch {torch.__version__} has no {_moved[0]}, so sharding may leave packed weights dense and without "
            "their activation cast; upgrade mx_tensor, or install an earlier torch",
            stacklevel=1,
        )
    return _thread.is_sharding


def while_sharding(*ops: Any) -> Callable[[Handler], Handler]:
    """Like `implements`, for calls from torch's sharding code. Other calls, and those it declines, go on as before."""

    def either(handler: Callable[..., Any], usual: Callable[..., Any] | None) -> Callable[..., Any]:
        def choose(op: Any, *args: Any, **kwargs: Any) -> Any:
            result = handler(op, *args, **kwargs) if _torch_is_sharding() else NotImplemented
            return usual(op, *args, **kwargs) if result is NotImplemented and usual else result

        return choose

    def register(handler: Handler) -> Handler:
        ATEN_HANDLERS.update({op: either(handler, ATEN_HANDLERS.get(op)) for op in ops})
        return handler

    return register


@while_sharding(aten.split.Tensor)
def _split_whole_blocks(op: Any, t: MXTensor, size: int, dim: int = 0) -> Any:
    if (window := t._spec.window) is not None:
        if dim != 0 or window.base_shape != (len(t) // size, size, *t.shape[1:]):
            return NotImplemented
        # What an all-gather has joined.
        spec = t._spec._replace(axis=t._spec.axis - 1, window=None)
        return [MXTensor(parts, spec, t.dtype, window.base_shape[1:]) for parts in zip(*t._parts, strict=True)]
    # Every rank splits the whole tensor, before any of them communicates, so all raise or none does.
    if dim % t.ndim == t.axis and size < t.shape[dim] and size % t._spec.grain:
        unit, field = ("blocks", "block_size") if t._spec.grain == t.block_size else ("rotated groups", "hadamard")
        raise ValueError(
            f"cannot shard {t.format} of shape {tuple(t.shape)} into pieces of {size} along axis {t.axis}: that would "
            f"cut its {unit} of {t._spec.grain}. Use a number of ranks or a {field} that keeps {unit} whole, shard "
            "the other axis, or leave this layer unsharded"
        )
    return NotImplemented


@while_sharding(aten.new_zeros.default, aten.empty_like.default)
def _packed_zeros(op: Any, t: MXTensor, shape: Sequence[int] | None = None, **options: Any) -> Any:
    shape = t.shape if shape is None else shape
    if t._spec.window is not None or len(shape) != t.ndim or options.get("dtype") not in (None, t.dtype):
        return NotImplemented
    return t._zeros(shape, t.dtype, options.get("device") or t.device)


@while_sharding(aten.constant_pad_nd.default)
def _pad(op: Any, t: MXTensor, pad: Sequence[int], value: float = 0) -> Any:
    if t._spec.window is not None or value != 0 or any(pad[::2]):
        return NotImplemented
    padded = t._zeros(op(torch.empty(t.shape, device="meta"), pad).shape, t.dtype, t.device)
    for target, part in zip(padded._parts, t._parts, strict=True):
        target[tuple(slice(size) for size in part.shape)] = part
    return padded


@while_sharding(aten.slice.Tensor)
def _drop_padding(op: Any, t: MXTensor, dim: int = 0, start: int = 0, end: int | None = None, step: int = 1) -> Any:
    """What is cut from the last block is the zeros that `_pad` added, so it becomes a short block, not a lazy view.

    Nor does padding have a claim on the tensor scale.
    """
    if t._spec.window is not None or dim % t.ndim != t.axis or start or step != 1 or end is None:
        return NotImplemented
    if not 0 < end < t.shape[dim] or end % (t.hadamard or 1) or (end % t.block_size == 0 and t._tensor_scale is None):
        return NotImplemented
    parts = t._parts.map(lambda part, stored: op(part, dim, 0, stored), t._stored_lengths(end))
    return views.view_on(op, t, parts, op(torch.empty_strided(t.shape, t.stride(), device="meta"), dim, 0, end))
