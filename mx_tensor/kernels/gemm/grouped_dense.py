"""Grouped matmuls of plain values, for any GPU. The operands may have any strides."""

import functools

import torch
import triton
import triton.language as tl

from ..common.launch import Launch
from ..common.primitives import narrow, plain_dot
from . import groups


@triton.jit
def _product(a: tl.tuple, b: tl.tuple, length: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """An operand is the start of each of its lines, which of those exist, and the stride along them."""
    a_lines, a_mask, a_step = a
    b_lines, b_mask, b_step = b
    total = tl.zeros((a_lines.shape[0], b_lines.shape[1]), tl.float32)
    for start in range(0, length, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a_lines + k[None, :].to(tl.int64) * a_step, a_mask & (k[None, :] < length), 0.0)
        right = tl.load(b_lines + k[:, None].to(tl.int64) * b_step, b_mask & (k[:, None] < length), 0.0)
        total = plain_dot(left, right, total)
    return total


@triton.jit(do_not_specialize=["M", "experts"])
def _times_dense_stack(
    X: tl.tensor,
    STACK: tl.tensor,
    ENDS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    experts: tl.tensor,
    expert_stride: tl.tensor,
    k_stride: tl.tensor,
    n_stride: tl.tensor,
    SLOTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert, first, end, tile = groups.locate(ENDS, tl.arange(0, SLOTS), experts, M, tl.cdiv(N, TILE_N), TILE_M)
    m = first.to(tl.int64) + tl.arange(0, TILE_M)[:, None]
    n = tile.to(tl.int64) * TILE_N + tl.arange(0, TILE_N)[None, :]
    columns = STACK + expert.to(tl.int64) * expert_stride + n * n_stride
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    if (first < end) & (expert < experts):
        total = _product((X + m * K, m < end, 1), (columns, n < N, k_stride), K, STEP)
    tl.store(Y + m * N + n, narrow(total, Y.dtype.element_ty), (m < end) & (n < N))


@triton.jit(do_not_specialize=["units"])
def _sum_over_dense_groups(
    A: tl.tensor,
    B: tl.tensor,
    ENDS: tl.tensor,
    Y: tl.tensor,
    units: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    a_step: tl.tensor,
    a_stride: tl.tensor,
    b_step: tl.tensor,
    b_stride: tl.tensor,
    UNIT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    down, across, tile = tl.cdiv(M, TILE_M), tl.cdiv(N, TILE_N), tl.program_id(0).to(tl.int64)
    group = tile // across // down
    first, count = groups.extent(ENDS, group, units)
    m = tile // across % down * TILE_M + tl.arange(0, TILE_M)[:, None]
    n = tile % across * TILE_N + tl.arange(0, TILE_N)[None, :]
    start = first.to(tl.int64) * UNIT
    a, b = (A + start * a_step + m * a_stride, m < M, a_step), (B + start * b_step + n * b_stride, n < N, b_step)
    total = _product(a, b, count * UNIT, STEP)
    tl.store(Y + (group * M + m) * N + n, narrow(total, Y.dtype.element_ty), (m < M) & (n < N))


def _tiles(dtype: torch.dtype, height: int) -> dict[str, int]:
    """They fit the 64 KB of shared memory that every GPU has."""
    side = 128 if dtype.itemsize == 2 else 64
    tile_m = min(side, max(16, triton.next_power_of_2(height)))
    return {"TILE_M": tile_m, "TILE_N": side, "STEP": 32, "num_warps": 8 if tile_m == 128 else 4, "num_stages": 4}


@functools.lru_cache(maxsize=1024)
def _plan_times_stack(
    device: torch.device, dtypes: tuple[torch.dtype, ...], m: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Launch:
    (experts, k, n), tiles = shape, _tiles(dtypes[0], 128)
    grid = (groups.most_row_tiles(m, experts, tiles["TILE_M"], True) * triton.cdiv(n, tiles["TILE_N"]),)
    bound = dict(zip(("expert_stride", "k_stride", "n_stride"), strides, strict=True), M=m, N=n, K=k, experts=experts)
    return Launch(_times_dense_stack, grid, device, **bound, SLOTS=groups.group_slots(experts), **tiles)


def times_stack(x: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x[group] @ stack[expert]`, and zeros for the rows past the last group. Neither is empty."""
    out = x.new_empty(len(x), stack.shape[2], dtype=dtype)
    _plan_times_stack(x.device, (x.dtype, dtype), len(x), stack.shape, stack.stride())(x.contiguous(), stack, ends, out)
    return out


@functools.lru_cache(maxsize=1024)
def _plan_sum(
    device: torch.device, dtypes: tuple[torch.dtype, ...], rows: int, unit: int, shape: tuple[int, ...], *strides: int
) -> Launch:
    (count, m, n), tiles = shape, _tiles(dtypes[0], shape[1])
    grid = (count * triton.cdiv(m, tiles["TILE_M"]) * triton.cdiv(n, tiles["TILE_N"]),)
    bound = dict(zip(("a_step", "a_stride", "b_step", "b_stride"), strides, strict=True), M=m, N=n)
    return Launch(_sum_over_dense_groups, grid, device, **bound, units=rows // unit, UNIT=unit, **tiles)


def sum_over_groups(
    a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, unit: int, dtype: torch.dtype
) -> torch.Tensor:
    """`a[group].T @ b[group]` for each group. `ends` counts `unit` rows, which tells the compiler how groups align."""
    out = a.new_empty(len(ends), a.shape[1], b.shape[1], dtype=dtype)
    _plan_sum(a.device, (a.dtype, dtype), len(a), unit, out.shape, *a.stride(), *b.stride())(a, b, ends, out)
    return out
