"""The two passes as launches of one kernel, which has only to say where a head's operands are."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..common.launch import Launch, sm_count
from ..common.primitives import widen
from .join import join_splits
from .splits import attend_to_split
from .tiling import LEAST_TOKENS_IN_A_SPLIT, ROWS, Head, Tiling, split_count, tiling_for

_ROWS, _LEAST_TOKENS = tl.constexpr(ROWS), tl.constexpr(LEAST_TOKENS_IN_A_SPLIT)


@triton.jit
def place_of(heads: tl.tensor, queries: tl.tensor, QUERIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sequence, its head of keys, and the first of its queries among all that share that head."""
    tiles = (queries + QUERIES - 1) // QUERIES
    place = tl.program_id(0) // tiles
    return (place // heads).to(tl.int64), (place % heads).to(tl.int64), tl.program_id(0) % tiles * QUERIES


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
    """The first pass, or the second if TILE is 0, over the tokens from `start` to `end`.

    `Q` and `MASK` point to this sequence's. The mask's strides for heads and positions count only if it varies.
    `OUT` is contiguous.
    """
    sequence, kv_head, first = place_of(heads, group * positions, QUERIES)
    before = (sequence * heads + kv_head) * group * positions
    if TILE == 0:
        query = first
        masked = first
    else:
        query = first + tl.arange(0, _ROWS)[:, None] % QUERIES
        masked = tl.minimum(first + tl.arange(0, QUERIES)[:, None], group * positions - 1)
    head = kv_head * group + query // positions
    queries = Q + head * q_head_stride + (query % positions).to(tl.int64) * q_position_stride
    partials = PARTIALS + (before + query) * splits * HEAD.partial_size
    if MASK_VARIES:
        mask = MASK + (kv_head * group + masked // positions) * mask_head_stride
        mask += (masked % positions).to(tl.int64) * mask_position_stride
    else:
        mask = MASK
    # A graph's grid is for any length.
    splits = tl.minimum(splits, (end - start + _LEAST_TOKENS - 1) // _LEAST_TOKENS)

    if TILE == 0:
        sink = tl.full((), float("-inf"), tl.float32) if SINKS is None else widen(tl.load(SINKS + head))
        out = OUT + (before + query) * HEAD.width
        join_splits(
            queries, keys, values, mask, mask_stride, mask_length, start, end, scale, sink, partials, splits, out,
            HEAD,
        )  # fmt: skip
    elif tl.program_id(1) < splits:
        share = (end - start + splits * TILE - 1) // (splits * TILE) * TILE
        begin = start + tl.program_id(1) * share
        attend_to_split(
            queries, query < group * positions, keys, values, mask, mask_stride, mask_length, begin,
            tl.minimum(begin + share, end), scale, partials + tl.program_id(1) * HEAD.partial_size, HEAD, QUERIES, TILE,
        )  # fmt: skip


class Passes(NamedTuple):
    launches: list[Launch]
    partial_count: int
    """The floats of memory that they need between them."""


class Shape(NamedTuple):
    batch: int
    heads: int
    """Of keys and values."""
    group: int
    """The heads of queries for each of those."""
    positions: int
    """The length of the query."""


def splits_for(device: torch.device, dtype: torch.dtype, head: Head, shape: Shape, tokens: int | None) -> int:
    tiling = tiling_for(head, shape.group * shape.positions)
    return split_count(tiling, _programs(tiling, shape), sm_count(device), tokens, dtype)


def _programs(tiling: Tiling, shape: Shape) -> int:
    return shape.batch * shape.heads * -(-shape.group * shape.positions // tiling.queries)


def plan_passes(kernel: Any, device: torch.device, head: Head, shape: Shape, splits: int, **bound: Any) -> Passes:
    tiling = tiling_for(head, shape.group * shape.positions)
    queries = shape.batch * shape.heads * shape.group * shape.positions
    bound |= {"heads": shape.heads, "group": shape.group, "positions": shape.positions, "splits": splits}
    bound |= {"HEAD": head, "launch_pdl": True}
    first = {"QUERIES": tiling.queries, "TILE": tiling.tokens, "num_warps": tiling.warps}
    first |= {"num_stages": 1} if torch.version.hip else {"num_stages": tiling.stages}
    if tiling.registers and not torch.version.hip:
        first["maxnreg"] = tiling.registers
    launches = [Launch(kernel, (_programs(tiling, shape), splits), device, **bound, **first)] if splits else []
    launches.append(Launch(kernel, (queries,), device, **bound, QUERIES=1, TILE=0, num_stages=1))
    return Passes(launches, max(queries * splits * head.partial_size, 4))
