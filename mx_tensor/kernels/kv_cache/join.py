"""One query's output: from its partials, or from the dequantized operands where those are not finite.

Arguments are as in `splits`. `sink` is the logit of a token whose value is zero.
"""

import triton
import triton.language as tl

from ..common.blocks import apply_scales
from ..common.packing import load_blocks
from ..common.primitives import narrow, widen
from .splits import LOWEST, bias_of, load_mask


@triton.jit
def _dequantized(
    parts: tl.tuple,
    token: tl.tensor,
    is_held: tl.tensor,
    STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    FMT: tl.constexpr,
    HEAD: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    WIDE: tl.constexpr = HEAD.tile_width
    row = token.to(tl.int64)[:, None]
    data, scales = parts[0] + row * STRIDE, parts[1] + row * SCALE_STRIDE
    elements, scale = load_blocks(data, scales, is_held[:, None], 0, HEAD.width, WIDE, FMT, 32, True)
    return widen(apply_scales(elements, scale, FMT, dtype)).reshape(token.shape[0], WIDE)


@triton.jit
def normalizer(highest: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """What turns a weighted sum of values into the output. A query that sees no token gives zeros, as in torch."""
    higher = tl.maximum(highest, sink)
    fading = tl.exp(highest - higher)
    total = total * fading + tl.exp(sink - higher)
    return fading / tl.where(total == 0, 1.0, total)


@triton.jit
def join_splits(
    partials: tl.tensor, splits: tl.tensor, sink: tl.tensor, out: tl.tensor, HEAD: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Gives whether the output is finite."""
    WIDE: tl.constexpr = HEAD.tile_width
    channel, row = tl.arange(0, WIDE), tl.arange(0, TILE)
    in_head = channel < HEAD.width
    highest, total, mixed = (
        tl.full((), LOWEST, tl.float32),
        tl.zeros((TILE,), tl.float32),
        tl.zeros((WIDE,), tl.float32),
    )
    for first in range(0, splits, TILE):
        at, is_split = partials + first * HEAD.partial_size + row * HEAD.partial_size, row < splits - first
        peaks, totals = tl.load(at + WIDE, is_split, LOWEST), tl.load(at + WIDE + 1, is_split, 0)
        sums = tl.load(at[:, None] + channel[None, :], is_split[:, None] & in_head[None, :], 0.0)
        higher = tl.maximum(highest, tl.max(peaks, 0))
        weights, fading = tl.exp(peaks - higher), tl.exp(highest - higher)
        mixed = mixed * fading + tl.sum(sums * weights[:, None], 0)
        highest, total = higher, total * fading + totals * weights
    mixed *= normalizer(highest, tl.sum(total, 0), sink)
    tl.store(out + channel, narrow(mixed, out.dtype.element_ty), in_head)
    return tl.sum(tl.abs(mixed), 0) < float("inf")


@triton.jit
def attend_exactly(
    query: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    MASK: tl.tensor,
    mask_stride: tl.tensor,
    mask_length: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    sink: tl.tensor,
    out: tl.tensor,
    HEAD: tl.constexpr,
) -> None:
    dtype: tl.constexpr = query.dtype.element_ty
    K_FMT: tl.constexpr = HEAD.keys
    V_FMT: tl.constexpr = HEAD.values
    WIDE: tl.constexpr = HEAD.tile_width
    TILE: tl.constexpr = 4096 // WIDE
    channel, row = tl.arange(0, WIDE), tl.arange(0, TILE)
    in_head = channel < HEAD.width
    floor = tl.maximum(sink, LOWEST)

    q = widen(tl.load(query + channel, in_head, 0.0))[None, :]
    highest, total, mixed = floor, tl.exp(sink - floor), tl.zeros((WIDE,), tl.float32)
    for first in range(start, end, TILE):
        token = first + row
        is_held = token < end
        k = _dequantized(keys, token, is_held, HEAD.key_stride, HEAD.key_scale_stride, K_FMT, HEAD, dtype)
        logits = tl.where(is_held, tl.sum(q * k, 1) * scale, 0.0)
        logits += bias_of(load_mask(MASK, mask_stride, mask_length, token), is_held)
        higher = tl.maximum(highest, tl.max(logits, 0))
        weights, fading = tl.exp(logits - higher), tl.exp(highest - higher)
        v = _dequantized(values, token, is_held, HEAD.value_stride, HEAD.value_scale_stride, V_FMT, HEAD, dtype)
        # A mean, since a sum of values that are near the top of float32 would overflow.
        before = total * fading
        highest, total = higher, before + tl.sum(weights, 0)
        inverse = 1.0 / tl.where(total == 0, 1.0, total)
        mixed = mixed * (before * inverse) + tl.sum(v * (weights * inverse)[:, None], 0)
    tl.store(out + channel, narrow(mixed, dtype), in_head)
