"""fp4 or e4m3 weights times folded inputs on the fp8 tensor cores. They are folded in registers, never in memory.

A program stays on its SM and takes tile after tile. One warp requests the operands. Two groups of four warps
own half of a tile's weight rows each, and take turns: one multiplies while the other decodes.
"""

from collections.abc import Callable

import torch
import triton.language as tl

from ...numerics.settings import Matmul
from ..common.heuristics import FP8_TILE, ceil_div, program_count
from ..common.launch import Launch, sm_count
from ..common.permute import deal_to_threads, join4
from ..common.primitives import as_bits, let_next_kernel_start, wait_for_inputs, widen
from ..common.triton_internals import gl, gluon, hopper, mbarrier, tma_load, tma_store, tma_store_wait
from ..nvidia.operands import places, thread_layout, unzip
from ..nvidia.tma import Tiling, tensor_map
from .fold import Folded, padded_rows
from .fold_rows import headroom
from .fold_words import fp4_table, fp4_to_e4m3, lower_e4m3, vouching_carries

TILE_M, TILE_N, TILE_K, FP8_STAGES = map(gl.constexpr, (FP8_TILE.m, FP8_TILE.n, FP8_TILE.k, FP8_TILE.stages))
PIECE = gl.constexpr(64)
"""Input rows for each wgmma. Two such sums fit in the registers beside the totals."""
BAND = gl.constexpr(4)
"""Tiles are taken in bands of this many along the input, so that those in progress share what is in the cache."""
TOTAL = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PIECE.value, 32]))


@gluon.jit
def _tile_count(M: gl.tensor, N: gl.tensor) -> gl.tensor:
    return (M + TILE_M - 1) // TILE_M * ((N + TILE_N - 1) // TILE_N)


@gluon.jit
def _corner(tile: gl.tensor, M: gl.tensor, N: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    down, across = (M + TILE_M - 1) // TILE_M, (N + TILE_N - 1) // TILE_N
    first = tile // (BAND * across) * BAND
    height, rest = gl.minimum(down - first, BAND), tile % (BAND * across)
    return (first + rest % height) * TILE_M, rest // height * TILE_N


@gluon.jit
def _produce(
    x_tiles: gl.base_value, word_tiles: gl.base_value, pipe: gl.tuple, M: gl.tensor, N: gl.tensor, blocks: gl.tensor
) -> None:
    xs, ws, ready, free = pipe
    STAGES: gl.constexpr = xs.shape[0]
    slot, phase = 0, 1
    for tile in range(gl.program_id(0), _tile_count(M, N), gl.num_programs(0)):
        first_m, first_n = _corner(tile, M, N)
        for block in range(0, blocks, 4):
            mbarrier.wait(free.index(slot), phase)
            mbarrier.expect(ready.index(slot), x_tiles.block_type.nbytes + word_tiles.block_type.nbytes)
            tma_load(word_tiles, [first_n, block * (ws.shape[2] // 4)], ready.index(slot), ws.index(slot))
            tma_load(x_tiles, [first_m, block * 32], ready.index(slot), xs.index(slot))
            phase ^= slot == STAGES - 1
            slot = (slot + 1) % STAGES


@gluon.jit
def _spoils(words: gl.tuple, depth: gl.tensor) -> gl.tensor:
    """Whether each thread's block of e4m3 spoils its row."""
    codes, carries = gl.zeros_like(words[0]), gl.zeros_like(words[0])
    for index in gl.static_range(len(words)):
        codes, carries = codes | words[index], carries | vouching_carries(words[index], depth)
    return (depth != 0) & (codes & 0x7F7F7F7F != 0) & (carries & 0x80808080 == 0)


@gluon.jit
def _fold_operand(words: gl.tuple, depth: gl.tensor, FMT: gl.constexpr) -> gl.tensor:
    if FMT.bits == 4:
        low, high = fp4_table(depth)
        low, high = join4(low, low, low, low), join4(high, high, high, high)
        fours = fp4_to_e4m3(join4(words[0], words[1], words[2], words[3]), low, high)
    else:
        even, odd = join4(words[0], words[2], words[4], words[6]), join4(words[1], words[3], words[5], words[7])
        depths = join4(depth, depth, depth, depth)
        fours = tl.interleave(lower_e4m3(even, depths), lower_e4m3(odd, depths))
    codes = join4(fours.to(gl.uint8), (fours >> 8).to(gl.uint8), (fours >> 16).to(gl.uint8), (fours >> 24).to(gl.uint8))
    weights = deal_to_threads(codes.to(gl.float8e4nv, bitcast=True), 32, 4)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, TOTAL, 4), assert_trivial=True)
    # This copy cannot be moved, so the decode is not put off into the group's turn.
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], gl.float8e4nv, False, 4)


@gluon.jit
def _start_piece(
    weights: gl.tensor, x: gl.base_value, INDEX: gl.constexpr, old: gl.tensor, keep: gl.tensor
) -> gl.base_value:
    return hopper.warpgroup_mma(
        weights, x.slice(INDEX * PIECE, PIECE).permute((1, 0)), old, use_acc=keep, is_async=True
    )


@gluon.jit
def _add_now(total: gl.tensor, part: gl.tensor) -> gl.tensor:
    return tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [total, part], gl.float32, False, 1)


@gluon.jit
def _consume(
    pipe: gl.tuple,
    outputs: gl.tuple,
    scales: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    FMT: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    xs, ws, ready, free = pipe
    y_tiles, ys, x_scales, turns = outputs[0], outputs[1].index(HALF), outputs[2].index(HALF), outputs[3]
    SCALE, ROW_SCALE, MARKED, BIAS, blocks, scale_stride = scales
    STAGES: gl.constexpr = xs.shape[0]
    ROWS: gl.constexpr = TILE_N // 2
    slot, phase, turn = 0, 0, 1 - HALF
    # False, but not to the compiler. It then reuses a sum's registers, where it would take a third set and spill.
    never = M < 0
    zero = gl.zeros((ROWS, PIECE), gl.float32, TOTAL)
    for tile in range(gl.program_id(0), _tile_count(M, N), gl.num_programs(0)):
        first_m, first_n = _corner(tile, M, N)
        first_n += ROWS * HALF
        row, thread = places(ROWS, 1)
        row = gl.minimum(first_n + row, N - 1)
        top = (as_bits(gl.load(ROW_SCALE + row)) >> 23) + headroom(FMT)
        scale_rows = SCALE + row.to(gl.int64) * scale_stride
        next_scale = gl.load(scale_rows + gl.minimum(thread, blocks - 1)).to(gl.int32)
        m = first_m + gl.arange(0, TILE_M, gl.BlockedLayout([1], [32], [4], [0]))
        x_scales.store(gl.load(ROW_SCALE + padded_rows(N) + m, m < M, 0.0))

        a, b, c, d = zero, zero, zero, zero
        for block in range(0, blocks, 4):
            depth = top - next_scale
            next_scale = gl.load(scale_rows + gl.minimum(block + 4 + thread, blocks - 1)).to(gl.int32)
            mbarrier.wait(ready.index(slot), phase)
            words = unzip(ws.index(slot).slice(ROWS * HALF, ROWS).load(thread_layout(ROWS, 4, FMT.bits)))
            # Marking takes the codes, which the survey does not read. One tile for each weight row is enough.
            if FMT.bits == 8 and first_m == 0:
                gl.store(MARKED + row + gl.zeros_like(thread), 1, _spoils(words, depth))
            weights = _fold_operand(words, depth, FMT)
            mbarrier.wait(turns.index(HALF), turn)
            first = _start_piece(weights, xs.index(slot), 0, zero, False)
            second = _start_piece(weights, xs.index(slot), 1, zero, False)
            part = hopper.warpgroup_mma_wait(1, (first,))
            a = _add_now(a, part)
            third = _start_piece(weights, xs.index(slot), 2, part, never)
            part = hopper.warpgroup_mma_wait(1, (second,))
            b = _add_now(b, part)
            fourth = _start_piece(weights, xs.index(slot), 3, part, never)
            mbarrier.arrive(turns.index(1 - HALF))
            c = _add_now(c, hopper.warpgroup_mma_wait(1, (third,)))
            part = hopper.warpgroup_mma_wait(0, (fourth,))
            mbarrier.arrive(free.index(slot))
            d += part
            turn ^= 1
            phase ^= slot == STAGES - 1
            slot = (slot + 1) % STAGES

        n = gl.minimum(first_n + gl.arange(0, ROWS, gl.SliceLayout(1, TOTAL)), N - 1)
        row_scale = gl.load(ROW_SCALE + n)[:, None]
        tma_store_wait(0)
        for index in gl.static_range(4):
            x_scale = x_scales.slice(index * PIECE, PIECE).load(gl.SliceLayout(0, TOTAL))[None, :]
            total = (a, b, c, d)[index] * row_scale * x_scale
            if BIAS is not None:
                total += widen(gl.load(BIAS + n))[:, None]
            ys.slice(index * PIECE, PIECE).store(total.to(ys.dtype).permute(1, 0))
        hopper.fence_async_shared()
        tma_store(y_tiles, [first_m, first_n], ys)
    tma_store_wait(0)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.base_value:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["M", "N", "blocks", "scale_stride"])
def _gemm_fp8_sm90(
    x_tiles: gl.base_value,
    word_tiles: gl.base_value,
    y_tiles: gl.base_value,
    SCALE: gl.tensor,
    BIAS: gl.tensor,
    ROW_SCALE: gl.tensor,
    MARKED: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    blocks: gl.tensor,
    scale_stride: gl.tensor,
    FMT: gl.constexpr,
) -> None:
    # Shared memory holds one stage fewer of the wider weights.
    STAGES: gl.constexpr = FP8_STAGES - (FMT.bits == 8)
    xs = gl.allocate_shared_memory(x_tiles.dtype, [STAGES, TILE_M, TILE_K], x_tiles.layout)
    ws = gl.allocate_shared_memory(gl.uint32, [STAGES, TILE_N, TILE_K * FMT.bits // 32], word_tiles.layout)
    ys = gl.allocate_shared_memory(y_tiles.dtype, [2, TILE_M, TILE_N // 2], y_tiles.layout)
    x_scales = gl.allocate_shared_memory(gl.float32, [2, TILE_M], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    pipe = xs, ws, _barriers(STAGES, 1), _barriers(STAGES, 2)
    outputs, scales = (y_tiles, ys, x_scales, _barriers(2, 1)), (SCALE, ROW_SCALE, MARKED, BIAS, blocks, scale_stride)
    wait_for_inputs()
    let_next_kernel_start()  # Not before the wait: `repair` may read the marks as soon as it starts.
    gl.warp_specialize(
        [
            (_consume, (pipe, outputs, scales, M, N, FMT, gl.constexpr(0))),
            (_consume, (pipe, outputs, scales, M, N, FMT, gl.constexpr(1))),
            (_produce, (x_tiles, word_tiles, pipe, M, N, blocks)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def plan(device: torch.device, folded: Folded, matmul: Matmul, strides: tuple[int, int]) -> Callable[..., torch.Tensor]:
    """The rows of the weight's data start at multiples of 16 bytes, and their number is a multiple of 8."""
    (m, n, k), (tile_m, tile_n, tile_k), fmt = matmul[:3], FP8_TILE[:3], matmul.settings.weight
    blocks, (rows, padded), dtype = ceil_div(k, 32), folded.inputs.shape, folded.exact_inputs.dtype
    launch = Launch(
        _gemm_fp8_sm90,
        (min(sm_count(device), program_count(FP8_TILE, m, n)),),
        device,
        *(folded.row_scale, folded.marked),
        M=m,
        N=n,
        blocks=blocks,
        scale_stride=strides[1],
        FMT=fmt,
        num_warps=FP8_TILE.warps,
        maxnreg=FP8_TILE.registers,
        launch_pdl=True,
    )
    inputs, offset = Tiling(torch.float8_e4m3fn, (rows, padded), padded, (tile_m, tile_k)), folded.inputs.offset
    words = Tiling(torch.uint32, (n, fmt.bits * blocks), strides[0] // 4, (tile_n, tile_k * fmt.bits // 32))
    outputs = Tiling(dtype, (m, n), n, (tile_m, tile_n // 2))

    def multiply(
        scratch: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        out = scratch.new_empty((m, n), dtype=dtype)
        x_tiles, word_tiles = tensor_map(inputs, scratch.data_ptr() + offset), tensor_map(words, data.data_ptr())
        launch(x_tiles, word_tiles, tensor_map(outputs, out.data_ptr()), scale, bias, scratch=scratch)
        return out

    return multiply
