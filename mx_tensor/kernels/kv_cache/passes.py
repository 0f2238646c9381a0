"""The two passes as launches of one kernel, which has only to say where a head's operands are.

With few tokens there is one launch: a program takes all of a head's tokens, and so has the output.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..common.launch import Launch, sm_count
from ..common.primitives import INTERPRETED, let_next_kernel_start, nvidia_capability, prefetch, wait_for_inputs, widen
from .join import attend_exactly, join_splits, normalizer
from .splits import attend_to_split, store_sums
from .tiling import LEAST_TOKENS_IN_A_SPLIT, ROWS, Head, Tiling, split_count, suits_one_launch, tiling_for

_ROWS, _LEAST_TOKENS = tl.constexpr(ROWS), tl.constexpr(LEAST_TOKENS_IN_A_SPLIT)


@triton.jit
def place_of(heads: tl.tensor, queries: tl.tensor, QUERIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sequence, its head of keys, and the first of its queries among all that share that head."""
    EACH: tl.constexpr = QUERIES if QUERIES else 1
    tiles = (queries + EACH - 1) // EACH
    place = tl.program_id(0) // tiles
    return (place // heads).to(tl.int64), (place % heads).to(tl.int64), tl.program_id(0) % tiles * EACH


@triton.jit
def _of_query(
    AT: tl.tensor, head_stride: tl.tensor, position_stride: tl.tensor, query: tl.tensor, positions: tl.tensor
) -> tl.tensor:
    return AT + (query // positions).to(tl.int64) * head_stride + (query % positions).to(tl.int64) * position_stride


@triton.jit
def _sink_of(SINKS: tl.tensor, head: tl.tensor) -> tl.tensor:
    if SINKS is None:
        return tl.full((), float("-inf"), tl.float32)
    else:
        return widen(tl.load(SINKS + head))


@triton.jit
def _prefetch_rows(
    parts: tl.tuple,
    token: tl.tensor,
    STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    FMT: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    for byte in tl.static_range(0, HEAD.blocks * 4 * FMT.bits, 64):
        prefetch(parts[0] + token * STRIDE + byte)
    prefetch(parts[1] + token * SCALE_STRIDE)


@triton.jit
def run_pass(
    Q: tl.tensor,
    q_head_stride: tl.tensor,
    q_position_stride: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    MASK: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_position_stride: tl.tensor,
    mask_stride: tl.tensor,
    mask_length: tl.tensor,
    SINKS: tl.tensor,
    PARTIALS: tl.tensor,
    OUT: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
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
    """The first pass, or the only one if there are no PARTIALS. If QUERIES is 0, the second, with a TILE of splits.

    It sees the tokens from `start` to `end`, and calls `wait_for_inputs`. `Q` and `MASK` point to this sequence's. The
    mask's strides for heads and positions count only if it varies. `OUT` is contiguous.
    """
    K_FMT: tl.constexpr = HEAD.keys
    V_FMT: tl.constexpr = HEAD.values
    count = group * positions
    sequence, kv_head, first = place_of(heads, count, QUERIES)
    before, first_head = (sequence * heads + kv_head) * count, kv_head * group
    Q += first_head * q_head_stride
    if MASK_VARIES:
        MASK += first_head * mask_head_stride
    # A graph's grid is for any length.
    used = tl.minimum(splits, (end - start + _LEAST_TOKENS - 1) // _LEAST_TOKENS)
    if PARTIALS is None:
        # Or else the queries, and then each tile, would wait for memory in turn.
        for ahead in range(start, end, TILE):
            token = tl.minimum(ahead + tl.arange(0, TILE), end - 1).to(tl.int64)
            _prefetch_rows(keys, token, HEAD.key_stride, HEAD.key_scale_stride, K_FMT, HEAD)
            _prefetch_rows(values, token, HEAD.value_stride, HEAD.value_scale_stride, V_FMT, HEAD)
    wait_for_inputs()
    let_next_kernel_start()

    if QUERIES == 0:
        # The same as `before + first`, but the loads need not wait for divisions.
        place = tl.program_id(0).to(tl.int64)
        partials = PARTIALS + place * splits * HEAD.partial_size
        sink = _sink_of(SINKS, first_head + first // positions)
        # With no splits, as in float32, all is computed below.
        is_done = join_splits(partials, used, sink, OUT + place * HEAD.width, HEAD, TILE) & (used > 0)
    else:
        row = tl.arange(0, _ROWS)[:, None]
        query = first + row % QUERIES
        queries, is_query = _of_query(Q, q_head_stride, q_position_stride, query, positions), query < count
        if MASK_VARIES:
            masked = tl.minimum(first + tl.arange(0, QUERIES)[:, None], count - 1)
            mask = _of_query(MASK, mask_head_stride, mask_position_stride, masked, positions)
        else:
            mask = MASK
        if PARTIALS is None:
            sums, highest, total = attend_to_split(
                queries, is_query, keys, values, mask, mask_stride, mask_length, start, end, scale, HEAD, QUERIES, TILE,
            )  # fmt: skip
            factor = normalizer(highest, total, _sink_of(SINKS, first_head + tl.minimum(query, count - 1) // positions))
            is_done = store_sums(OUT + (before + query) * HEAD.width, is_query, sums, factor, HEAD, QUERIES)
        elif tl.program_id(1) < used:
            share = (end - start + used * TILE - 1) // (used * TILE) * TILE
            begin = start + tl.program_id(1) * share
            sums, highest, total = attend_to_split(
                queries, is_query, keys, values, mask, mask_stride, mask_length, begin, tl.minimum(begin + share, end),
                scale, HEAD, QUERIES, TILE,
            )  # fmt: skip
            partials = PARTIALS + ((before + query) * splits + tl.program_id(1)) * HEAD.partial_size
            store_sums(partials, is_query, sums, 1.0, HEAD, QUERIES)
            tl.store(partials + HEAD.tile_width, highest, is_query & (row < QUERIES))
            tl.store(partials + HEAD.tile_width + 1, total, is_query & (row < QUERIES))

    if QUERIES == 0 or PARTIALS is None:
        last = tl.minimum(first + QUERIES, count) if QUERIES else first + 1
        for again in range(first, tl.where(is_done, first, last)):
            # Other threads have stored to the same output.
            tl.debug_barrier()
            attend_exactly(
                _of_query(Q, q_head_stride, q_position_stride, tl.cast(again, tl.int32), positions), keys, values,
                _of_query(MASK, mask_head_stride, mask_position_stride, tl.cast(again, tl.int32), positions)
                if MASK_VARIES else MASK,
                mask_stride, mask_length, start, end, scale, _sink_of(SINKS, first_head + again // positions),
                OUT + (before + again) * HEAD.width, HEAD,
            )  # fmt: skip


class Passes(NamedTuple):
    launches: list[Launch]
    partial_count: int
    """The floats of memory that they need between them. It is 0 for a launch that takes None as PARTIALS."""


class Shape(NamedTuple):
    batch: int
    heads: int
    """Of keys and values."""
    group: int
    """The heads of queries for each of those."""
    positions: int
    """The length of the query."""


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    """The interpreter counts, so that tests see what an H100 would get."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        return bool(INTERPRETED) or nvidia_capability() == 90


def splits_for(device: torch.device, dtype: torch.dtype, head: Head, shape: Shape, tokens: int | None) -> int | None:
    """None for one launch, whose tiles need more shared memory than most other GPUs have."""
    if suits_one_launch(head, tokens, dtype) and _is_hopper(device):
        return None
    tiling = tiling_for(head, shape.group * shape.positions)
    return split_count(tiling, _programs(tiling, shape), sm_count(device), tokens, dtype)


def _programs(tiling: Tiling, shape: Shape) -> int:
    return shape.batch * shape.heads * -(-shape.group * shape.positions // tiling.queries)


def plan_passes(
    kernel: Any, device: torch.device, head: Head, shape: Shape, splits: int | None, **bound: Any
) -> Passes:
    tiling = tiling_for(head, shape.group * shape.positions, splits is None)
    queries = shape.batch * shape.heads * shape.group * shape.positions
    bound |= {"heads": shape.heads, "group": shape.group, "positions": shape.positions, "splits": splits or 0}
    bound |= {"HEAD": head, "launch_pdl": True}
    first = {"QUERIES": tiling.queries, "TILE": tiling.tokens, "num_warps": tiling.warps}
    first |= {"num_stages": 1} if torch.version.hip else {"num_stages": tiling.stages}
    if tiling.registers and not torch.version.hip:
        first["maxnreg"] = tiling.registers
    if splits is None:
        return Passes([Launch(kernel, (_programs(tiling, shape),), device, **bound, **first)], 0)
    launches = [Launch(kernel, (_programs(tiling, shape), splits), device, **bound, **first)] if splits else []
    # Each turn of the second pass waits for memory, so one should do. Two sizes keep the compiles few.
    tile = 16 if splits <= 16 else 8192 // head.tile_width
    launches.append(Launch(kernel, (queries,), device, **bound, QUERIES=0, TILE=tile, num_stages=1))
    return Passes(launches, max(queries * splits * head.partial_size, 4))
