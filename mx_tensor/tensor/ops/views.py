"""Views. One that keeps blocks and rotated groups whole is the same view of each part; any other is a window."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...numerics.parts import Parts
from ...torch_internals import UNSAFE_VIEW, return_and_correct_aliasing
from ..core import MXTensor
from ..geometry import extent
from ..spec import Spec, Window
from ..table import implements

aten = torch.ops.aten

Placed = tuple[Parts, int]
"""With their block axis."""

# op -> rule(op, tensor, shape of the view, *args), which gives None if the view cuts across blocks.
_WHOLE_BLOCK_RULES: dict[Any, Callable[..., Placed | None]] = {}


def view(op: Any, t: MXTensor, *args: Any, **kwargs: Any) -> Any:
    """Any op that returns views of `t`. torch works out their geometry, and checks the arguments, on a meta twin."""
    twin = torch.empty(t.storage_offset() + extent(t), dtype=t.dtype, device="meta")
    geometry = op(twin.as_strided(t.shape, t.stride(), t.storage_offset()), *args, **kwargs)
    if not isinstance(geometry, torch.Tensor):
        return return_and_correct_aliasing(op, (t, *args), kwargs, [_window(t, piece) for piece in geometry])
    if geometry.is_neg():
        return -t.dequantize()
    if geometry.dtype != t.dtype:
        raise RuntimeError(f"an MXTensor has no {t.dtype} bits to view as {geometry.dtype}; use .qdata or .to(dtype)")
    rule = _WHOLE_BLOCK_RULES.get(op) if t._spec.window is None else None
    placed = rule and rule(op, t, geometry.shape, *args, **kwargs)
    if placed is None or _mixes_activation_scales(t._activation_scale, placed[0].activation_scale):
        return return_and_correct_aliasing(op, (t, *args), kwargs, _window(t, geometry))
    parts, axis = placed
    is_cut = parts.tensor_scale is not None and geometry.shape[axis] != t.shape[t.axis]
    spec = t._spec._replace(axis=axis, shares_tensor_scale=t._spec.shares_tensor_scale or is_cut)
    result = _wrap(t, parts, spec, geometry)
    return return_and_correct_aliasing(op, (t, *args), kwargs, result)


def _mixes_activation_scales(before: torch.Tensor | None, after: torch.Tensor | None) -> bool:
    """Whether a matrix of the view has rows of several of a stack's. A matmul takes one scale for all its rows."""

    def reach(scale: torch.Tensor) -> int:
        return extent(scale[:1] if scale.ndim == 3 else scale)

    return before is not None and after is not None and reach(after) > reach(before)


def view_on(op: Any, t: MXTensor, parts: Parts, geometry: torch.Tensor) -> MXTensor:
    """A view of `t` whose parts are already known."""
    return return_and_correct_aliasing(op, (t,), {}, _wrap(t, parts, t._spec, geometry))


def _window(t: MXTensor, geometry: torch.Tensor) -> MXTensor:
    window = t._spec.window or Window(tuple(map(int, t.shape)), tuple(map(int, t.stride())), 0)
    window = window._replace(offset=window.offset + int(geometry.storage_offset() - t.storage_offset()))
    spec = t._spec._replace(window=window)
    return _wrap(t, t._parts.map(aten.alias), spec, geometry)


def _wrap(base: MXTensor, parts: Parts, spec: Spec, geometry: torch.Tensor) -> MXTensor:
    # A view shares its base's version counter, so it is an inference tensor exactly when the base is.
    in_other_mode = base.is_inference() != torch.is_inference_mode_enabled()
    with torch.inference_mode(base.is_inference()) if in_other_mode else contextlib.nullcontext():
        return MXTensor(parts, spec, base.dtype, geometry.shape, geometry.stride(), geometry.storage_offset())


@implements(aten.detach.default, aten.alias.default)
def _alias(op: Any, t: MXTensor) -> MXTensor:
    return view_on(op, t, t._parts.map(op), t)


@implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, t: MXTensor, sizes: int | Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    pieces, start = [], 0
    for piece in op(torch.empty(t.shape, device="meta"), sizes, dim):
        pieces.append(view(aten.slice.Tensor, t, dim, start, start + piece.shape[dim]))
        start += piece.shape[dim]
    return pieces


@implements(aten.unbind.int)
def _unbind(op: Any, t: MXTensor, dim: int = 0) -> list[torch.Tensor]:
    return [view(aten.select.int, t, dim, index) for index in range(t.size(dim))]


@implements(aten.as_strided.default)
def _as_strided(op: Any, t: MXTensor, shape: list[int], stride: list[int], offset: int | None = None) -> MXTensor:
    """torch.compile rebuilds the views that a graph returns this way, so slices and transposes are recognised."""
    if offset is not None and t.storage_offset():
        # Some torch versions count the base's offset twice when they rebuild a view, and nothing here can tell.
        raise RuntimeError(
            "cannot place a view by offset on a slice of an MXTensor, as as_strided and a compiled function that "
            "returns a view do; pass the base, or a clone of the slice"
        )
    start = offset or 0
    if (tuple(shape), tuple(stride), start) == (t.shape, t.stride(), 0):
        return _alias(aten.alias.default, t)
    if sorted(stride) == sorted(set(t.stride()) - {0}) and len(stride) == t.ndim:
        box, remainder = t, int(start)
        for step in sorted(stride, reverse=True):
            dim, (first, remainder) = t.stride().index(step), divmod(remainder, step)
            box = view(aten.slice.Tensor, box, dim, first, first + shape[stride.index(step)])
        box = view(aten.permute.default, box, [t.stride().index(step) for step in stride])
        if list(box.shape) == shape and box.storage_offset() == t.storage_offset() + start:
            return box
    reach = start + extent(torch.empty_strided(shape, stride, device="meta"))
    if t._spec.window is not None or extent(t) != t.numel() or reach > t.numel():
        raise RuntimeError("as_strided could reach outside this MXTensor; call it on the base, or on a clone")
    return view(op, t, shape, stride, offset)


@implements(aten.permute.default, table=_WHOLE_BLOCK_RULES)
def _permute(op: Any, t: MXTensor, shape: torch.Size, dims: list[int]) -> Placed:
    return t._parts.map(lambda part: part.permute(dims)), [dim % t.ndim for dim in dims].index(t.axis)


@implements(aten.t.default, aten.transpose.int, table=_WHOLE_BLOCK_RULES)
def _transpose(op: Any, t: MXTensor, shape: torch.Size, first: int = 0, second: int = -1) -> Placed:
    dims = list(range(t.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(op, t, shape, dims)


@implements(aten.slice.Tensor, table=_WHOLE_BLOCK_RULES)
def _slice(
    op: Any,
    t: MXTensor,
    shape: torch.Size,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Placed | None:
    if dim % t.ndim != t.axis:
        return t._parts.map(lambda part: op(part, dim, start, end, step)), t.axis
    start, end, _ = slice(start, end).indices(t.shape[dim])
    if step != 1 or start % t._spec.grain or (end % t._spec.grain and end != t.shape[dim]):
        return None
    starts = (*t._stored_lengths(start)[:2], *(0 for _ in t._parts.floats))
    return t._parts.map(lambda part, *bounds: op(part, dim, *bounds), starts, t._stored_lengths(end)), t.axis


@implements(aten.select.int, table=_WHOLE_BLOCK_RULES)
def _select(op: Any, t: MXTensor, shape: torch.Size, dim: int, index: int) -> Placed | None:
    if dim % t.ndim == t.axis:
        return None
    return t._parts.map(lambda part: op(part, dim, index)), t.axis - (dim % t.ndim < t.axis)


@implements(aten.expand.default, table=_WHOLE_BLOCK_RULES)
def _expand(op: Any, t: MXTensor, shape: torch.Size, *_: Any, **__: Any) -> Placed | None:
    axis = t.axis + len(shape) - t.ndim
    if shape[axis] != t.shape[t.axis]:
        return None
    sizes = (*shape[:axis], -1, *shape[axis + 1 :])
    return t._parts.map(lambda part: part.expand(sizes)), axis


@implements(
    aten.view.default,
    UNSAFE_VIEW.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    table=_WHOLE_BLOCK_RULES,
)
def _reshape(op: Any, t: MXTensor, shape: torch.Size, *_: Any) -> Placed | None:
    """Blocks stay whole if an axis has as many elements after it as the block axis had, and is that or whole blocks."""
    if shape == t.shape:
        return t._parts.map(aten.alias), t.axis
    after, was, grain = math.prod(t.shape[t.axis + 1 :]), t.shape[t.axis], t._spec.grain
    for axis, length in enumerate(shape):
        is_same = length == was and math.prod(shape[:axis]) == math.prod(t.shape[: t.axis])
        if math.prod(shape[axis + 1 :]) == after and (is_same or length % grain == was % grain == 0):
            shapes = [(*shape[:axis], stored, *shape[axis + 1 :]) for stored in t._stored_lengths(length)]
            if t._parts.floats and not is_same and (length == 0 or was % length):
                return None  # A row would have the tensor scales of several.
            pieces = [-1 if is_same or dim != t.axis else was // max(length, 1) for dim in range(t.ndim)]
            parts = Parts(*t._parts.blocks, *(part.expand(pieces) for part in t._parts.floats))
            try:
                return parts.map(torch.Tensor.view, shapes), axis
            except (RuntimeError, ValueError):  # The parts are strided so that only a copy has this shape.
                return None
    return None


implements(*_WHOLE_BLOCK_RULES)(view)
