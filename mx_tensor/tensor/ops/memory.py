"""Calls about memory, which go to the packed parts. The tensor that wraps them has none."""

from typing import Any

import torch

from ...torch_internals import PIN_MEMORY
from ..core import MXTensor
from ..table import SHORTCUTS, implements

aten = torch.ops.aten


@implements(PIN_MEMORY.default)
def _pin(op: Any, t: MXTensor, *args: Any, **kwargs: Any) -> Any:
    if t._spec.window is not None:
        return NotImplemented
    return t._map(lambda part: op(part, *args, **kwargs))


@implements(aten.is_pinned.default)
def _is_pinned(op: Any, t: MXTensor, *args: Any, **kwargs: Any) -> bool:
    return all(op(part, *args, **kwargs) for part in t._parts)


@implements(aten.record_stream.default)
def _record_stream(op: Any, t: MXTensor, stream: Any) -> None:
    for part in t._parts:
        op(part, stream)


@implements(aten.is_set_to.default)
def _is_set_to(op: Any, a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (isinstance(a, MXTensor) and isinstance(b, MXTensor)):
        return False
    same_view = (a.shape, a.stride(), a._spec.window) == (b.shape, b.stride(), b._spec.window)
    return same_view and all(map(op, a._parts, b._parts))


@implements(torch.Tensor.data_ptr, table=SHORTCUTS)
def _data_ptr(t: MXTensor) -> int:
    """The address of the packed elements. Libraries find tied weights by it, and would take all of ours for one."""
    window = t._spec.window
    return t._data.data_ptr() + (0 if window is None else window.offset * t.format.bits // 8)


@implements(torch.Tensor.untyped_storage, table=SHORTCUTS)
def _untyped_storage(t: MXTensor) -> torch.UntypedStorage:
    """Libraries find tied weights by the address of this too. It still has no data, and torch cannot read it."""
    storage = t.untyped_storage()
    if type(t._data) is not torch.Tensor:  # Parts that are being traced have no address.
        return storage
    # Parts that were cut from one buffer make separate tensors, unlike views of one MXTensor.
    address = t._data.untyped_storage().data_ptr() if t.storage_offset() else _data_ptr(t)
    vars(storage)["data_ptr"] = lambda: address
    return storage


@implements(torch.Tensor.storage, table=SHORTCUTS)
def _typed_storage(t: MXTensor) -> Any:
    _untyped_storage(t)
    return NotImplemented


@implements(torch.Tensor.share_memory_, table=SHORTCUTS)
def _share_memory(t: MXTensor) -> MXTensor:
    t._parts.map(torch.Tensor.share_memory_)
    return t


@implements(torch.Tensor.is_shared, table=SHORTCUTS)
def _is_shared(t: MXTensor) -> bool:
    return all(part.is_shared() for part in t._parts)


@implements(torch.Tensor.__dlpack__, torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_, table=SHORTCUTS)
def _refuse_raw_access(*_: Any, **__: Any) -> None:
    raise RuntimeError("this call needs dense memory, which an MXTensor does not have; use t.dequantize()")
