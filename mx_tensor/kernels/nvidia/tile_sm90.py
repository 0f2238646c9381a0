"""One tile of a 16-bit matmul on wgmma, for the dense kernel and the grouped one.

It computes the transpose, so that the weights are the left operand and reach the tensor cores from registers. One
slice is decoded while the one before it is multiplied. TMA feeds a ring of buffers in shared memory.
"""

from typing import Any

import torch
import triton

from ...numerics.settings import Matmul
from ..common.heuristics import Tiles, loads_own_words, word_slots
from ..common.primitives import let_next_kernel_start, wait_for_inputs
from ..common.triton_internals import barrier, gl, gluon, keep_alive, mbarrier, tma_load
from . import operands, wgmma
from .operands import SLICE
from .tma import Tiling

_word_slots = triton.constexpr_function(word_slots)


@gluon.jit
def _request_words(pipe: gl.tuple, slot: gl.tensor, step: gl.tensor, end: gl.tensor) -> None:
    x_tiles, word_tiles, xs, ws, ready, _, first_n = pipe
    X_BYTES: gl.constexpr = xs.shape[0] // ready.shape[0] * x_tiles.block_type.nbytes
    if word_tiles is None:
        mbarrier.expect(ready.index(slot), X_BYTES, step < end)
    else:
        mbarrier.expect(ready.index(slot), X_BYTES + word_tiles.block_type.nbytes, step < end)
        corner = [first_n, step * ws.shape[2]]
        tma_load(word_tiles, corner, ready.index(slot), ws.index(step % ws.shape[0]), step < end)


@gluon.jit
def _request_inputs(pipe: gl.tuple, slot: gl.tensor, step: gl.tensor, end: gl.tensor, PIECES: gl.constexpr) -> None:
    x_tiles, _, xs, _, ready, first_m, _ = pipe
    BOXES: gl.constexpr = xs.shape[0] // ready.shape[0]
    for box in gl.static_range(BOXES):
        corner = [first_m + box % PIECES * xs.shape[1], (step * (BOXES // PIECES) + box // PIECES) * xs.shape[2]]
        tma_load(x_tiles, corner, ready.index(slot), xs.index(slot * BOXES + box), step < end)


@gluon.jit
def _refill(pipe: gl.tuple, slot: gl.tensor, step: gl.tensor, end: gl.tensor, PIECES: gl.constexpr) -> None:
    barrier()  # Every warp has finished with the slot.
    _request_words(pipe, slot, step, end)
    _request_inputs(pipe, slot, step, end, PIECES)


@gluon.jit
def _slice_of_inputs(pipe: gl.tuple, slot: gl.tensor, INDEX: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    _, _, xs, _, ready, _, _ = pipe
    BOXES: gl.constexpr = xs.shape[0] // ready.shape[0]
    FIRST: gl.constexpr = INDEX * SLICE // xs.shape[2] * PIECES
    pieces: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        pieces += (xs.index(slot * BOXES + FIRST + piece).slice(INDEX * SLICE % xs.shape[2], SLICE, 1),)
    return pieces


@gluon.jit
def _multiply(
    sources: gl.tuple,
    share: gl.tuple,
    FMT: gl.constexpr,
    TILE_N: gl.constexpr,
    TILE_K: gl.constexpr,
    STAGES: gl.constexpr,
    VECTOR: gl.constexpr,
    RAGGED: gl.constexpr,
    PIECES: gl.constexpr,
    EXACT: gl.constexpr,
) -> gl.tuple:
    """Without `word_tiles`, threads load their own words. TMA is slow with the 48-byte runs of fp6."""
    x_tiles, word_tiles, DATA, SCALE, TENSOR_SCALE, N, K, data_vectors, scale_stride = sources
    first_m, first_n, first, end = share
    TILE_M: gl.constexpr = x_tiles.block_shape[0]
    BOX_K: gl.constexpr = x_tiles.block_shape[1]
    RUN: gl.constexpr = TILE_K * FMT.bits // 128
    RUN_BLOCKS: gl.constexpr = TILE_K // 128
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TILE_M, 16])
    xs = gl.allocate_shared_memory(x_tiles.dtype, [STAGES * PIECES * TILE_K // BOX_K, TILE_M, BOX_K], x_tiles.layout)
    if word_tiles is None:
        ws: gl.constexpr = None
    else:
        ws = gl.allocate_shared_memory(gl.uint32, [_word_slots(STAGES), TILE_N, 4 * RUN], word_tiles.layout)
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(ready.index(slot), 1)
    pipe = x_tiles, word_tiles, xs, ws, ready, first_m, first_n

    blocks = (K + 31) // 32
    row, place = operands.places(TILE_N, VECTOR)
    n = gl.minimum(first_n + row, N - 1).to(gl.int64)
    data_rows = DATA.to(gl.pointer_type(gl.uint32)) + n * data_vectors * VECTOR
    word, row_words = place // VECTOR * RUN + place % VECTOR, blocks * FMT.bits // VECTOR * VECTOR
    row, thread = operands.places(TILE_N, 1)
    scale_rows, block = SCALE + gl.minimum(first_n + row, N - 1).to(gl.int64) * scale_stride, thread * RUN_BLOCKS

    # The weights need no wait: the activation cast lets this one start only when all before it have finished.
    for slot in gl.static_range(STAGES - 1):
        _request_words(pipe, slot, first + slot, end)
    next_scales = operands.load_scales(scale_rows, block, first * (4 * RUN_BLOCKS), blocks, RUN_BLOCKS, RAGGED, FMT)
    if FMT.has_tensor_scale:
        tensor_scale = gl.load(
            TENSOR_SCALE + gl.minimum(first_n + gl.arange(0, TILE_N, gl.SliceLayout(1, TOTAL)), N - 1)
        )
    if word_tiles is None:
        next_words = operands.load_runs(data_rows, word, first * (4 * RUN), row_words, RUN, RAGGED)
    wait_for_inputs()
    for slot in gl.static_range(STAGES - 1):
        _request_inputs(pipe, slot, first + slot, end, PIECES)

    totals = wgmma.resumed((gl.zeros((TILE_N, TILE_M), gl.float32, TOTAL),) * PIECES)
    slot, last_slot, phase = 0, STAGES - 1, 0
    gl.assume(first < end)  # Given a way around the loop, the assembler may wait for each wgmma in it.
    for step in range(first, end):
        scales, next_block = next_scales, gl.minimum(step + 1, end - 1) * (4 * RUN_BLOCKS)
        if word_tiles is None:
            words = next_words
            if step + 1 < end:
                next_words = operands.load_runs(data_rows, word, (step + 1) * (4 * RUN), row_words, RUN, RAGGED)
                next_scales = operands.load_scales(scale_rows, block, next_block, blocks, RUN_BLOCKS, RAGGED, FMT)
        if STAGES == 2:
            # With a single slot to spare, it must be refilled at once, so the step before ended with a full wait.
            _refill(pipe, last_slot, step + 1, end, PIECES)
        mbarrier.wait(ready.index(slot), phase)
        if word_tiles is not None:
            words = ws.index(step % ws.shape[0]).load(operands.thread_layout(TILE_N, gl.num_warps(), RUN))
            words = operands.unzip(words)
        if EXACT and RAGGED and FMT.bits == 8:
            words = operands.without_padding(words, K - step * TILE_K - block * 32)
        for index in gl.static_range(TILE_K // SLICE):
            weights = operands.decode_slice(words, scales, index, FMT, xs.dtype, EXACT)
            weights = gl.convert_layout(weights, gl.DotOperandLayout(0, TOTAL, 2), assert_trivial=True)
            totals = wgmma.add(weights, _slice_of_inputs(pipe, slot, index, PIECES), totals)
            if index == 0 and STAGES > 2:
                _refill(pipe, last_slot, step + (STAGES - 1), end, PIECES)
            if index == 0 and word_tiles is not None:
                # After the refill, whose fence would wait for this load.
                next_scales = operands.load_scales(scale_rows, block, next_block, blocks, RUN_BLOCKS, RAGGED, FMT)
        if STAGES == 2:
            totals = wgmma.resumed(wgmma.wait_for_all(totals, 0))
        last_slot = slot
        phase ^= slot == STAGES - 1
        slot = gl.where(slot == STAGES - 1, 0, slot + 1)
    results = wgmma.wait_for_all(totals, 0)
    keep_alive(xs)
    for slot in gl.static_range(STAGES):
        mbarrier.invalidate(ready.index(slot))
    if EXACT:
        return results
    else:
        whole: gl.tuple = ()
        for piece in gl.static_range(PIECES):
            whole += (
                operands.restored(
                    results[piece], tensor_scale[:, None] if FMT.has_tensor_scale else None, FMT, xs.dtype
                ),
            )
        return whole


@gluon.jit
def checked_matmul(
    sources: gl.tuple,
    share: gl.tuple,
    FMT: gl.constexpr,
    TILE_N: gl.constexpr,
    TILE_K: gl.constexpr,
    STAGES: gl.constexpr,
    VECTOR: gl.constexpr,
    RAGGED: gl.constexpr,
    PIECES: gl.constexpr,
) -> gl.tuple:
    """A tile of the transposed matmul, in PIECES along the input, by the fast decode if that serves."""
    totals = _multiply(sources, share, FMT, TILE_N, TILE_K, STAGES, VECTOR, RAGGED, PIECES, False)
    let_next_kernel_start()
    # A weight that is not finite spoils its row's total for every input, so a few inputs tell.
    column = gl.arange(0, totals[0].shape[1], gl.SliceLayout(0, totals[0].type.layout))[None, :]
    if not FMT.has_tensor_scale and not operands.is_finite(gl.where(column < 8, totals[0], 0.0)):
        totals = _multiply(sources, share, FMT, TILE_N, TILE_K, 2, VECTOR, RAGGED, PIECES, True)
    return totals


@gluon.jit
def store_transposed(
    OUT: gl.tensor, tile: gl.tensor, first_m: gl.tensor, first_n: gl.tensor, M: gl.tensor, N: gl.tensor
) -> None:
    VECTOR: gl.constexpr = 128 // tile.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [8, 4], [1, gl.num_warps()], [0, 1])
    n = first_n + gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    m = first_m + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(OUT + m.to(gl.int64) * N + n, gl.convert_layout(tile, LAYOUT), (m < M) & (n < N))


def input_box(tiles: Tiles) -> tuple[int, int]:
    """What TMA copies at a time. Where one wgmma spans the pieces, they must be adjacent within each slice."""
    return tiles.m // tiles.pieces, SLICE.value if tiles.pieces > 1 and wgmma.WRITTEN_OUT else tiles.k


def bind(tiles: Tiles, matmul: Matmul, experts: int, strides: tuple[int, int]) -> tuple[dict[str, Any], Tiling | None]:
    """The arguments of a kernel around `checked_matmul`, and TMA's view of the weights, which have these strides."""
    (m, n, k), fmt, (data_stride, scale_stride) = matmul[:3], matmul.settings.weight, strides
    vector = operands.vector_words(fmt.bits, k, tiles.k, data_stride)
    bound = {"M": m, "N": n, "K": k, "FMT": fmt, "data_vectors": data_stride // (4 * vector)}
    bound |= {"scale_stride": scale_stride, "TILE_N": tiles.n, "TILE_K": tiles.k, "STAGES": tiles.stages}
    bound |= {"VECTOR": vector, "RAGGED": k % tiles.k != 0, "PIECES": tiles.pieces}
    bound |= {"num_warps": tiles.warps, "maxnreg": tiles.registers, "launch_pdl": True}
    shape, tile = (experts * n, triton.cdiv(k, 32) * fmt.bits), (tiles.n, tiles.k * fmt.bits // 32)
    return bound, None if loads_own_words(fmt.bits) else Tiling(torch.uint32, shape, data_stride // 4, tile)
