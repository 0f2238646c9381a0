"""The way from packed weights to the left operand of a tensor-core instruction, without leaving registers.

This is Gluon, the dialect of Triton in which a kernel chooses its own layouts and waits. The interpreter cannot run it.

Four threads share a weight row, and in each step each of them holds a run of 32 or 64 columns. Most tensors
here are [rows, 4], a value for each thread of each row, and a run is a tuple of those, one for each word.
"""

import triton
import triton.language as tl

from ...numerics.formats import Format
from ...numerics.parts import Parts
from ..common import blocks
from ..common.arguments import aligned_parts
from ..common.permute import deal_to_threads, join4
from ..common.primitives import as_bits, widen
from ..common.triton_internals import gl, gluon
from . import decode

SLICE = gl.constexpr(64)
"""Columns that are decoded and multiplied at a time: 16 from each thread."""


@triton.constexpr_function
def thread_layout(rows: int, warps: int, words: int = 1) -> gl.DistributedLinearLayout:
    """Of [rows, 4 * words]. A warp multiplies 16 rows at a time, as two groups of 8."""

    def doublings(start: int, end: int) -> list[int]:
        return [start << bit for bit in range((end // start).bit_length() - 1)]

    return gl.DistributedLinearLayout(
        reg_bases=[[0, word] for word in doublings(1, words)] + [[row, 0] for row in [8, *doublings(16 * warps, rows)]],
        lane_bases=[[0, words], [0, 2 * words], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[row, 0] for row in doublings(16, 16 * warps)],
        block_bases=[],
        shape=[rows, 4 * words],
    )


@gluon.jit
def places(ROWS: gl.constexpr, WORDS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and column indices of a thread_layout."""
    LAYOUT: gl.constexpr = thread_layout(ROWS, gl.num_warps(), WORDS)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return row[:, None], gl.arange(0, 4 * WORDS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def unzip(words: gl.tensor) -> gl.tuple:
    """A [rows, 4 * count] tensor as `count` tensors, the first of which has each thread's first word."""
    ROWS: gl.constexpr = words.shape[0]
    HALF: gl.constexpr = words.shape[1] // 8
    if HALF == 0:
        return (gl.convert_layout(words, thread_layout(ROWS, gl.num_warps()), assert_trivial=True),)
    else:
        first, second = words.reshape(ROWS, 4, 2, HALF).permute(0, 1, 3, 2).reshape(ROWS, 4 * HALF, 2).split()
        return unzip(first) + unzip(second)


def vector_words(bits: int, k: int, tile_k: int, row_stride: int) -> int:
    """The words in each of load_runs' loads: four, unless the 24-byte blocks of fp6 leave only pairs aligned."""
    row_bytes, run_bytes = triton.cdiv(k, 32) * 4 * bits, tile_k * bits // 32
    return 2 if (row_bytes | run_bytes | row_stride) % 16 else 4


@gluon.jit
def load_runs(
    rows: gl.tensor, word: gl.tensor, start: gl.tensor, end: gl.tensor, RUN: gl.constexpr, RAGGED: gl.constexpr
) -> gl.tuple:
    """RUN words a thread. `word` places the first vector of each run, from `start`, and `end` is a row's length."""
    words: gl.tuple = ()
    for offset in gl.static_range(0, RUN, word.shape[1] // 4):
        mask = word + (start + offset) < end if RAGGED else True
        words += unzip(gl.load(rows + word + (start + offset), mask, 0, eviction_policy="evict_first"))
    return words


@gluon.jit
def load_scales(
    rows: gl.tensor,
    block: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    COUNT: gl.constexpr,
    RAGGED: gl.constexpr,
    FMT: gl.constexpr,
) -> gl.tuple:
    """As load_runs, for the scales of COUNT times 32 columns, read for each 32 so that rows need no more alignment.

    Past the end, the last scale stands in. It meets only zeros.
    """
    scales: gl.tuple = ()
    if FMT.has_tensor_scale:
        rows = rows.to(gl.pointer_type(gl.uint16))
    LOAD: gl.constexpr = "ld.global.u16 $0, [$1];" if FMT.has_tensor_scale else "ld.global.u8 $0, [$1];"
    for offset in gl.static_range(COUNT):
        pointers = rows + gl.minimum(block + (start + offset), end - 1) if RAGGED else rows + block + start + offset
        # gl.load would widen the byte in a second instruction, which waits for it a step too soon.
        scales += (tl.inline_asm_elementwise(LOAD, "=r,l", [pointers], gl.uint32, False, 1),)
    return scales


@gluon.jit
def _decode(
    words: gl.tuple, INDEX: gl.constexpr, scale: gl.tensor, FMT: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    AT: gl.constexpr = INDEX * FMT.bits // 2
    if FMT.has_tensor_scale:
        factor = decode.e4m3_factors(scale, INDEX % 2, FMT, dtype)
    else:
        factor = decode.factors(scale, FMT, dtype)
    if FMT.bits == 8:
        fours = join4(words[AT], words[AT + 1], words[AT + 2], words[AT + 3])
        return decode.decode_fours(fours, join4(factor, factor, factor, factor), FMT, dtype)
    else:
        if FMT.bits == 4:
            early = tl.interleave(words[AT], words[AT + 1])
            late = early
        else:
            early, late = decode.fp6_windows(words[AT], words[AT + 1], words[AT + 2])
        return decode.decode_eights(early, late, decode.repeat(factor, 2), FMT, dtype)


@gluon.jit
def without_padding(words: gl.tuple, real: gl.tensor) -> gl.tuple:
    """Clears the bytes of a run from the first `real` on: foreign data may hold NaN in the padding of a short block."""
    cleared: gl.tuple = ()
    for index in gl.static_range(len(words)):
        count = gl.maximum(real - 4 * index, 0)
        cleared += (gl.where(count > 3, words[index], words[index] & ((1 << 8 * count) - 1).to(gl.uint32)),)
    return cleared


@gluon.jit
def decode_slice(
    words: gl.tuple, scales: gl.tuple, INDEX: gl.constexpr, FMT: gl.constexpr, dtype: gl.constexpr, EXACT: gl.constexpr
) -> gl.tensor:
    """Values 16 * INDEX onward of each run, as [rows, SLICE] in operand order.

    Unless EXACT, they lack their headroom, and under an extreme scale may come out as Inf or NaN; see `decode`.
    """
    HEADROOM: gl.constexpr = decode.headroom(FMT, dtype == gl.bfloat16)
    scale = scales[INDEX // 2]
    if EXACT:
        elements = widen(_decode(words, INDEX, gl.full_like(scale, 127 + HEADROOM), FMT, dtype))
        scale_value = decode.repeat(blocks.scale_values(scale.to(gl.int32)), 16)
        values = blocks.scaled(elements, gl.convert_layout(scale_value, elements.type.layout), FMT, dtype)
    else:
        if HEADROOM > 0 and not FMT.has_tensor_scale:
            BLOCK_WORDS: gl.constexpr = FMT.bits
            codes = words[INDEX // 2 * BLOCK_WORDS]
            for index in gl.static_range(1, BLOCK_WORDS):
                codes |= words[INDEX // 2 * BLOCK_WORDS + index]
            scale = decode.lift_zeros(scale, codes, HEADROOM)
        values = _decode(words, INDEX, scale, FMT, dtype)
    return deal_to_threads(values, 16, 2)


@gluon.jit
def restored(total: gl.tensor, tensor_scale: gl.tensor, FMT: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """A total of the fast decode, times what that leaves out."""
    if tensor_scale is not None:
        total *= blocks.multiplier(tensor_scale)
    return total * (1 << decode.headroom(FMT, dtype == gl.bfloat16))


@gluon.jit
def is_finite(tile: gl.tensor) -> gl.tensor:
    return gl.max(gl.max(as_bits(tile) & 0x7FFFFFFF, 1), 0) < 0x7F800000


def aligned_weight(weight: Parts, fmt: Format) -> Parts:
    # A block of fp6 is 24 bytes long.
    return aligned_parts(weight, 8 if fmt.bits == 6 else 16)
