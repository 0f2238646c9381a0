"""Writes. One that replaces whole blocks lands; `fallback` refuses the rest."""

from typing import Any

import torch

from ..numerics.formats import DENSE_DTYPES
from .convert import cast_like
from .core import MXTensor
from .table import SHORTCUTS, implements

aten = torch.ops.aten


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
        source = cast_like(target, values.to(target.device, target.dtype).expand(target.shape))
    data, scale = source._data, source._scale
    if (
        data.untyped_storage() is target._data.untyped_storage()
        or scale.untyped_storage() is target._scale.untyped_storage()
    ):
        # Otherwise torch might copy one part and refuse the other for overlapping.
        data, scale = data.clone(), scale.clone()
    op(target._data, data, non_blocking)
    op(target._scale, scale, non_blocking)
    return target


def _same_blocks(a: MXTensor, b: MXTensor) -> bool:
    if a._spec.window is not None:
        return False
    return (a.shape, a.format, a.axis, a.block_size) == (b.shape, b.format, b.axis, b.block_size)


@implements(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(op: Any, target: torch.Tensor, value: Any = 0) -> Any:
    if not isinstance(target, MXTensor):
        return NotImplemented
    value = value.dequantize() if isinstance(value, MXTensor) else value
    values = torch.empty((), dtype=target.dtype, device=target.device).fill_(value)
    return _copy_into(aten.copy_.default, target, values)


@implements(torch.Tensor.data.__set__, table=SHORTCUTS)  # type: ignore[attr-defined]
def _assign_data(target: MXTensor, source: torch.Tensor) -> None:
    """torch moves only its own metadata, which would leave the old blocks in place."""
    if not isinstance(source, MXTensor):
        if getattr(source, "dtype", None) not in DENSE_DTYPES or source.ndim != target.ndim:
            raise RuntimeError(
                f"the .data of an MXTensor takes another one, or a {target.ndim}-d float tensor to cast; "
                "for anything else, replace the parameter"
            )
        source = cast_like(target, source)
    target.data = source
    target._data, target._scale, target._spec = source._data, source._scale, source._spec


def _refuse_mx_as_plain_data(target: torch.Tensor, source: torch.Tensor) -> bool:
    """`plain.data = mx` would leave `plain` with a null pointer, and the next read would crash the process.

    This question, which torch asks first, is the only place where a subclass on the right-hand side is seen.
    """
    if isinstance(source, MXTensor) and not isinstance(target, MXTensor):
        return False
    return aten._has_compatible_shallow_copy_type.default._op_dk(
        torch.DispatchKey.CompositeImplicitAutograd, target, source
    )


# Only tensor subclasses have this key, and for all but ours the answer stays torch's own.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _refuse_mx_as_plain_data, "PythonTLSSnapshot")
