"""Dequantizes a few heads at a time, and gives them to torch's attention."""

import itertools
import math

import torch
import torch.nn.functional as F

from ...kernels.kv_cache.tiling import Formats
from ...numerics.parts import Parts
from ..common import casts

CPU_PIECE_BYTES, GPU_PIECE_BYTES = 2**24, 2**28
"""The most for a piece's keys, values and output, and again for its mask, unless one head or one query needs more."""


def attend(
    query: torch.Tensor,
    keys: Parts,
    values: Parts,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    formats: Formats,
    rotations: tuple[int | None, int | None],
    value_width: int,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """All have four axes but the sinks, and only the mask may be broadcast. With sinks, it is not `is_causal`."""
    (batch, query_heads, positions, width), (_, heads, tokens, _) = query.shape, keys.data.shape
    out, group = query.new_empty(batch, query_heads, positions, value_width), query_heads // heads
    most = (CPU_PIECE_BYTES if query.is_cpu else GPU_PIECE_BYTES) // query.itemsize
    # On a GPU, only torch's kernels for 16 bits and no mask take grouped heads. Its fallback holds every logit.
    repeats = group > 1 and query.is_cuda and (mask is not None or sinks is not None or query.itemsize > 2)
    each = tokens * (width + value_width) * (1 + group * repeats) + group * positions * value_width
    count = max(most // each, 1)
    for sequences, some in itertools.product(_slices(batch, max(count // heads, 1)), _slices(heads, count)):
        at = sequences, slice(some.start * group, some.stop * group)
        k, v = (
            casts.dequantize(parts.at((sequences, some)), fmt, length, query.dtype, hadamard)
            for parts, fmt, length, hadamard in zip(
                (keys, values), formats, (width, value_width), rotations, strict=True
            )
        )
        if sinks is not None:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if repeats:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        q, bias = query[at], _within(mask, at)
        # torch makes floats of a mask. Sinks give each head its own.
        masks = q.shape[:2].numel() if sinks is not None else 0 if bias is None else bias.shape[:2].numel()
        for rows in _slices(positions, max(most // (masks * tokens), 1) if masks else positions):
            part = _within(bias, (slice(None), slice(None), rows))
            if sinks is not None:
                part = _with_sinks(part, sinks[at[1]], q[:, :, rows], tokens)
            elif part is not None and part.is_cuda and part.is_floating_point() and part.data_ptr() % 16:
                # torch checks the strides of a mask for its fused kernels, but not its address.
                part = part.clone()
            out[(*at, rows)] = F.scaled_dot_product_attention(
                q[:, :, rows], k, v, part, is_causal=is_causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
            )
    return out


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _within(mask: torch.Tensor | None, index: tuple[slice, ...]) -> torch.Tensor | None:
    """Axes that are broadcast stay so."""
    if mask is None:
        return None
    return mask[tuple(part if size > 1 else slice(None) for part, size in zip(index, mask.shape, strict=False))]


def _with_sinks(mask: torch.Tensor | None, sinks: torch.Tensor, query: torch.Tensor, tokens: int) -> torch.Tensor:
    """For one more token, whose key and value are zero."""
    # torch would copy a mask whose rows are not aligned.
    bias = query.new_empty(*query.shape[:3], tokens + 16 - tokens % 16)[..., : tokens + 1]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    bias[..., :tokens], bias[..., tokens] = 0 if mask is None else mask, sinks[:, None]
    return bias
