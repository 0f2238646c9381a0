"""Copies: clone, device and dtype moves, copy_, and row lookups."""

from typing import Any

import torch

from ..numerics.formats import DENSE_DTYPES
from .convert import to_mx
from .core import MXTensor
from .table import SHORTCUTS, implements

aten = torch.ops.aten


@implements(aten.clone.default, aten._to_copy.default)
def _copy(
    op: Any,
    t: MXTensor,
    *,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **placement: Any,
) -> Any:
    """A new dtype changes only what the tensor computes in: the blocks keep their bits."""
    dtype = dtype or t.dtype
    if t._spec.window is not None or dtype not in DENSE_DTYPES:
        return NotImplemented
    twin = torch.empty_strided(t.shape, t.stride(), device="meta")
    stride = torch.empty_like(twin, memory_format=memory_format or torch.preserve_format).stride()
    return MXTensor(op(t._data, **placement), op(t._scale, **placement), t._spec, dtype, t.shape, stride)


@implements(aten.empty_like.default)
def _materialise(op: Any, t: MXTensor, *, device: torch.device | None = None, **options: Any) -> Any:
    """Module.to_empty must leave a model that was quantized on the meta device quantized."""
    if not t.is_meta or device is None or t._spec.window is not None or options.get("dtype") not in (None, t.dtype):
        return NotImplemented
    return t._with(torch.empty_like(t._data, device=device), torch.empty_like(t._scale, device=device))


@implements(aten.copy_.default)
def _copy_into(op: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, MXTensor):
        return op(target, source.dequantize(), non_blocking)
    if target._spec.window is not None:
        raise RuntimeError(
            "cannot write through a view that cuts across MX blocks; dequantize the base, write to that, "
            "and copy_ it back"
        )
    if not (isinstance(source, MXTensor) and _same_blocks(source, target)):
        values = source.dequantize() if isinstance(source, MXTensor) else source
        values = values.to(target.device, target.dtype).expand(target.shape)
        source = to_mx(values, target.format, target._spec.rounding, target.axis, target.block_size)
    op(target._data, source._data, non_blocking)
    op(target._scale, source._scale, non_blocking)
    return target


def _same_blocks(a: MXTensor, b: MXTensor) -> bool:
    if a._spec.window is not None:
        return False
    return (a.shape, a.format, a.axis, a.block_size) == (b.shape, b.format, b.axis, b.block_size)


@implements(torch.Tensor.data.__set__, table=SHORTCUTS)  # type: ignore[attr-defined]
def _assign_data(target: torch.Tensor, source: torch.Tensor) -> None:
    """torch moves only its own metadata, which would leave the old blocks in place."""
    if not (isinstance(target, MXTensor) and isinstance(source, MXTensor)):
        raise RuntimeError(
            "cannot assign .data between an MXTensor and a plain tensor; use copy_, or replace the parameter"
        )
    target.data = source
    target._data, target._scale, target._spec = source._data, source._scale, source._spec


@implements(torch.Tensor.share_memory_, table=SHORTCUTS)
def _share_memory(t: MXTensor) -> MXTensor:
    t._data.share_memory_()
    t._scale.share_memory_()
    return t


@implements(torch.Tensor.is_shared, table=SHORTCUTS)
def _is_shared(t: MXTensor) -> bool:
    return t._data.is_shared() and t._scale.is_shared()


@implements(torch.Tensor.__dlpack__, torch.Tensor.apply_, torch.Tensor.map_, table=SHORTCUTS)
def _refuse_raw_access(*_: Any, **__: Any) -> None:
    """torch would follow the wrapper's null data pointer."""
    raise RuntimeError("this call needs dense memory, which an MXTensor does not have; use t.dequantize()")


@implements(aten.embedding.default)
def _embedding(op: Any, table: torch.Tensor, indices: torch.Tensor, *_: Any) -> Any:
    """Decodes only the rows that are looked up."""
    if not isinstance(table, MXTensor) or table._spec.window is not None or (table.ndim, table.axis) != (2, 1):
        return NotImplemented
    spec = table._spec._replace(axis=indices.ndim)
    shape = (*indices.shape, table.shape[1])
    return MXTensor(op(table._data, indices), op(table._scale, indices), spec, table.dtype, shape).dequantize()
