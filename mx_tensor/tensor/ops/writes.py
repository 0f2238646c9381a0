"""Writes. One that replaces whole blocks lands; `fallback` refuses the rest."""

import functools
import warnings
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...backends import ops
from ...numerics.formats import DENSE_DTYPES
from ...numerics.parts import Parts
from ...numerics.tensor_scale import multiplier
from ...torch_internals import CAN_SHALLOW_COPY, call_composite, is_fake
from ..convert import cast_like
from ..core import MXTensor
from ..table import SHORTCUTS, implements

aten = torch.ops.aten


@implements(aten.copy_.default)
def _copy_into(op: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, MXTensor):
        if isinstance(target, torch.nn.Parameter) and isinstance(source, MXTensor) and source._spec.activation:
            warnings.warn(
                "a packed weight was copied into a plain one, whose layer will not cast its activations; "
                "to keep it packed, use load_state_dict(assign=True) or mx_tensor.load",
                stacklevel=1,
            )
        return op(target, source.dequantize(), non_blocking)
    if target._spec.window is not None:
        raise RuntimeError(
            "cannot write through a view that cuts across MX blocks; dequantize the base, write to that, "
            "and copy_ it back"
        )
    if target._spec.shares_tensor_scale and is_fake(target._data):
        raise RuntimeError("a write to some columns of an nvfp4 tensor cannot be compiled; do it outside the graph")
    if not (isinstance(source, MXTensor) and _same_blocks(source, target)):
        values = source.dequantize() if isinstance(source, MXTensor) else source
        values = _in_dtype(values.to(target.device), target.dtype).expand(target.shape)
        source = cast_like(target, values, _shared_tensor_scale(target, values))
    if len(source._parts) != len(target._parts) and target._spec.activation == source._spec.activation:
        warnings.warn(
            "only one of these two weights has a calibrated activation scale, and the target of a copy stays as it is "
            "in that; to take the source's way, use load_state_dict(assign=True) or mx_tensor.load",
            stacklevel=1,
        )
    is_shared = target._spec.shares_tensor_scale
    if is_shared and not target.is_meta and not torch.equal(source._parts[2].to(target.device), target._parts[2]):
        raise RuntimeError(
            "these blocks have another tensor scale than the one that this view shares with the rest of its rows; "
            "copy whole rows, or copy source.dequantize() to round the values again"
        )
    count = 2 if is_shared else min(len(source._parts), len(target._parts))
    parts, old_parts = (Parts(*t._parts[:count]) for t in (source, target))
    if any(a.untyped_storage() is b.untyped_storage() for a, b in zip(parts, old_parts, strict=True)):
        # Otherwise torch might copy one part and refuse another for overlapping.
        parts = parts.map(torch.clone)
    old_parts.map(lambda old, new: op(old, new, non_blocking), parts)
    return target


def _shared_tensor_scale(target: MXTensor, values: torch.Tensor) -> torch.Tensor | None:
    """The one that `values` must be cast with, if any."""
    if not target._spec.shares_tensor_scale:
        return None
    kept = target._parts[2]
    needed = ops.row_scales(values.movedim(target.axis, -1), target._spec.tagged_format)
    # Values that were dequantized to bfloat16 may have been rounded up.
    if not kept.is_meta and bool((needed.movedim(-1, target.axis) > multiplier(kept) * (1 + 2**-7)).any()):
        raise RuntimeError(
            "these values are too large for the tensor scale that this view shares with the rest of its rows; "
            "dequantize the base, write to that, and copy_ it back"
        )
    return kept


def _in_dtype(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Finite values saturate, since one that overflowed would make its whole block NaN."""
    narrow, limit = values.to(dtype), torch.finfo(dtype).max
    if values.dtype not in DENSE_DTYPES or torch.finfo(values.dtype).max <= limit:
        return narrow
    return torch.where(values.isinf(), narrow, narrow.clamp(-limit, limit))


def _same_blocks(a: MXTensor, b: MXTensor) -> bool:
    if a._spec.window is not None:
        return False
    return all(getattr(a, name) == getattr(b, name) for name in ("shape", "format", "axis", "block_size", "hadamard"))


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
    target._hold(source._parts, source._spec)


@implements(torch.Tensor.requires_grad_, table=SHORTCUTS)
def _ask_for_gradient(t: MXTensor, requires_grad: bool = True) -> Any:
    """Loaders, as `load_state_dict(assign=True)`, hand on the flag of the plain weight. They do so under no_grad."""
    if requires_grad and not torch.is_grad_enabled():
        return t
    return _set_requires_grad(t, requires_grad)


@implements(torch.Tensor.requires_grad.__set__, table=SHORTCUTS)  # type: ignore[attr-defined]
def _set_requires_grad(t: MXTensor, requires_grad: bool) -> Any:
    if requires_grad:
        _watch_optimizers()
    return NotImplemented


@functools.cache
def _watch_optimizers() -> None:
    """Only a process in which an MXTensor can get a gradient pays for this."""
    register_optimizer_step_pre_hook(_refuse_step)


def _refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Otherwise it would stop at the first packed weight, with some of the others changed."""
    if any(isinstance(p, MXTensor) and p.grad is not None for g in optimizer.param_groups for p in g["params"]):
        raise RuntimeError(
            "an optimizer cannot change packed weights, since rounding would erase its steps; freeze them with "
            "requires_grad_(False) and add LoRA, or call dequantize_ and then train with an MXQATConfig"
        )


def _refuse_mx_as_plain_data(target: torch.Tensor, source: torch.Tensor) -> bool:
    """`plain.data = mx` would leave `plain` with a null pointer, and the next read would crash the process.

    This question, which torch asks first, is the only place where a subclass on the right-hand side is seen.
    """
    if isinstance(source, MXTensor) and not isinstance(target, MXTensor):
        return False
    return call_composite(CAN_SHALLOW_COPY.default, target, source)


# Only tensor subclasses have this key, and for all but ours the answer stays torch's own.
_library = torch.library.Library("aten", "IMPL")
_library.impl(CAN_SHALLOW_COPY.default, _refuse_mx_as_plain_data, "PythonTLSSnapshot")
