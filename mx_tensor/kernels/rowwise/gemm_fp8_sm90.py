"""Weights times folded inputs on the fp8 tensor cores. fp4 and e4m3 weights are folded in registers, never in memory.

A program stays on its SM and takes tile after tile. One warp requests the operands. Two groups of four warps
own half of a tile's weight rows each, and take turns: one multiplies while the other decodes.

A tile is a strip of the input's rows, times 128 of the weight's. A grouped matmul reads its strips from the table of
`strips`. Its tiles may reach into the next group's rows, of the input or the weight, but store nothing of those.
"""

import functools
from collections.abc import Callable

import torch
import triton.language as tl

from ...numerics.formats import Format
from ...numerics.settings import Matmul
from ..common.heuristics import FP8_PIECE, FP8_TILE, ceil_div, fp8_output_slots, fp8_tiles
from ..common.launch import Launch, Region, sm_count
from ..common.permute import deal_to_threads, join4
from ..common.primitives import as_bits, let_next_kernel_start, wait_for_inputs, widen
from ..common.triton_internals import gl, gluon, hopper, mbarrier, tma_load, tma_store, tma_store_wait
from ..nvidia import wgmma
from ..nvidia.operands import load_scales, places, thread_layout, unzip
from ..nvidia.tma import Tiling, tensor_map
from . import strips
from .fold import Folded
from .fold_rows import headroom
from .fold_words import fp4_table, fp4_to_e4m3, lower_e4m3, vouching_carries
from .strips import PIECE, TILE_K

TILE_N, ROWS = gl.constexpr(FP8_TILE.n), gl.constexpr(FP8_TILE.n // 2)
BAND = gl.constexpr(4)
"""Tiles are taken in bands of this many strips, so that those in progress share what is in the cache."""
TOTAL = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PIECE.value, 32]))


@gluon.jit
def _tile_count(sizes: gl.tuple) -> gl.tensor:
    _, down, _, N, _ = sizes
    return down * ((N + TILE_N - 1) // TILE_N)


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """Its strip, and its first column of the output."""
    _, down, _, N, _ = sizes
    across = (N + TILE_N - 1) // TILE_N
    first = tile // (BAND * across) * BAND
    height, rest = gl.minimum(down - first, BAND), tile % (BAND * across)
    return first + rest % height, rest // height * TILE_N


@gluon.jit
def _field(sizes: gl.tuple, strip: gl.tensor, FIELD: gl.constexpr, PIECES: gl.constexpr) -> gl.tensor:
    """As `strips` defines it. Without a table there is one group, and each strip has PIECES."""
    STRIPS, _, _, _, blocks = sizes
    if STRIPS is not None:
        return gl.load(STRIPS + strip * strips.FIELDS + FIELD)
    elif FIELD == strips.FIRST or FIELD == strips.X_ROW:
        return strip * (PIECES * PIECE)
    elif FIELD == strips.END:
        return (strip + 1) * (PIECES * PIECE)
    elif FIELD == strips.STEPS:
        return (blocks + 3) // 4
    elif FIELD == strips.LEADS:
        return (strip == 0).to(gl.int32)
    else:
        return gl.to_tensor(0)


@gluon.jit
def _produce(x_tiles: gl.base_value, w_tiles: gl.base_value, pipe: gl.tuple, sizes: gl.tuple) -> None:
    xs, ws, ready, free = pipe
    STAGES: gl.constexpr = ws.shape[0]
    PIECES: gl.constexpr = xs.shape[0] // STAGES
    slot, phase = 0, 1
    for tile in range(gl.program_id(0), _tile_count(sizes), gl.num_programs(0)):
        strip, first_n = _corner(tile, sizes)
        rows = _field(sizes, strip, strips.END, PIECES) - _field(sizes, strip, strips.FIRST, PIECES)
        x_row, x_column = _field(sizes, strip, strips.X_ROW, PIECES), _field(sizes, strip, strips.X_COLUMN, PIECES)
        w_row, w_column = _field(sizes, strip, strips.W_ROW, PIECES), _field(sizes, strip, strips.W_COLUMN, PIECES)
        for step in range(_field(sizes, strip, strips.STEPS, PIECES)):
            mbarrier.wait(free.index(slot), phase)
            filled = ready.index(slot)
            for count in gl.static_range(PIECES + 1):
                is_count = (rows + PIECE - 1) // PIECE == count
                mbarrier.expect(filled, count * x_tiles.block_type.nbytes + w_tiles.block_type.nbytes, is_count)
            tma_load(w_tiles, [w_row + first_n, w_column + step * ws.shape[2]], filled, ws.index(slot))
            for index in gl.static_range(PIECES):
                corner = [x_row + index * PIECE, x_column + step * TILE_K]
                tma_load(x_tiles, corner, filled, xs.index(slot * PIECES + index), index * PIECE < rows)
            phase ^= slot == STAGES - 1
            slot = gl.where(slot == STAGES - 1, 0, slot + 1)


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
def _add_now(total: gl.tensor, part: gl.tensor) -> gl.tensor:
    return tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [total, part], gl.float32, False, 1)


@gluon.jit
def _multiply(weights: gl.tensor, step: gl.tuple, totals: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    """Adds to the first COUNT totals. Two pieces are in flight at a time, since two sums fit beside the totals."""
    xs, first, next_turn, free, never = step
    sums: gl.tuple = ()
    added: gl.tuple = ()
    for index in gl.static_range(COUNT + 2):
        part = gl.zeros((ROWS, PIECE), gl.float32, TOTAL)
        if index >= 2:
            part = wgmma.wait(sums[index - 2], 1 if index <= COUNT else 0, COUNT)
            if index == COUNT + 1:
                mbarrier.arrive(free)
                added += (totals[index - 2] + part,)
            else:
                added += (_add_now(totals[index - 2], part),)
        if index < COUNT:
            sums += (wgmma.start(weights, xs.index(first + index), part, never, index >= 2, COUNT),)
        if index == COUNT - 1:
            mbarrier.arrive(next_turn)
    for index in gl.static_range(COUNT, len(totals)):
        added += (totals[index],)
    return added


@gluon.jit
def _block_scales(scales: gl.tuple, row: gl.tensor, step: gl.tensor, blocks: gl.tensor, FMT: gl.constexpr) -> gl.tensor:
    SCALE, _, _, _, _, scale_stride = scales
    rows = SCALE + row.to(gl.int64) * scale_stride
    return load_scales(rows, places(ROWS, 1)[1], 4 * step, blocks, 1, True, FMT)[0].to(gl.int32)


@gluon.jit
def _request_scales(
    tile: gl.tensor, sizes: gl.tuple, scales: gl.tuple, FMT: gl.constexpr, PIECES: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """A tile's corner and its first scales. They are asked for while the one before it is stored."""
    _, _, M, N, blocks = sizes
    _, W_SCALE, X_SCALE, _, _, _ = scales
    strip, first_n = _corner(gl.minimum(tile, _tile_count(sizes) - 1), sizes)
    m = _field(sizes, strip, strips.FIRST, PIECES) + gl.arange(0, 4 * PIECE, gl.BlockedLayout([1], [32], [4], [0]))
    row, _ = places(ROWS, 1)
    row = _field(sizes, strip, strips.GROUP, PIECES) * N + gl.minimum(first_n + ROWS * HALF + row, N - 1)
    scale = row if FMT is None else _block_scales(scales, row, 0, blocks, FMT)
    return strip, first_n, row, scale, gl.load(W_SCALE + row), gl.load(X_SCALE + m, m < M, 0.0)


@gluon.jit
def _store(
    totals: gl.tuple, outputs: gl.tuple, place: gl.tuple, row_scale: gl.tensor, bias: gl.tensor, HALF: gl.constexpr
) -> None:
    y_tiles, Y, ys, x_scales = outputs
    first_m, end, first_n, N = place
    SLOTS: gl.constexpr = ys.shape[0] // 2
    tma_store_wait(0)
    for index in gl.static_range(len(totals)):
        first, buffer = first_m + index * PIECE, ys.index(HALF * SLOTS + index % SLOTS)
        if first < end:
            x_scale = x_scales.index(HALF).slice(index * PIECE, PIECE).load(gl.SliceLayout(0, TOTAL))[None, :]
            total = totals[index] * row_scale * x_scale
            if bias is not None:
                total += widen(bias)[:, None]
            if index >= SLOTS:
                tma_store_wait(SLOTS - 1)
            buffer.store(total.to(ys.dtype).permute(1, 0))
            if Y is None or first + PIECE <= end:
                hopper.fence_async_shared()
                tma_store(y_tiles, [first, first_n], buffer)
            else:
                # TMA cannot stop at the end of a group.
                VECTORS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
                m = first + gl.arange(0, PIECE, gl.SliceLayout(1, VECTORS))[:, None]
                n = first_n + gl.arange(0, ROWS, gl.SliceLayout(0, VECTORS))[None, :]
                gl.store(Y + m.to(gl.int64) * (N // 8 * 8) + n, buffer.load(VECTORS), (m < end) & (n < N // 8 * 8))


@gluon.jit
def _consume(
    pipe: gl.tuple,
    turns: gl.base_value,
    outputs: gl.tuple,
    scales: gl.tuple,
    sizes: gl.tuple,
    FMT: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    xs, ws, ready, free = pipe
    STRIPS, _, M, N, blocks = sizes
    _, _, _, MARKED, BIAS, _ = scales
    STAGES: gl.constexpr = ws.shape[0]
    PIECES: gl.constexpr = xs.shape[0] // STAGES
    slot, phase, turn = 0, 0, 1 - HALF
    never = M < 0
    start = _request_scales(gl.program_id(0), sizes, scales, FMT, PIECES, HALF)
    for tile in range(gl.program_id(0), _tile_count(sizes), gl.num_programs(0)):
        strip, first_n, row, next_scale, row_scale, x_scale = start
        first_m, end = _field(sizes, strip, strips.FIRST, PIECES), _field(sizes, strip, strips.END, PIECES)
        leads, steps = _field(sizes, strip, strips.LEADS, PIECES) != 0, _field(sizes, strip, strips.STEPS, PIECES)
        outputs[3].index(HALF).store(x_scale)
        thread = places(ROWS, 1)[1]
        spoiled = gl.zeros_like(row + thread) != 0
        totals = (gl.zeros((ROWS, PIECE), gl.float32, TOTAL),) * PIECES
        gl.assume(steps > 0)
        for step in range(steps):
            own = ws.index(slot).slice(ROWS * HALF, ROWS)
            if FMT is None:
                mbarrier.wait(ready.index(slot), phase)
                weights = own.load(gl.DotOperandLayout(0, TOTAL, 4))
            else:
                depth = (as_bits(row_scale) >> 23) + headroom(FMT) - next_scale
                next_scale = _block_scales(scales, row, step + 1, blocks, FMT)
                mbarrier.wait(ready.index(slot), phase)
                words = unzip(own.load(thread_layout(ROWS, 4, FMT.bits)))
                # Marking takes the codes, which the survey does not read. One tile for each weight row is enough.
                if FMT.bits == 8 and leads:
                    spoiled |= _spoils(words, depth)
                weights = _fold_operand(words, depth, FMT)
            mbarrier.wait(turns.index(HALF), turn)
            operands = xs, slot * PIECES, turns.index(1 - HALF), free.index(slot), never
            if STRIPS is None or end - first_m > 3 * PIECE:
                totals = _multiply(weights, operands, totals, PIECES)
            elif end - first_m > 2 * PIECE:
                totals = _multiply(weights, operands, totals, 3)
            else:
                totals = _multiply(weights, operands, totals, 2)
            turn ^= 1
            phase ^= slot == STAGES - 1
            slot = gl.where(slot == STAGES - 1, 0, slot + 1)

        first_n += ROWS * HALF
        if FMT is not None and FMT.bits == 8:
            gl.store(MARKED + row + gl.zeros_like(thread), 1, spoiled & (first_n + places(ROWS, 1)[0] < N))
        factor = gl.convert_layout(row_scale.reshape(ROWS), gl.SliceLayout(1, TOTAL), assert_trivial=True)[:, None]
        n = gl.minimum(first_n + gl.arange(0, ROWS, gl.SliceLayout(1, TOTAL)), N - 1)
        bias = None if BIAS is None else gl.load(BIAS + n)
        start = _request_scales(tile + gl.num_programs(0), sizes, scales, FMT, PIECES, HALF)
        _store(totals, outputs, (first_m, end, first_n, N), factor, bias, HALF)
    tma_store_wait(0)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.base_value:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["M", "N", "groups", "blocks", "scale_stride"])
def _gemm_fp8_sm90(
    x_tiles: gl.base_value,
    w_tiles: gl.base_value,
    y_tiles: gl.base_value,
    SCALE: gl.tensor,
    BIAS: gl.tensor,
    TABLE: gl.tensor,
    Y: gl.tensor,
    W_SCALE: gl.tensor,
    X_SCALE: gl.tensor,
    MARKED: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    groups: gl.tensor,
    blocks: gl.tensor,
    scale_stride: gl.tensor,
    FMT: gl.constexpr,
    PIECES: gl.constexpr,
    STAGES: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """Without FMT the weights are already folded. Each consumer has SLOTS pieces of the output in shared memory."""
    xs = gl.allocate_shared_memory(x_tiles.dtype, [STAGES * PIECES, PIECE, TILE_K], x_tiles.layout)
    ws = gl.allocate_shared_memory(w_tiles.dtype, [STAGES, TILE_N, w_tiles.block_shape[1]], w_tiles.layout)
    ys = gl.allocate_shared_memory(y_tiles.dtype, [2 * SLOTS, PIECE, ROWS], y_tiles.layout)
    x_scales = gl.allocate_shared_memory(gl.float32, [2, 4 * PIECE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    pipe, turns = (xs, ws, _barriers(STAGES, 1), _barriers(STAGES, 2)), _barriers(2, 1)
    outputs, scales = (y_tiles, Y, ys, x_scales), (SCALE, W_SCALE, X_SCALE, MARKED, BIAS, scale_stride)
    wait_for_inputs()
    let_next_kernel_start()  # Not before the wait: `repair` may read the marks as soon as it starts.
    if TABLE is None:
        sizes = TABLE, (M + PIECES * PIECE - 1) // (PIECES * PIECE), M, N, blocks
    else:
        sizes = strips.strips_in(TABLE, groups), gl.load(TABLE), M, N, blocks
    gl.warp_specialize(
        [
            (_consume, (pipe, turns, outputs, scales, sizes, FMT, gl.constexpr(0))),
            (_consume, (pipe, turns, outputs, scales, sizes, FMT, gl.constexpr(1))),
            (_produce, (x_tiles, w_tiles, pipe, sizes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def _launch(
    device: torch.device, matmul: Matmul, groups: int, fmt: Format | None, *regions: Region, scale_stride: int = 0
) -> Launch:
    """With no `groups` the matmul is dense."""
    (m, n, k), sms, bits = matmul[:3], sm_count(device), 8 if fmt is None else fmt.bits
    tiles = fp8_tiles(m, n, k, bits, sms, groups > 0)
    down = strips.most_strips(m, groups) if groups else ceil_div(m, tiles.m)
    bound = {"M": m, "N": n, "groups": groups, "blocks": ceil_div(k, 32), "scale_stride": scale_stride, "FMT": fmt}
    bound |= {"PIECES": tiles.m // FP8_PIECE, "STAGES": tiles.stages, "SLOTS": fp8_output_slots(tiles, bits)}
    bound |= {"num_warps": tiles.warps, "maxnreg": tiles.registers, "launch_pdl": True}
    return Launch(_gemm_fp8_sm90, (min(sms, down * ceil_div(n, tiles.n)),), device, *regions, **bound)


def _e4m3_tiling(shape: tuple[int, ...], height: int) -> Tiling:
    return Tiling(torch.float8_e4m3fn, (shape[0], shape[1]), shape[1], (height, FP8_TILE.k))


def _output_tiling(m: int, n: int, dtype: torch.dtype) -> Tiling:
    return Tiling(dtype, (m, n), n, (FP8_PIECE, ROWS.value))


def plan(
    device: torch.device, folded: Folded, matmul: Matmul, strides: tuple[int, int], experts: int = 0
) -> Callable[..., torch.Tensor]:
    """The rows of the weight's data start at multiples of 16 bytes, and n is a multiple of 8.

    With `experts`, their weights lie one above the other, and the call takes what `strips.plan` gives.
    """
    (m, n, k, dtype), fmt, rows = matmul[:4], matmul.settings.weight, max(experts, 1) * matmul.n
    regions = folded.row_scale, folded.input_scale, folded.marked
    launch = _launch(device, matmul, experts, None if folded.weights else fmt, *regions, scale_stride=strides[1])
    inputs, outputs = _e4m3_tiling(folded.inputs.shape, FP8_PIECE), _output_tiling(m, n, dtype)
    if folded.weights is None:
        tile = FP8_TILE.n, FP8_TILE.k * fmt.bits // 32
        weights = Tiling(torch.uint32, (rows, fmt.bits * ceil_div(k, 32)), strides[0] // 4, tile)
    else:
        weights = _e4m3_tiling(folded.weights.shape, FP8_TILE.n)

    def multiply(
        scratch: torch.Tensor,
        data: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        grouping: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        table, out = grouping or (None, scratch.new_empty((m, n), dtype=dtype))
        start = scratch.data_ptr()
        x_tiles = tensor_map(inputs, start + folded.inputs.offset)
        w_tiles = tensor_map(weights, start + folded.weights.offset if folded.weights else data.data_ptr())
        y_tiles = tensor_map(outputs, out.data_ptr())
        launch(x_tiles, w_tiles, y_tiles, scale, bias, table, out if grouping else None, scratch=scratch)
        return out

    return multiply


@functools.lru_cache(maxsize=1024)
def plan_folded(device: torch.device, matmul: Matmul, groups: int) -> Callable[..., None]:
    """For operands that are both folded. Takes the bytes and scales of each, the table of strips and the output."""
    launch, outputs = _launch(device, matmul, groups, None), _output_tiling(matmul.m, matmul.n, matmul.dtype)

    def multiply(
        x: torch.Tensor,
        x_scale: torch.Tensor,
        w: torch.Tensor,
        w_scale: torch.Tensor,
        table: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        x_tiles = tensor_map(_e4m3_tiling(x.shape, FP8_PIECE), x.data_ptr())
        w_tiles = tensor_map(_e4m3_tiling(w.shape, FP8_TILE.n), w.data_ptr())
        launch(x_tiles, w_tiles, tensor_map(outputs, out.data_ptr()), None, None, table, out, w_scale, x_scale, None)

    return multiply
