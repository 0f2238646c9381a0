"""Attention of a few queries over packed keys and values that are given as tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...torch_internals import allocator, current_cuda_device, current_cuda_stream
from ..common.workspace import with_scratch
from .passes import Passes, Shape, place_of, plan_passes, run_pass, splits_for
from .tiling import Formats, Head, alignment_of

# These change from one call to the next, and must not compile the kernel again.
_VARYING = [
    *("q_batch", "q_head", "q_position", "k_batch", "k_head", "k_scale_batch", "k_scale_head", "v_batch", "v_head"),
    *("v_scale_batch", "v_scale_head", "mask_batch", "mask_head", "mask_position", "mask_token", "tokens", "splits"),
    *("heads", "group", "Q", "K_SCALE", "V_SCALE", "MASK", "SINKS"),
]


@triton.jit(do_not_specialize=_VARYING)
def _attend_packed(
    Q: tl.tensor,
    K: tl.tensor,
    K_SCALE: tl.tensor,
    V: tl.tensor,
    V_SCALE: tl.tensor,
    MASK: tl.tensor,
    SINKS: tl.tensor,
    OUT: tl.tensor,
    PARTIALS: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_position: tl.int64,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_scale_batch: tl.int64,
    k_scale_head: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_scale_batch: tl.int64,
    v_scale_head: tl.int64,
    mask_batch: tl.int64,
    mask_head: tl.int64,
    mask_position: tl.int64,
    mask_token: tl.int64,
    tokens: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    MASK_VARIES: tl.constexpr,
) -> None:
    """The lower-case names of operands are their strides. Those of the elements count multiples of their alignment."""
    sequence, head, _ = place_of(heads, group * positions, QUERIES)
    k = K + (sequence * k_batch + head * k_head) * HEAD.alignments[0]
    v = V + (sequence * v_batch + head * v_head) * HEAD.alignments[1]
    keys = k, K_SCALE + sequence * k_scale_batch + head * k_scale_head
    values = v, V_SCALE + sequence * v_scale_batch + head * v_scale_head
    mask = None if MASK is None else MASK + sequence * mask_batch
    run_pass(
        Q + sequence * q_batch, q_head, q_position, keys, values, mask, mask_head, mask_position, mask_token, tokens,
        SINKS, PARTIALS, OUT, tokens * 0, tokens, scale, heads, group, positions, splits, HEAD, QUERIES, TILE,
        MASK_VARIES,
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _plan(
    device: torch.device, dtypes: object, head: Head, shape: Shape, splits: int | None, mask_varies: bool
) -> Passes:
    """`dtypes` tells apart the calls whose tensors have other types."""
    return plan_passes(_attend_packed, device, head, shape, splits, MASK_VARIES=mask_varies)


def _strides(t: torch.Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(t.shape, t.stride(), strict=True)]


def prepare(
    query: torch.Tensor,
    keys: Sequence[torch.Tensor],
    values: Sequence[torch.Tensor],
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    formats: Formats,
    scale: float,
) -> Callable[..., torch.Tensor]:
    """A function of the first five arguments, for operands that are laid out like these.

    All have four axes but the sinks. The last axis is contiguous, except in the mask, which may be broadcast. The rows
    of elements have their `alignment_of`.
    """
    device, (batch, query_heads, positions, width), (_, heads, tokens, _) = query.device, query.shape, keys[0].shape
    head = Head(width, *formats, *(part.stride(2) if tokens > 1 else part.shape[3] for part in (*keys, *values)))
    shape = Shape(batch, heads, query_heads // heads, positions)
    mask_strides = [0] * 4 if mask is None else _strides(mask)
    numbers: list[float] = [*_strides(query)[:3]]
    for (data, scales), fmt in zip((keys, values), formats, strict=True):
        numbers += [stride // alignment_of(fmt) for stride in _strides(data)[:2]] + _strides(scales)[:2]
    numbers += [*mask_strides, tokens, float(scale)]
    dtypes = tuple(None if t is None else t.dtype for t in (query, mask, sinks))
    splits = splits_for(device, query.dtype, head, shape, tokens)
    launches, partial_count = _plan(device, dtypes, head, shape, splits, any(mask_strides[1:3]))
    empty, index = allocator(device, query.shape, query.dtype), device.index

    def launch_all(partials_at: int, stream: int, *addresses: int | None) -> None:
        for launch in launches:
            launch.launcher.run(stream, *addresses, partials_at, *numbers)  # type: ignore[union-attr]

    with_partials = with_scratch(device, 4 * partial_count, launch_all) if partial_count else None
    last = launches[-1]

    def attend(query: Any, keys: Any, values: Any, mask: Any, sinks: Any) -> torch.Tensor:
        out, k_at, v_at = empty(), keys[0].data_ptr(), values[0].data_ptr()
        if (launcher := last.launcher) and not (k_at | v_at) % 16 and current_cuda_device() == index:
            addresses = (
                query.data_ptr(), k_at, keys[1].data_ptr(), v_at, values[1].data_ptr(),
                None if mask is None else mask.data_ptr(), None if sinks is None else sinks.data_ptr(), out.data_ptr(),
            )  # fmt: skip
            if with_partials:
                with_partials(current_cuda_stream(index), *addresses)
            else:
                launcher.run(current_cuda_stream(index), *addresses, None, *numbers)
            return out
        partials = out.new_empty(partial_count, dtype=torch.float32) if partial_count else None
        mask = mask.view(torch.uint8) if mask is not None and mask.dtype == torch.bool else mask
        for launch in launches:
            launch(query, *keys[:2], *values[:2], mask, sinks, out, partials, *numbers)
        return out

    return attend
