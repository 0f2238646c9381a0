"""The matmul for a few input rows, on mma.sync, in a single kernel.

A program owns 16 weight rows and up to 8 of the input's, and its warps share out the summed axis, so even a small
layer fills the GPU. Every program reads whole input rows, which is why this stops paying as rows are added.

The instruction multiplies by 8 columns. With fewer input rows than that, each row spreads consecutive slices over
several columns, so that a thread loads and reorders less of it. Each slice of weights then adds to a total of its
own, of which only the matching column is kept.
"""

import functools
from collections.abc import Callable

import torch
import triton

from ...numerics.parts import Parts, stored_lengths
from ...numerics.settings import Matmul
from ..cast import activation_cast
from ..common.arguments import PackedCall, rows_are_aligned
from ..common.heuristics import GEMV_TILE, gemv_tiles
from ..common.launch import Launch, by_address, sm_count
from ..common.permute import deal_to_threads, pair_up
from ..common.primitives import let_next_kernel_start, wait_for_inputs, widen
from ..common.triton_internals import Launcher, async_copy, async_load, gl, gluon, mma_v2
from ..common.workspace import with_scratch
from .decode import halves
from .operands import (
    SLICE,
    aligned_weight,
    decode_slice,
    is_finite,
    load_runs,
    load_scales,
    places,
    restored,
    vector_words,
    without_padding,
)

TILE_N = gl.constexpr(GEMV_TILE.n)
TILE_K = gl.constexpr(GEMV_TILE.k)
"""Columns that a warp sums in one step. A thread's run of the input is a quarter of that: 32 words."""


@triton.constexpr_function
def _input_layout(rows: int, warps: int) -> gl.DistributedLinearLayout:
    """Of [warps * rows * 4 runs, 32 words]: each word is in the thread that multiplies it."""
    slices, tokens, spread_bits = [[0, 8], [0, 16]], [[4, 0], [8, 0], [16, 0]], (8 // rows).bit_length() - 1
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], *slices[spread_bits:]],
        lane_bases=[[1, 0], [2, 0], *slices[:spread_bits], *tokens[: 3 - spread_bits]],
        warp_bases=[[4 * rows << bit, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[4 * rows * warps, 32],
    )


@gluon.jit
def _input_operands(runs: gl.tensor, SPREAD: gl.constexpr) -> gl.tuple:
    """From the _input_layout, a [warps * 8 columns, 32 words] tensor for every SPREAD slices."""
    COLUMNS: gl.constexpr = 8 * gl.num_warps()
    runs = runs.reshape(COLUMNS // SPREAD, 4, 4 // SPREAD, SPREAD, 8).permute(0, 3, 1, 4, 2)
    if SPREAD == 4:
        return (runs.reshape(COLUMNS, 32),)
    elif SPREAD == 2:
        first, second = runs.reshape(COLUMNS, 32, 2).split()
        return first, second
    else:
        even, odd = runs.reshape(COLUMNS, 32, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        return first, second, third, fourth


@gluon.jit
def _request_inputs(
    words: gl.tensor, is_real: gl.tensor, word: gl.tensor, step: gl.tensor, K: gl.constexpr, buffers: gl.base_value
) -> gl.tensor:
    """Gives a step's inputs, or starts to copy them if there are `buffers`."""
    start = step * (TILE_K // 2 * gl.num_warps())
    if K % (TILE_K * gl.num_warps()) != 0:
        is_real &= word + start < (K + 7) // 8 * 4
    if buffers is None:
        return gl.load(words + start, is_real, 0)
    else:
        async_load(buffers.index(step % 2), words + start, is_real)
        async_copy.commit_group()
        return gl.to_tensor(0)


@gluon.jit
def _sum_of_warps(partials: gl.tensor) -> gl.tensor:
    """Every warp reads all the partials, once. Triton 3.9's own sum across warps takes a tenth of a small matmul."""
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [partials.shape[0], 1, partials.shape[2] // 2], [1, 16, 2], [partials.shape[0], 1, 1], [2, 1, 0]
    )
    shared = gl.allocate_shared_memory(
        gl.float32, partials.shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), partials
    )
    return gl.sum(shared.load(GATHERED), 0)


@gluon.jit
def _multiply(
    sources: gl.tuple,
    K: gl.constexpr,
    DATA_STRIDE: gl.constexpr,
    SCALE_STRIDE: gl.constexpr,
    FMT: gl.constexpr,
    TILE_M: gl.constexpr,
    VECTOR: gl.constexpr,
    EXACT: gl.constexpr,
) -> gl.tensor:
    X, DATA, SCALE, TENSOR_SCALE, M, N, x_vectors = sources
    dtype: gl.constexpr = X.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = TILE_K * WARPS
    STEPS: gl.constexpr = (K + STEP - 1) // STEP
    RAGGED: gl.constexpr = K % STEP != 0
    BLOCKS: gl.constexpr = (K + 31) // 32
    RUN: gl.constexpr = TILE_K * FMT.bits // 128
    SPREAD: gl.constexpr = 8 // TILE_M
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])

    # Each warp's columns of the 16 weight rows count as 16 more rows.
    row, place = places(TILE_N * WARPS, VECTOR)
    n = gl.minimum(gl.program_id(0) * TILE_N + row % TILE_N, N - 1).to(gl.int64)
    data_rows = DATA.to(gl.pointer_type(gl.uint32)) + n * (DATA_STRIDE // 4)
    word = (row // TILE_N * 4 + place // VECTOR) * RUN + place % VECTOR
    row, thread = places(TILE_N * WARPS, 1)
    n = gl.minimum(gl.program_id(0) * TILE_N + row % TILE_N, N - 1).to(gl.int64)
    scale_rows, block = SCALE + n * SCALE_STRIDE, (row // TILE_N * 4 + thread) * 2

    # With more than two rows, a warp's scattered reads cost more than a detour through shared memory.
    INPUTS: gl.constexpr = _input_layout(TILE_M, WARPS)
    READS: gl.constexpr = INPUTS if TILE_M == 2 else gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0])
    buffers = None
    if TILE_M > 2:
        SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [1, 0])
        buffers = gl.allocate_shared_memory(gl.uint32, [2, WARPS * TILE_M * 4, 32], SWIZZLED)
    run = gl.arange(0, WARPS * TILE_M * 4, gl.SliceLayout(1, READS))[:, None]
    m = run // 4 % TILE_M
    x_word = (run // (4 * TILE_M) * 4 + run % 4) * 32 + gl.arange(0, 32, gl.SliceLayout(0, READS))[None, :]
    x_words = X.to(gl.pointer_type(gl.uint32)) + m.to(gl.int64) * x_vectors * 4 + x_word
    if not EXACT:
        wait_for_inputs()
        let_next_kernel_start()

    totals = (gl.zeros((WARPS, TILE_N, 8), gl.float32, TOTAL),) * SPREAD
    next_words = load_runs(data_rows, word, 0, BLOCKS * FMT.bits, RUN, RAGGED)
    next_scales = load_scales(scale_rows, block, 0, BLOCKS, 2, RAGGED, FMT)
    next_inputs = _request_inputs(x_words, m < M, x_word, 0, K, buffers)
    if FMT.has_tensor_scale:
        # Asked for now, since after the loop nothing would hide the wait.
        own = gl.program_id(0) * TILE_N + gl.arange(0, TILE_N, gl.SliceLayout(0, gl.SliceLayout(2, TOTAL)))
        tensor_scale = gl.load(TENSOR_SCALE + gl.minimum(own, N - 1))
    # With two steps in a turn, fewer loaded words are copied. Only MXFP4's decode is bound by such instructions.
    # Where that would leave a single turn, it is slower.
    PAYS: gl.constexpr = FMT.bits == 4 and TILE_M == 2 and not (EXACT or FMT.has_tensor_scale)
    TURN: gl.constexpr = 2 if PAYS and STEPS > 2 and STEPS % 2 == 0 else 1
    for first in range(0, STEPS, TURN):
        for later in gl.static_range(TURN):
            step = first + later
            words, scales = next_words, next_scales
            if buffers is None:
                inputs = _input_operands(next_inputs, SPREAD)
            else:
                async_copy.wait_group(0)
                inputs = _input_operands(buffers.index(step % 2).load(INPUTS), SPREAD)
            if STEPS > 1 and step + 1 < STEPS:  # Triton 3.6 fails on a copy in a branch that is never taken.
                next_words = load_runs(data_rows, word, (step + 1) * (4 * RUN * WARPS), BLOCKS * FMT.bits, RUN, RAGGED)
                next_scales = load_scales(scale_rows, block, (step + 1) * (STEP // 32), BLOCKS, 2, RAGGED, FMT)
                next_inputs = _request_inputs(x_words, m < M, x_word, step + 1, K, buffers)
            if EXACT and RAGGED and FMT.bits == 8:
                words = without_padding(words, K - step * STEP - block * 32)
            for index in gl.static_range(TILE_K // SLICE):
                weights = decode_slice(words, scales, index, FMT, dtype, EXACT).reshape(WARPS, TILE_N, SLICE)
                weights = gl.convert_layout(weights, gl.DotOperandLayout(0, TOTAL, 2), assert_trivial=True)
                x = deal_to_threads(pair_up(halves(inputs[index // SPREAD], dtype), FMT.bits), 16, 2)
                x = x.reshape(WARPS, 8, SLICE).permute(0, 2, 1)
                x = gl.convert_layout(x, gl.DotOperandLayout(1, TOTAL, 2), assert_trivial=True)
                totals = totals[1:] + (mma_v2(weights, x, totals[0]),)  # noqa: RUF005 (Triton cannot unpack here)

    total = totals[0]
    column = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, TOTAL)))[None, None, :]
    for index in gl.static_range(1, SPREAD):
        total = gl.where(column % SPREAD == index, totals[index], total)
    if not EXACT:
        total = restored(total, tensor_scale[None, :][:, :, None] if FMT.has_tensor_scale else None, FMT, dtype)
    return _sum_of_warps(gl.sum(total.reshape(WARPS, TILE_N, TILE_M, SPREAD), 3))


@gluon.jit(do_not_specialize=["M", "N", "x_vectors"])
def _gemv_mma(
    X: gl.tensor,
    DATA: gl.tensor,
    SCALE: gl.tensor,
    TENSOR_SCALE: gl.tensor,
    BIAS: gl.tensor,
    Y: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    x_vectors: gl.tensor,
    K: gl.constexpr,
    DATA_STRIDE: gl.constexpr,
    SCALE_STRIDE: gl.constexpr,
    FMT: gl.constexpr,
    TILE_M: gl.constexpr,
    VECTOR: gl.constexpr,
    IS_TALL: gl.constexpr,
) -> None:
    if IS_TALL:
        first = gl.program_id(1) * TILE_M
        X, Y, M = X + first.to(gl.int64) * x_vectors * 8, Y + first.to(gl.int64) * N, M - first
    sources = X, DATA, SCALE, TENSOR_SCALE, M, N, x_vectors
    total = _multiply(sources, K, DATA_STRIDE, SCALE_STRIDE, FMT, TILE_M, VECTOR, False)
    if not FMT.has_tensor_scale and not is_finite(total):
        total = _multiply(sources, K, DATA_STRIDE, SCALE_STRIDE, FMT, TILE_M, VECTOR, True)
    n = gl.program_id(0) * TILE_N + gl.arange(0, TILE_N, gl.SliceLayout(1, total.type.layout))[:, None]
    m = gl.arange(0, TILE_M, gl.SliceLayout(0, total.type.layout))[None, :]
    if BIAS is not None:
        total += widen(gl.load(BIAS + n, n < N, 0.0))
    gl.store(Y + m.to(gl.int64) * N + n, total.to(Y.dtype.element_ty), (m < M) & (n < N))


@gluon.jit(do_not_specialize=["M", "N", "x_vectors"])
def _gathered_gemv(
    X: gl.tensor,
    DATA: gl.tensor,
    SCALE: gl.tensor,
    TENSOR_SCALE: gl.tensor,
    BIAS: gl.tensor,
    CHOSEN: gl.tensor,
    Y: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    x_vectors: gl.tensor,
    K: gl.constexpr,
    DATA_STRIDE: gl.constexpr,
    SCALE_STRIDE: gl.constexpr,
    FMT: gl.constexpr,
    TILE_M: gl.constexpr,
    VECTOR: gl.constexpr,
    USES: gl.constexpr,
) -> None:
    """M is 1, and each row of X is multiplied by USES experts."""
    row = gl.program_id(1).to(gl.int64)
    wait_for_inputs()
    first = gl.load(CHOSEN + row) * N
    _gemv_mma(
        X + row // USES * x_vectors * 8, DATA + first * DATA_STRIDE, SCALE + first * SCALE_STRIDE,
        None if TENSOR_SCALE is None else TENSOR_SCALE + first, None if BIAS is None else BIAS + first, Y + row * N,
        M, N, x_vectors, K, DATA_STRIDE, SCALE_STRIDE, FMT, TILE_M, VECTOR, False,
    )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _plan(device: torch.device, matmul: Matmul, strides: tuple[int, ...], uses: int | None = None) -> Launch:
    """With `uses`, each row of the output is a matmul of its own."""
    (rows, n, k), fmt = matmul[:3], matmul.settings.weight
    m, matmuls = (1, rows) if uses else (rows, triton.cdiv(rows, GEMV_TILE.m))
    tiles = gemv_tiles(m, matmuls * n, k, fmt.bits, sm_count(device))
    return Launch(
        _gathered_gemv if uses else _gemv_mma,
        (triton.cdiv(n, tiles.n), matmuls),
        device,
        M=m,
        N=n,
        x_vectors=strides[0] // 8,
        K=k,
        DATA_STRIDE=strides[1],
        SCALE_STRIDE=strides[2],
        FMT=fmt,
        TILE_M=tiles.m,
        VECTOR=vector_words(fmt.bits, k, tiles.k, strides[1]),
        **({"USES": uses} if uses else {"IS_TALL": matmuls > 1}),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
        launch_pdl=True,
    )


def _operands(
    x: torch.Tensor, weight: Parts, matmul: Matmul
) -> tuple[tuple[torch.Tensor | None, ...], tuple[int, ...]]:
    """With the strides of their rows."""
    fmt, _, activation, rounding, _, hadamard = matmul.settings
    # The kernel reads each row in whole vectors of 16 bytes.
    if activation or hadamard or matmul.k % 8 or not rows_are_aligned(x, 16):
        x = activation_cast.cast(x, activation, rounding, 32, pad_to=8, hadamard=hadamard)
    data, scale, tensor_scale = aligned_weight(weight, fmt).for_kernel
    return (x, data, scale, tensor_scale), (x.stride(0), data.stride(0), scale.stride(0))


def linear(x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, matmul: Matmul) -> torch.Tensor:
    """For 16-bit inputs, and rows of whole runs of 32 columns in blocks of the usual size."""
    (operands, strides), out = _operands(x, weight, matmul), x.new_empty(matmul[:2])
    _plan(x.device, matmul, strides)(*operands, bias, out)
    return out


def gathered(
    x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, chosen: torch.Tensor, matmul: Matmul
) -> torch.Tensor:
    """A row for each of the `chosen` experts, which the rows of `x` share out evenly. Parts and bias are contiguous."""
    operands, strides = _operands(x, weight.map(lambda part: part.flatten(0, 1)), matmul)
    out = x.new_empty(matmul[:2])
    _plan(x.device, matmul, strides, matmul.m // len(x))(*operands, bias, chosen, out)
    return out


def shortcut(device: torch.device, matmul: Matmul, shape: tuple[int, ...], otherwise: PackedCall) -> PackedCall:
    """`linear` in less host time, for an output of `shape`. `otherwise` calls that."""
    (m, _, k, dtype), (fmt, block_size, activation, rounding, _, hadamard) = matmul[:4], matmul.settings
    if k % 8:
        return otherwise
    launches = [_plan(device, matmul, (k, *stored_lengths(k, fmt, block_size)))]
    if activation or hadamard:
        shapes = (m, k), (m, k), (k, 1)
        launches.append(activation_cast.plan(device, dtype, *shapes, activation, rounding, 32, hadamard=hadamard))

    def join(multiply: Launcher, cast: Launcher | None = None) -> Callable[..., None]:
        if cast is None:
            return multiply.run

        def run(rounded: int, stream: int, x: int, *others: int | None) -> None:
            cast.run(stream, x, None, rounded)
            multiply.run(stream, rounded, *others)

        return with_scratch(device, 2 * m * k, run)

    return by_address(launches, join, shape, dtype, otherwise)
