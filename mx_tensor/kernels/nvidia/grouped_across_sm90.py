"""Each expert's rows times its MXFP4 weight, summed across the blocks, as the input's gradient needs. For bfloat16.

As in `tile_sm90`, the weights are the left operand and are decoded in registers. They are read transposed, 16 bits at a
time, so a register holds four neighbours from each of two rows, and a warp holds one block of each row. Every row has
its own scale, so a first kernel lays the scales out as each thread needs them.

This decode is complete: it saturates, and takes any scale.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ..common import blocks
from ..common.arguments import with_rows_aligned
from ..common.heuristics import ACROSS_TILE
from ..common.launch import Launch
from ..common.primitives import let_next_kernel_start, narrow, wait_for_inputs
from ..common.triton_internals import barrier, gl, gluon, hopper, keep_alive, mbarrier, tma_load
from ..gemm import groups
from . import decode, operands
from .tile_sm90 import store_transposed
from .tma import Tiling, tensor_map

STEP = gl.constexpr(ACROSS_TILE.k)
"""Rows of the weight that are summed at a time."""


@triton.jit(do_not_specialize=["N", "count", "scale_stride"])
def _deal_scales(SCALE: tl.tensor, FACTORS: tl.tensor, N: tl.tensor, count: tl.tensor, scale_stride: tl.tensor) -> None:
    """FACTORS is [experts, steps, blocks, STEP]. In each step, the rows of one thread follow those of another."""
    wait_for_inputs()
    let_next_kernel_start()
    steps, place = tl.cdiv(N, STEP), tl.arange(0, STEP)[None, :]
    expert, first = (tl.program_id(0) // steps).to(tl.int64), tl.program_id(0) % steps * STEP
    row, block = (
        first + place % 2 + place // 2 % 8 * 8 + place // 16 * 2,
        tl.program_id(1) * 32 + tl.arange(0, 32)[:, None],
    )
    scale = tl.load(SCALE + (expert * N + row) * scale_stride + block, (row < N) & (block < count), 0).to(tl.int32)
    # Past its last row lies the next expert, whose NaN must not count.
    factor = narrow(tl.where(row < N, blocks.scale_values(scale), 0.0), tl.bfloat16)
    tl.store(FACTORS + (tl.program_id(0).to(tl.int64) * count + block) * STEP + place, factor, block < count)


@triton.constexpr_function
def _quad_layout(warps: int, columns: list[int], lanes: list[int]) -> gl.DistributedLinearLayout:
    """Of a tensor with a row for every four columns of the weight. Takes the columns' bases in registers and lanes."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, column] for column in columns],
        lane_bases=[*([0, column] for column in lanes), [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8 << bit, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[8 * warps, 2 * max(columns + lanes)],
    )


@gluon.jit
def _operands(quads: gl.tensor, factors: gl.tensor, FMT: gl.constexpr, TOTAL: gl.constexpr) -> gl.tuple:
    """Two of [16 * warps, STEP]. In a warp, row 8 * j + g of the i-th is column 4 * g + 2 * i + j of its block."""
    WARPS: gl.constexpr = gl.num_warps()
    low, high = quads.to(gl.uint32).reshape(8 * WARPS, STEP // 2, 2).split()
    factors = factors.reshape(8 * WARPS, 4, STEP // 8).permute(0, 2, 1).reshape(8 * WARPS, STEP // 2)
    words = low | (high << 16)
    factors = gl.convert_layout(factors, words.type.layout, assert_trivial=True)
    both: gl.tuple = ()
    for index in gl.static_range(2):
        first, second = decode.saturated_pairs(words, factors, 8 * index, FMT)
        rows = gl.join(first, second).reshape(WARPS, 8, STEP, 2).permute(0, 3, 1, 2).reshape(16 * WARPS, STEP)
        both += (gl.convert_layout(rows, gl.DotOperandLayout(0, TOTAL, 2), assert_trivial=True),)
    return both


@gluon.jit
def _request(pipe: gl.tuple, slot: gl.tensor, step: gl.tensor, steps: gl.tensor) -> None:
    x_tiles, quad_tiles, xs, ws, ready, first_m, first_row, first_k = pipe
    mbarrier.expect(ready.index(slot), x_tiles.block_type.nbytes + quad_tiles.block_type.nbytes, step < steps)
    tma_load(quad_tiles, [first_row + step * STEP, first_k // 4], ready.index(slot), ws.index(slot), step < steps)
    tma_load(x_tiles, [first_m, step * STEP], ready.index(slot), xs.index(slot), step < steps)


@gluon.jit
def _tile(
    x_tiles: gl.base_value, weights: gl.tuple, Y: gl.tensor, place: gl.tuple, FMT: gl.constexpr, STAGES: gl.constexpr
) -> None:
    quad_tiles, FACTORS, N, K = weights
    expert, first_m, end, first_k = place
    WARPS: gl.constexpr = gl.num_warps()
    TILE_M: gl.constexpr = x_tiles.block_shape[0]
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TILE_M, 16])
    xs = gl.allocate_shared_memory(x_tiles.dtype, [STAGES, TILE_M, STEP], x_tiles.layout)
    ws = gl.allocate_shared_memory(gl.uint16, [STAGES, STEP, 8 * WARPS], quad_tiles.layout)
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(ready.index(slot), 1)
    pipe, steps, count = (
        (x_tiles, quad_tiles, xs, ws, ready, first_m, expert * N, first_k),
        (N + STEP - 1) // STEP,
        K // 32,
    )
    for slot in gl.static_range(STAGES - 1):
        _request(pipe, slot, gl.to_tensor(slot), steps)

    DEALT: gl.constexpr = _quad_layout(WARPS, [1, 2, 4], [8, 16])
    block = gl.minimum(first_k // 32 + gl.arange(0, 8 * WARPS, gl.SliceLayout(1, DEALT)) // 8, count - 1)[:, None]
    FACTORS = FACTORS.to(gl.pointer_type(gl.uint32)) + expert.to(gl.int64) * steps * count * (STEP // 2)
    word = block * (STEP // 2) + gl.arange(0, STEP // 2, gl.SliceLayout(0, DEALT))[None, :]
    wait_for_inputs()
    next_factors = gl.load(FACTORS + word)

    zero = gl.zeros((16 * WARPS, TILE_M), gl.float32, TOTAL)
    low, high = hopper.warpgroup_mma_init(zero), hopper.warpgroup_mma_init(zero)
    slot, last_slot, phase = 0, STAGES - 1, 0
    gl.assume(steps > 0)
    for step in range(steps):
        mbarrier.wait(ready.index(slot), phase)
        quads = ws.index(slot).permute((1, 0)).load(_quad_layout(WARPS, [1, 8, 16, 32], [2, 4]))
        x, factors = xs.index(slot).permute((1, 0)), next_factors
        low = hopper.warpgroup_mma(_operands(quads, factors, FMT, TOTAL)[0], x, low, is_async=True)
        high = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (high,)))
        barrier()  # Every warp has finished with the slot before.
        _request(pipe, last_slot, step + (STAGES - 1), steps)
        next_factors = gl.load(FACTORS + gl.minimum(step + 1, steps - 1).to(gl.int64) * count * (STEP // 2) + word)
        high = hopper.warpgroup_mma(_operands(quads, factors, FMT, TOTAL)[1], x, high, is_async=True)
        low = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (low,)))
        last_slot = slot
        phase ^= slot == STAGES - 1
        slot = gl.where(slot == STAGES - 1, 0, slot + 1)
    first, second = hopper.warpgroup_mma_wait(0, (low, high))
    keep_alive(xs)
    for slot in gl.static_range(STAGES):
        mbarrier.invalidate(ready.index(slot))
    let_next_kernel_start()
    total = gl.join(first.to(gl.bfloat16), second.to(gl.bfloat16)).reshape(WARPS, 2, 8, TILE_M, 2)
    store_transposed(Y, total.permute(0, 2, 4, 1, 3).reshape(32 * WARPS, TILE_M), first_m, first_k, end, K // 32 * 32)


@gluon.jit(do_not_specialize=["M", "N", "K", "experts"])
def _grouped_across_sm90(
    x_tiles: gl.base_value,
    short_tiles: gl.base_value,
    quad_tiles: gl.base_value,
    FACTORS: gl.tensor,
    OFFSETS: gl.tensor,
    Y: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    experts: gl.tensor,
    SLOTS: gl.constexpr,
    FMT: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    TILE_M: gl.constexpr = x_tiles.block_shape[0]
    WIDTH: gl.constexpr = 32 * gl.num_warps()
    # Only the factors need a wait: `_deal_scales` lets this kernel start when all before it have finished.
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    across = (K + WIDTH - 1) // WIDTH
    expert, first_m, end, column = groups.locate(OFFSETS, gl.arange(0, SLOTS, ONE_EACH), experts, M, across, TILE_M)
    weights, place = (quad_tiles, FACTORS, N, K), (expert, first_m, end, column * WIDTH)
    if first_m >= end:
        wait_for_inputs()
    elif expert == experts:
        wait_for_inputs()
        zeros = gl.zeros((WIDTH, TILE_M), gl.bfloat16, gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1]))
        store_transposed(Y, zeros, first_m, column * WIDTH, end, K // 32 * 32)
    elif end - first_m <= short_tiles.block_shape[0]:
        _tile(short_tiles, weights, Y, place, FMT, STAGES)
    else:
        _tile(x_tiles, weights, Y, place, FMT, STAGES)


class _Plan(NamedTuple):
    deal: Launch
    multiply: Launch
    inputs: Tiling
    short_inputs: Tiling
    quads: Tiling
    factor_count: int


@functools.lru_cache(maxsize=1024)
def _plan(device: torch.device, matmul: Matmul, experts: int, has_offsets: bool, strides: tuple[Any, ...]) -> _Plan:
    (m, n, k, dtype), tiles = matmul[:4], ACROSS_TILE
    steps, count = experts * triton.cdiv(n, tiles.k), k // 32
    scales = {"N": n, "count": count, "scale_stride": strides[2]}
    bound: dict[str, Any] = {
        "M": m,
        "N": n,
        "K": k,
        "experts": experts,
        "SLOTS": groups.group_slots(experts if has_offsets else 1),
    }
    bound |= {"FMT": matmul.settings.weight, "STAGES": tiles.stages, "num_warps": tiles.warps}
    grid = (groups.most_row_tiles(m, experts, tiles.m, has_offsets) * triton.cdiv(k, tiles.n),)
    return _Plan(
        Launch(_deal_scales, (steps, triton.cdiv(count, 32)), device, **scales, launch_pdl=True),
        Launch(_grouped_across_sm90, grid, device, **bound, maxnreg=tiles.registers, launch_pdl=True),
        Tiling(dtype, (m, n), strides[0], (tiles.m, tiles.k)),
        Tiling(dtype, (m, n), strides[0], (tiles.m // 4, tiles.k)),
        Tiling(torch.uint16, (experts * n, k // 4), strides[1] // 2, (tiles.k, tiles.n // 4)),
        steps * count * tiles.k,
    )


def multiply(x: torch.Tensor, weight: Parts, offsets: torch.Tensor | None, matmul: Matmul) -> torch.Tensor:
    """`x` is [m, n], with n a multiple of 8. The parts are [experts, n, bytes], in whole blocks of 32."""
    x, fmt = with_rows_aligned(x, 16), matmul.settings.weight
    data, scale = operands.aligned_weight(weight.map(lambda part: part.flatten(0, 1)), fmt).blocks
    plan = _plan(
        x.device, matmul, len(weight.data), offsets is not None, (x.stride(0), data.stride(0), scale.stride(0))
    )
    factors, out = x.new_empty(plan.factor_count), x.new_empty(matmul.m, matmul.k)
    plan.deal(scale, factors)
    inputs = (tensor_map(tiling, x.data_ptr()) for tiling in (plan.inputs, plan.short_inputs))
    plan.multiply(*inputs, tensor_map(plan.quads, data.data_ptr()), factors, offsets, out)
    return out
