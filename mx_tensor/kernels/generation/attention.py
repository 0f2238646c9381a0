"""Attention for one new token a sequence, from the output of the q, k and v projections to the input of the next.

A program has one head of keys and values, all the query heads that share it, and one split of the earlier tokens.
The first split also has the new token, which it writes to the cache, and the sink.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..common.launch import Launch, sm_count
from ..common.primitives import let_next_kernel_start, narrow, plain_dot, rounded, wait_for_inputs, widen
from .arguments import Norm
from .norm import inverse_rms, weighted

_MOST_SPLITS = 32
# Finite, so that a split which sees no token subtracts no infinity from another.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _rotated(
    heads: tl.tensor,
    is_real: tl.tensor,
    NORM: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    STYLE: tl.constexpr,
) -> tl.tensor:
    """From a column of pointers to heads: each head after its norm, if it has one, and the rotary embedding."""
    dtype: tl.constexpr = heads.dtype.element_ty
    column = tl.arange(0, cos.shape[1])[None, :]
    opposite = (column + WIDTH // 2) % WIDTH
    x, y = widen(tl.load(heads + column, is_real, 0.0)), widen(tl.load(heads + opposite, is_real, 0.0))
    if NORM is not None:
        factor = inverse_rms(x, WIDTH, EPSILON)
        x = weighted(x * factor, widen(tl.load(NORM + column % WIDTH)), STYLE, dtype)
        y = weighted(y * factor, widen(tl.load(NORM + opposite)), STYLE, dtype)
    return rounded(rounded(x * cos, dtype) + rounded(y * tl.where(column < WIDTH // 2, -sin, sin), dtype), dtype)


@triton.jit
def new_heads(
    QKV: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    Q_NORM: tl.tensor,
    K_NORM: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ANGLES: tl.constexpr,
    Q_EPSILON: tl.constexpr,
    K_EPSILON: tl.constexpr,
    STYLE: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's queries and its key, rotated and in float32, and its value."""
    place = tl.program_id(0).to(tl.int64)
    sequence, kv_head = place // KV_HEADS, place % KV_HEADS
    member, column = tl.arange(0, TILE_GROUP), tl.arange(0, TILE_WIDTH)[None, :]
    in_head = column < WIDTH
    is_query = (member < GROUP)[:, None] & in_head
    angle = sequence * ANGLES + column % (WIDTH // 2)
    cos, sin = widen(tl.load(COS + angle)), widen(tl.load(SIN + angle))
    row = QKV + sequence * ((GROUP + 2) * KV_HEADS * WIDTH)
    query = _rotated(
        row + (kv_head * GROUP + member[:, None]) * WIDTH, is_query, Q_NORM, cos, sin, WIDTH, Q_EPSILON, STYLE
    )
    new = row + (GROUP * KV_HEADS + kv_head + tl.zeros((1, 1), tl.int32)) * WIDTH
    key = _rotated(new, in_head, K_NORM, cos, sin, WIDTH, K_EPSILON, STYLE)
    return query, key, tl.load(new + KV_HEADS * WIDTH + column, in_head, 0.0)


@triton.jit
def _attend(
    QKV: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    RING: tl.tensor,
    Q_NORM: tl.tensor,
    K_NORM: tl.tensor,
    SINKS: tl.tensor,
    OUT: tl.tensor,
    LOG_SUMS: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ANGLES: tl.constexpr,
    SCALE: tl.constexpr,
    Q_EPSILON: tl.constexpr,
    K_EPSILON: tl.constexpr,
    STYLE: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = QKV.dtype.element_ty
    place, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, kv_head = place // KV_HEADS, place % KV_HEADS
    member, column = tl.arange(0, TILE_GROUP), tl.arange(0, TILE_WIDTH)[None, :]
    in_head = column < WIDTH
    is_query = (member < GROUP)[:, None] & in_head

    # The fields of a Ring. It is written before the step starts, so they need no wait.
    length, capacity, window = (
        tl.load(RING).to(tl.int32),
        tl.load(RING + 3).to(tl.int32),
        tl.load(RING + 4).to(tl.int32),
    )
    keys = tl.multiple_of(tl.load(RING + 1).to(tl.pointer_type(dtype)), 16) + place * capacity * WIDTH
    values = tl.multiple_of(tl.load(RING + 2).to(tl.pointer_type(dtype)), 16) + place * capacity * WIDTH
    mask_length = tl.load(RING + 6).to(tl.int32)
    mask = tl.load(RING + 5).to(tl.pointer_type(tl.int8)) + sequence * mask_length
    earlier = tl.minimum(length, window - 1)
    share = (earlier + SPLITS * TILE - 1) // (SPLITS * TILE) * TILE
    start = length - earlier + split * share
    end = tl.minimum(start + share, length)
    wait_for_inputs()
    let_next_kernel_start()

    query, key, value = new_heads(
        QKV, COS, SIN, Q_NORM, K_NORM, KV_HEADS, GROUP, WIDTH, ANGLES, Q_EPSILON, K_EPSILON, STYLE, TILE_GROUP,
        TILE_WIDTH,
    )  # fmt: skip
    # The token that had this slot has left the window, so no other split reads it.
    is_first = split == 0
    tl.store(keys + length % capacity * WIDTH + column, narrow(key, dtype), in_head & is_first)
    tl.store(values + length % capacity * WIDTH + column, value, in_head & is_first)

    score = tl.sum(query * key, 1) * SCALE
    sink = tl.full((TILE_GROUP,), _LOWEST, tl.float32)
    if SINKS is not None:
        sink = widen(tl.load(SINKS + kv_head * GROUP + member, member < GROUP, 0.0))
    highest = tl.maximum(score, sink)
    own = tl.where(is_first, tl.exp(score - highest), 0.0)
    total = tl.where(is_first, own + tl.exp(sink - highest), 0.0)
    highest = tl.where(is_first, highest, _LOWEST)
    mixed, query = own[:, None] * widen(value), narrow(query, dtype)

    for first in range(start, end, TILE):
        token = first + tl.arange(0, TILE)
        slots, is_held = (token % capacity * WIDTH)[:, None] + column, (token < end)[:, None] & in_head
        is_seen = (token < end) & (tl.load(mask + token, token < mask_length, 1) != 0)
        scores = tl.zeros((TILE_GROUP, TILE), tl.float32)
        scores = plain_dot(query, tl.trans(tl.load(keys + slots, is_held, 0.0)), scores)
        scores = tl.where(is_seen[None, :], scores * SCALE, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        mixed = plain_dot(narrow(weights, dtype), tl.load(values + slots, is_held, 0.0), mixed * fading[:, None])
        total, highest = total * fading + tl.sum(weights, 1), higher

    total = tl.where(total == 0, 1.0, total)
    at = (place * GROUP + member) * SPLITS + split
    tl.store(OUT + at[:, None] * WIDTH + column, narrow(mixed / total[:, None], OUT.dtype.element_ty), is_query)
    if LOG_SUMS is not None:
        tl.store(LOG_SUMS + at, highest + tl.log(total), member < GROUP)


@triton.jit
def _join_splits(
    PARTIALS: tl.tensor,
    LOG_SUMS: tl.tensor,
    OUT: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_WIDTH)
    at = head * SPLITS + tl.arange(0, SPLITS)
    wait_for_inputs()
    let_next_kernel_start()
    partials = tl.load(PARTIALS + at[:, None] * WIDTH + column[None, :], column[None, :] < WIDTH, 0.0)
    log_sums = tl.load(LOG_SUMS + at)
    shares = tl.exp(log_sums - tl.max(log_sums, 0))
    mixed = tl.sum(partials * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(OUT + head * WIDTH + column, narrow(mixed, OUT.dtype.element_ty), column < WIDTH)


def head_arguments(
    rotation: tuple[torch.Tensor, torch.Tensor], kv_heads: int, group: int, norms: tuple[Norm, Norm] | None
) -> tuple[list[torch.Tensor | None], dict[str, Any]]:
    """For `new_heads`: the weights of the norms, and constants."""
    settings: dict[str, Any] = {"KV_HEADS": kv_heads, "GROUP": group, "ANGLES": rotation[0].shape[-1]}
    if norms is None:
        return [None, None], settings | {"Q_EPSILON": 0.0, "K_EPSILON": 0.0, "STYLE": ""}
    settings |= {"Q_EPSILON": norms[0].epsilon, "K_EPSILON": norms[1].epsilon, "STYLE": norms[0].style}
    return [norm.weight for norm in norms], settings


def attend(
    qkv: torch.Tensor,
    rotation: tuple[torch.Tensor, torch.Tensor],
    ring: torch.Tensor,
    width: int,
    group: int,
    scale: float,
    norms: tuple[Norm, Norm] | None = None,
    sinks: torch.Tensor | None = None,
    window: int | None = None,
) -> torch.Tensor:
    """Heads are `width` wide, and `group` of the queries' share one of the keys'. All tensors are contiguous.

    `rotation` has each sequence's cosines and sines. `norms` are for queries and keys. `window` only sizes the grid.
    """
    batch, kv_heads = len(qkv), qkv.shape[1] // (width * (group + 2))
    tile_width = max(16, triton.next_power_of_2(width))
    tile = min(max(2**14 // (tile_width * qkv.itemsize), 16), 64)
    # Two programs fit an SM. A short window takes less time than joining its splits would.
    splits = min(_MOST_SPLITS, 2 * sm_count(qkv.device) // (batch * kv_heads), (window or 2**30) // (2 * tile))
    splits = 1 << max(splits.bit_length() - 1, 0)
    heads, out = batch * kv_heads * group, qkv.new_empty(batch, kv_heads * group * width)
    partials = out if splits == 1 else qkv.new_empty(heads, splits, width, dtype=torch.float32)
    log_sums = None if splits == 1 else partials.new_empty(heads, splits)
    norm_weights, settings = head_arguments(rotation, kv_heads, group, norms)
    shared = {"WIDTH": width, "SPLITS": splits, "TILE_WIDTH": tile_width, "launch_pdl": True}
    Launch(
        _attend,
        (batch * kv_heads, splits),
        qkv.device,
        SCALE=scale,
        TILE_GROUP=max(16, triton.next_power_of_2(group)),
        TILE=tile,
        num_stages=2 if torch.version.hip else 3,
        **settings,
        **shared,
    )(qkv, *rotation, ring, *norm_weights, sinks, partials, log_sums)
    if splits > 1:
        Launch(_join_splits, (heads,), qkv.device, **shared)(partials, log_sums, out)
    return out
