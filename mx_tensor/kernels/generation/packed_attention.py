"""As `attention`, over packed rings. One kernel casts the new token into them, and `kv_cache` does the rest."""

import torch
import triton
import triton.language as tl

from ...numerics.e8m0 import exponent_carry
from ..common import blocks
from ..common.launch import Launch
from ..common.packing import store_codes
from ..common.primitives import let_next_kernel_start, narrow, wait_for_inputs, widen
from ..kv_cache.passes import Shape, place_of, plan_passes, run_pass, splits_for
from ..kv_cache.tiling import Formats, Head
from .arguments import Norm, Ring
from .attention import head_arguments, new_heads

_LENGTH, _KEYS, _VALUES, _CAPACITY, _WINDOW, _MASK, _MASK_LENGTH, _KEY_SCALES, _VALUE_SCALES, _FIRST = map(
    tl.constexpr, range(len(Ring._fields))
)


@triton.jit
def _rows(RING: tl.tensor, FIELD: tl.constexpr, row: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(RING + FIELD).to(tl.pointer_type(tl.uint8)), 16) + row * STRIDE


@triton.jit
def _parts_at(RING: tl.tensor, row: tl.tensor, HEAD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A ring is written before the step starts, so its fields need no wait."""
    keys = _rows(RING, _KEYS, row, HEAD.key_stride), _rows(RING, _KEY_SCALES, row, HEAD.key_scale_stride)
    values = _rows(RING, _VALUES, row, HEAD.value_stride), _rows(RING, _VALUE_SCALES, row, HEAD.value_scale_stride)
    return keys, values


@triton.jit
def _store_cast(parts: tl.tuple, head: tl.tensor, FMT: tl.constexpr, CARRY: tl.constexpr, WIDTH: tl.constexpr) -> None:
    COUNT: tl.constexpr = head.shape[1] // 32
    HELD: tl.constexpr = (WIDTH + 31) // 32
    tile = tl.where(tl.arange(0, head.shape[1])[None, :] < WIDTH, head, 0.0).reshape(1, COUNT, 32)
    scale = blocks.choose_scales(blocks.peak_bits(tile), FMT, CARRY)
    # Portable, since the assembler can spoil conversions to fp8 of padding that it knows to be zero.
    codes = blocks.encode(tile, blocks.scale_values(254 - scale), scale != 255, FMT, True).reshape(head.shape)
    row, block = tl.zeros((1, 1), tl.int32), tl.arange(0, COUNT)[None, :]
    store_codes(parts[0] + row, row == 0, 0, HELD * 32, codes, FMT.bits)
    tl.store(parts[1] + block, scale.to(tl.uint8), block < HELD)


@triton.jit
def _append(
    QKV: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    RING: tl.tensor,
    Q_NORM: tl.tensor,
    K_NORM: tl.tensor,
    Q: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ANGLES: tl.constexpr,
    Q_EPSILON: tl.constexpr,
    K_EPSILON: tl.constexpr,
    STYLE: tl.constexpr,
    HEAD: tl.constexpr,
    K_CARRY: tl.constexpr,
    V_CARRY: tl.constexpr,
    TILE_GROUP: tl.constexpr,
) -> None:
    K_FMT: tl.constexpr = HEAD.keys
    V_FMT: tl.constexpr = HEAD.values
    WIDTH: tl.constexpr = HEAD.width
    WIDE: tl.constexpr = HEAD.tile_width
    place = tl.program_id(0).to(tl.int64)
    keys, values = _parts_at(RING, place * tl.load(RING + _CAPACITY) + tl.load(RING + _LENGTH), HEAD)
    wait_for_inputs()
    let_next_kernel_start()
    query, key, value = new_heads(
        QKV, COS, SIN, Q_NORM, K_NORM, KV_HEADS, GROUP, WIDTH, ANGLES, Q_EPSILON, K_EPSILON, STYLE, TILE_GROUP, WIDE
    )
    member, column = tl.arange(0, TILE_GROUP)[:, None], tl.arange(0, WIDE)[None, :]
    at = Q + (place * GROUP + member) * WIDTH + column
    tl.store(at, narrow(query, Q.dtype.element_ty), (member < GROUP) & (column < WIDTH))
    _store_cast(keys, key, K_FMT, K_CARRY, WIDTH)
    _store_cast(values, widen(value), V_FMT, V_CARRY, WIDTH)


@triton.jit(do_not_specialize=["heads", "group", "splits"])
def _attend_to_ring(
    Q: tl.tensor,
    RING: tl.tensor,
    SINKS: tl.tensor,
    OUT: tl.tensor,
    PARTIALS: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sequence, head, _ = place_of(heads, group * positions, QUERIES)
    keys, values = _parts_at(RING, (sequence * heads + head) * tl.load(RING + _CAPACITY), HEAD)
    end = tl.load(RING + _LENGTH).to(tl.int32) + 1
    start = tl.maximum(end - tl.load(RING + _WINDOW).to(tl.int32), 0)
    mask_length, first = tl.load(RING + _MASK_LENGTH), tl.load(RING + _FIRST)
    mask = tl.load(RING + _MASK).to(tl.pointer_type(tl.int8)) + sequence * mask_length + first
    run_pass(
        Q + sequence * heads * group * HEAD.width, HEAD.width, 0, keys, values, mask, 0, 0, 1,
        (mask_length - first).to(tl.int32), SINKS, PARTIALS, OUT, start, end, scale, heads, group, positions, splits,
        HEAD, QUERIES, TILE, False,
    )  # fmt: skip


def attend(
    formats: Formats,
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
    """The new token is cast with each format's best rounding, and is seen as it was cast."""
    head, shape = Head.contiguous(width, *formats), Shape(len(qkv), qkv.shape[1] // (width * (group + 2)), group, 1)
    query, out = (qkv.new_empty(shape.batch, shape.heads * group * width) for _ in range(2))
    norm_weights, settings = head_arguments(rotation, shape.heads, group, norms)
    settings["K_CARRY"], settings["V_CARRY"] = (exponent_carry(fmt, fmt.best_rounding) for fmt in formats)
    settings |= {"HEAD": head, "TILE_GROUP": triton.next_power_of_2(group), "launch_pdl": True}
    Launch(_append, (shape.batch * shape.heads,), qkv.device, **settings)(qkv, *rotation, ring, *norm_weights, query)
    splits = splits_for(qkv.device, qkv.dtype, head, shape, window)
    launches, partial_count = plan_passes(_attend_to_ring, qkv.device, head, shape, splits, scale=float(scale))
    partials = qkv.new_empty(partial_count, dtype=torch.float32) if partial_count else None
    for launch in launches:
        launch(query, ring, sinks, out, partials)
    return out
