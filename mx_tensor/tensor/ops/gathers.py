"""Ops that rearrange whole blocks into a new tensor: joins and lookups. Each is the same op on each part."""

from collections.abc import Sequence
from typing import Any

import torch

from ...numerics.parts import Parts
from ...numerics.tensor_scale import common, shared_axes
from ...torch_internals import is_fake
from ..core import MXTensor
from ..geometry import meta_twin
from ..table import implements

aten = torch.ops.aten


def _is_packed(t: torch.Tensor) -> bool:
    return isinstance(t, MXTensor) and t._spec.window is None


def _rearranged(like: MXTensor, geometry: torch.Tensor, axis: int, parts: Parts) -> MXTensor:
    """With its blocks contiguous."""
    parts = parts.map(lambda part: part.movedim(axis, -1).contiguous().movedim(-1, axis))
    return MXTensor(parts, like._spec.alone._replace(axis=axis), like.dtype, geometry.shape, geometry.stride())


@implements(aten.cat.default, aten.stack.default)
def _join(op: Any, tensors: Sequence[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if not all(_is_packed(t) and (t.dtype, t.ndim) == (first.dtype, first.ndim) for t in tensors):
        return NotImplemented
    # How a tensor would round a write does not bear on its values.
    if len({(t._spec.alone._replace(rounding=""), len(t._parts)) for t in tensors}) > 1:
        return NotImplemented
    geometry, axis = op([meta_twin(t) for t in tensors], dim), first.axis
    if op is aten.stack.default:
        axis += dim % geometry.ndim <= axis
    elif dim % geometry.ndim == axis and any(t.shape[axis] % t.block_size for t in tensors[:-1]):
        return NotImplemented
    parts = first._parts.map(lambda *each: op(list(each), dim), *(t._parts for t in tensors[1:]))
    joined = joined_along_blocks(parts, axis) if dim % geometry.ndim == axis else parts
    if joined is None or not has_one_activation_scale(joined):
        if first._spec.activation is not None and is_fake(first._data):
            raise RuntimeError(
                "whether these nvfp4 weights can be joined, and so keep their activation cast, depends on the values "
                "of their scales; join them outside the compiled function"
            )
        return NotImplemented
    return _rearranged(first, geometry, axis, joined)


def joined_along_blocks(parts: Parts, axis: int) -> Parts | None:
    """From parts that were each joined along the block axis. None unless the pieces of a row agree on its floats."""
    floats = [None if is_fake(part) else common(part, axis) for part in parts.floats]
    return None if any(part is None for part in floats) else Parts(*parts.blocks, *floats)


def has_one_activation_scale(parts: Parts) -> bool:
    """For each matrix, as a matmul takes for granted."""
    if (scale := parts.activation_scale) is None or scale.numel() == 0:
        return True
    return not is_fake(scale) and common(scale.flatten(shared_axes(scale.ndim)[0]), -1) is not None


@implements(aten.index_select.default)
def _index_select(op: Any, t: MXTensor, dim: int, index: torch.Tensor) -> Any:
    if not _is_packed(t) or isinstance(index, MXTensor):
        return NotImplemented
    geometry = op(meta_twin(t), dim, meta_twin(index))
    if dim % t.ndim == t.axis:
        return NotImplemented
    return _rearranged(t, geometry, t.axis, t._parts.map(lambda part: op(part, dim, index)))


@implements(aten.index.Tensor)
def _index(op: Any, t: MXTensor, indices: Sequence[torch.Tensor | None]) -> Any:
    """`t[rows]`, for one tensor of integers."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not _is_packed(t) or len(given) != 1:
        return NotImplemented
    [(dim, index)] = given
    if dim == t.axis or index.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    geometry = op(meta_twin(t), [None] * dim + [meta_twin(index)])
    axis = t.axis + (index.ndim - 1 if dim < t.axis else 0)
    return _rearranged(t, geometry, axis, t._parts.map(lambda part: op(part, indices)))


@implements(aten.embedding.default)
def _embedding(op: Any, table: MXTensor, indices: torch.Tensor, *_: Any) -> Any:
    """Decodes only the rows that are looked up. They are a model's activations, so they come out plain."""
    if not _is_packed(table) or (table.ndim, table.axis) != (2, 1):
        return NotImplemented
    spec = table._spec._replace(axis=indices.ndim)
    shape = (*indices.shape, table.shape[1])
    return MXTensor(table._parts.map(lambda part: op(part, indices)), spec, table.dtype, shape).dequantize()
