"""The custom op, and the choice between the kernel and pieces. What a call's layout decides is worked out once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import kernels
from ...kernels.kv_cache.tiling import BLOCK_SIZE, MOST_WIDTH, Formats, alignment_of
from ...numerics.hadamard import untagged
from ...numerics.parts import Parts, block_size_of
from ...torch_internals import without_autocast
from ..common.hardware import hardware_of
from ..linear import cached_with_routes
from ..ops import custom_op
from . import pieces

MOST_POSITIONS, MOST_QUERIES = 8, 64
"""A query is short if it has no more positions, or no more of them times the heads that share their keys."""
_MOST_STRIDE = 2**22

Call = Callable[[torch.Tensor, Sequence[torch.Tensor], Sequence[torch.Tensor], Any, Any], torch.Tensor]


def takes_kernel(device: torch.device) -> bool:
    return hardware_of(device).prefers_kernels


@cached_with_routes
def slot_for(*layout: Any) -> list[Call]:
    """Where to keep what `prepare` gives."""
    return []


def layout_of(query: Any, keys: Any, values: Any, mask: Any, sinks: Any) -> tuple[Any, ...]:
    """What `prepare` reads of its tensors, apart from the shapes of the parts."""
    k, v = keys[0], values[0]
    return (
        query.shape, query.stride(), query.dtype, query.device,
        k.stride(), keys[1].stride(), k.data_ptr() % 16, k.device,
        v.stride(), values[1].stride(), v.data_ptr() % 16, v.device,
        mask is None or (mask.shape, mask.stride(), mask.dtype, mask.device),
        sinks is None or (sinks.stride(), sinks.dtype),
    )  # fmt: skip


@custom_op(lambda query, *others: query.new_empty(*query.shape[:-1], others[6]))
def attention(
    query: torch.Tensor,
    keys: Sequence[torch.Tensor],
    values: Sequence[torch.Tensor],
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    key_format: str,
    value_format: str,
    value_width: int,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """As torch's with `enable_gqa`, for operands that are checked, and not empty. The output is contiguous.

    `keys` and `values` are parts, and their formats are `hadamard.tagged`. `sinks` has a logit for each head of the
    query, of a token whose value is zero.
    """
    operands = query, keys, values, mask, sinks
    settings = key_format, value_format, value_width, is_causal, scale
    if not (slot := slot_for(layout_of(*operands), *(part.shape for part in (*keys, *values)), settings)):
        slot.append(prepare(*operands, *settings))
    return slot[0](*operands)


def prepare(
    query: torch.Tensor,
    keys: Sequence[torch.Tensor],
    values: Sequence[torch.Tensor],
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    key_format: str,
    value_format: str,
    value_width: int,
    is_causal: bool,
    scale: float | None,
) -> Call:
    """`attention`, as a function of its tensors. It holds none of these."""
    (key_fmt, key_rotation), (value_fmt, value_rotation) = untagged(key_format), untagged(value_format)
    shape, formats, rotations = query.shape, (key_fmt, value_fmt), (key_rotation, value_rotation)
    scale = 1 / math.sqrt(shape[-1]) if scale is None else scale
    by_kernel = not any(rotations) and _suits_kernel(query, Parts(*keys), Parts(*values), formats, value_width)
    masks_causally = is_causal and (by_kernel or sinks is not None)

    def arranged(query: Any, keys: Any, values: Any, mask: Any, sinks: Any) -> tuple[Any, Any, Any, Any, Any]:
        query = _four_axes(query if query.stride(-1) == 1 else query.contiguous())
        # No query sees a token beyond its own position.
        seen = slice(query.shape[2] if is_causal else None)
        keys, values = (
            Parts(*(_four_axes(part).expand(len(query), -1, -1, -1)[:, :, seen] for part in parts[:3]))
            for parts in (keys, values)
        )
        if masks_causally:
            mask = query.new_ones(query.shape[2], keys.data.shape[2], dtype=torch.bool).tril()
        mask = None if mask is None else _four_axes(mask)
        return query, keys, values, mask, None if sinks is None else sinks.contiguous()

    if not by_kernel:
        settings = formats, rotations, value_width, is_causal and not masks_causally, scale

        def in_pieces(*operands: Any) -> torch.Tensor:
            with without_autocast():
                out = pieces.attend(*arranged(*operands), *settings)
            return out.view(*shape[:-1], value_width)

        return in_pieces

    attend = kernels.sdpa.prepare(*arranged(query, keys, values, mask, sinks), formats, scale)
    is_arranged = query.ndim == 4 and query.stride(3) == 1 and len(keys[0]) == len(query) and not is_causal
    if is_arranged and (sinks is None or sinks.is_contiguous()):
        return attend
    return lambda *operands: attend(*arranged(*operands)).view(shape)


def _four_axes(t: torch.Tensor) -> torch.Tensor:
    return t[(None,) * (4 - t.ndim)]


def _suits_kernel(query: torch.Tensor, keys: Parts, values: Parts, formats: Formats, value_width: int) -> bool:
    _, query_heads, positions, width = _four_axes(query).shape
    queries = positions * query_heads // _four_axes(keys.data).shape[1]
    if not takes_kernel(query.device) or kernels.why_none_for(query.dtype):
        return False
    if (positions > MOST_POSITIONS and queries > MOST_QUERIES) or width != value_width or width > MOST_WIDTH:
        return False
    for parts, fmt in zip((keys, values), formats, strict=True):
        if fmt.has_tensor_scale or block_size_of(parts, fmt) != BLOCK_SIZE:
            return False
        if any((part.stride(-1) != 1 and part.shape[-1] > 1) or part.stride(-2) > _MOST_STRIDE for part in parts):
            return False
        if math.gcd(parts.data.data_ptr(), *parts.data.stride()[:-1]) % alignment_of(fmt):
            return False
    return True
