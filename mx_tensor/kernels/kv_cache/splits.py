"""The first pass: a few queries that share a head of keys, over one split of its tokens, on the tensor cores.

No element is ever scaled. A matmul needs 16 rows anyway, so each query has a row for each of several blocks, and is
zero outside that block. The keys' scales then multiply the logits, and the values' scales the probabilities. A chunk
is as many blocks as fill the rows, and SHAPE is its blocks, the queries and a tile's tokens.

The matmuls are in float16, so each row of their left operands is brought to the top of its range. What even that
cannot serve, such as a scale under which dequantizing would saturate, comes out as NaN, and `join` computes it again.

`keys` and `values` are each two pointers, to the elements and to the scales of the head's first token. A mask is a
column of pointers or None, the stride between its tokens, and its length. Later tokens are seen.
"""

# Triton has no lists, so tuples grow.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from ..common.primitives import as_bits, as_float, narrow, nvidia_capability, plain_dot, widen
from .planes import load_words, plane, plane_count, plane_unit
from .tiling import ROWS

# Finite, so that a split which sees no token subtracts no infinity from another.
LOWEST = tl.constexpr(-3.4028234663852886e38)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Scales are read this many binades too high, so that the smallest, times a probability, is still a normal float32.
_LIFT, _DROP = tl.constexpr(24), tl.constexpr(2.0**-24)
_TOP, _ROWS = tl.constexpr(2.0**14), tl.constexpr(ROWS)


@triton.jit
def load_mask(MASK: tl.tensor, stride: tl.tensor, length: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Bytes that are 0 for a hidden token, or floats to add."""
    if MASK is None:
        return tl.full(token.shape, 1, tl.int8)
    else:
        is_flag: tl.constexpr = not MASK.dtype.element_ty.is_floating()
        return tl.load(MASK + token.to(tl.int64) * stride, token < length, 1 if is_flag else 0.0)


@triton.jit
def bias_of(mask: tl.tensor, is_held: tl.tensor) -> tl.tensor:
    if mask.dtype.is_floating():
        return tl.where(is_held, widen(mask), float("-inf"))
    else:
        return tl.where(is_held & (mask != 0), 0.0, float("-inf"))


@triton.jit
def _load_scales(
    SCALES: tl.tensor, first: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, BLOCKS: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """For each chunk."""
    block, token = tl.arange(0, SHAPE[0])[:, None, None], tl.arange(0, SHAPE[2])[None, None, :]
    at, chunks = SCALES + tl.cast(first, tl.int64) * STRIDE + (token * STRIDE + block), ()
    for before in tl.static_range(0, BLOCKS, SHAPE[0]):
        chunks += (tl.load(at + before, (token < end - first) & (block < BLOCKS - before), 0),)
    return chunks


@triton.jit
def _lifted(scale: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """NaN where an element could saturate `dtype`, or a later product overflow."""
    MOST: tl.constexpr = 127 + (14 - FMT.emax if dtype == tl.float16 else 30)
    scale = scale.to(tl.int32)
    return as_float(tl.where(scale > MOST, 0x7FC00000, (scale + _LIFT) << 23))


@triton.jit
def _own_columns(
    CHUNK: tl.constexpr, INDEX: tl.constexpr, PLANES: tl.constexpr, WIDTH: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """The channel of each column of a plane, and for each row whether that is in its block."""
    channel = tl.arange(0, SHAPE[0] * 32 // PLANES)[None, :] * PLANES + INDEX
    is_own = channel // 32 == tl.arange(0, _ROWS)[:, None] // SHAPE[1]
    channel += CHUNK * SHAPE[0] * 32
    return channel, is_own & (channel < WIDTH)


@triton.jit
def _load_queries(
    queries: tl.tensor, is_query: tl.tensor, CHUNK: tl.constexpr, HEAD: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """A chunk's planes, and a column of what their products with the keys' planes and lifted scales lack."""
    FMT: tl.constexpr = HEAD.keys
    PLANES: tl.constexpr = plane_count(FMT.bits)
    wide, planes, exponent = (), (), tl.full((_ROWS,), 15, tl.int32)
    for index in tl.static_range(PLANES):
        channel, is_own = _own_columns(CHUNK, index, PLANES, HEAD.width, SHAPE)
        wide += (widen(tl.load(queries + channel, is_query & is_own, 0.0)),)
        exponent = tl.maximum(exponent, tl.max((as_bits(wide[index]) >> 23) & 0xFF, 1))
    for index in tl.static_range(PLANES):
        planes += ((wide[index] * as_float((268 - exponent) << 23)[:, None]).to(tl.float16),)
    UNIT: tl.constexpr = plane_unit(FMT.bits, FMT.emin, nvidia_capability())
    return planes, as_float((exponent - 14) << 23)[:, None] * (UNIT * _DROP)


@triton.jit
def _for_each_row(column: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(column[None, :], (SHAPE[0], SHAPE[1])).reshape(_ROWS)[:, None]


@triton.jit
def attend_to_split(
    queries: tl.tensor,
    is_query: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    MASK: tl.tensor,
    mask_stride: tl.tensor,
    mask_length: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`queries` and `is_query` are columns, in which the queries repeat for each block of a chunk.

    Gives the weighted sums of values, for `store_sums`, and columns of the highest logit and of the sum of the weights.
    """
    dtype: tl.constexpr = queries.dtype.element_ty
    K_FMT: tl.constexpr = HEAD.keys
    V_FMT: tl.constexpr = HEAD.values
    V_PLANES: tl.constexpr = plane_count(V_FMT.bits)
    BLOCKS: tl.constexpr = _ROWS // QUERIES
    CHUNKS: tl.constexpr = (HEAD.blocks + BLOCKS - 1) // BLOCKS
    SHAPE: tl.constexpr = (BLOCKS, QUERIES, TILE)

    # Triton fetches nothing ahead that is narrower than four bytes, so the scales and the mask are fetched by hand.
    token = tl.arange(0, TILE)
    next_k_scales = _load_scales(keys[1], start, end, HEAD.key_scale_stride, HEAD.blocks, SHAPE)
    next_v_scales = _load_scales(values[1], start, end, HEAD.value_scale_stride, HEAD.blocks, SHAPE)
    next_mask = load_mask(MASK, mask_stride, mask_length, start + token[None, :])

    q, factors, heaviest, mixed = (), (), (), ()
    for chunk in tl.static_range(CHUNKS):
        planes, factor = _load_queries(queries, is_query, chunk, HEAD, SHAPE)
        q += (planes,)
        factors += (tl.where(tl.abs(factor * scale) < 1.0, factor * scale, float("nan")),)
        heaviest += (tl.zeros((BLOCKS, QUERIES), tl.float32),)
        for _ in tl.static_range(V_PLANES):
            mixed += (tl.zeros((_ROWS, BLOCKS * 32 // V_PLANES), tl.float32),)
    highest, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)

    for first in range(start, end, TILE):
        k_scales, v_scales = next_k_scales, next_v_scales
        bias = bias_of(next_mask, token[None, :] < end - first)
        next_k_scales = _load_scales(keys[1], first + TILE, end, HEAD.key_scale_stride, HEAD.blocks, SHAPE)
        next_v_scales = _load_scales(values[1], first + TILE, end, HEAD.value_scale_stride, HEAD.blocks, SHAPE)
        next_mask = load_mask(MASK, mask_stride, mask_length, first + TILE + token[None, :])

        terms = tl.full(SHAPE, -0.0, tl.float32)
        for chunk in tl.static_range(CHUNKS):
            words = load_words(keys[0], first, end, TILE, HEAD.key_stride, K_FMT, chunk * BLOCKS, BLOCKS, HEAD.blocks)
            products = tl.zeros((_ROWS, TILE), tl.float32)
            for index in tl.static_range(plane_count(K_FMT.bits)):
                products = plain_dot(q[chunk][index], tl.trans(plane(words, index, K_FMT)), products)
            terms += (products * factors[chunk]).reshape(SHAPE) * _lifted(k_scales[chunk], K_FMT, dtype)
        logits = tl.sum(terms, 0) + bias
        higher = tl.maximum(highest, tl.max(logits, 1))
        shares, fading = tl.exp2((logits - higher[:, None]) * _LOG2_E), tl.exp2((highest - higher) * _LOG2_E)
        highest, total = higher, total * fading + tl.sum(shares, 1)

        # Each row of `mixed` counts in units of the largest weight that it has had.
        units, sums = (), ()
        for chunk in tl.static_range(CHUNKS):
            weights = shares[None, :, :] * _lifted(v_scales[chunk], V_FMT, dtype)
            faded = heaviest[chunk] * fading[None, :]
            units += (tl.maximum(tl.maximum(faded, tl.max(weights, 2)), 2.0**-112),)
            inverse = 1.0 / units[chunk]
            narrowed = (weights * (inverse * _TOP)[:, :, None]).reshape(_ROWS, TILE).to(tl.float16)
            kept = (faded * inverse).reshape(_ROWS)[:, None]
            words = load_words(
                values[0], first, end, TILE, HEAD.value_stride, V_FMT, chunk * BLOCKS, BLOCKS, HEAD.blocks
            )
            for index in tl.static_range(V_PLANES):
                sums += (plain_dot(narrowed, plane(words, index, V_FMT), mixed[chunk * V_PLANES + index] * kept),)
        heaviest, mixed = units, sums

    UNIT: tl.constexpr = plane_unit(V_FMT.bits, V_FMT.emin, nvidia_capability())
    summed = ()
    for chunk in tl.static_range(CHUNKS):
        unit = heaviest[chunk].reshape(_ROWS)[:, None] * (UNIT / _TOP)
        for index in tl.static_range(V_PLANES):
            summed += (mixed[chunk * V_PLANES + index] * unit * _DROP,)
    return summed, _for_each_row(highest, SHAPE), _for_each_row(total, SHAPE)


@triton.jit
def store_sums(
    rows: tl.tensor, is_query: tl.tensor, sums: tl.tuple, factor: tl.tensor, HEAD: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tensor:
    """Each times `factor`, to a column of pointers. Gives whether all are finite."""
    FMT: tl.constexpr = HEAD.values
    PLANES: tl.constexpr = plane_count(FMT.bits)
    SHAPE: tl.constexpr = (_ROWS // QUERIES, QUERIES)
    sizes = tl.zeros(sums[0].shape, tl.float32)
    for index in tl.static_range(len(sums)):
        channel, is_own = _own_columns(index // PLANES, index % PLANES, PLANES, HEAD.width, SHAPE)
        scaled = sums[index] * factor
        tl.store(rows + channel, narrow(scaled, rows.dtype.element_ty), is_query & is_own)
        sizes += tl.where(is_query & is_own, tl.abs(scaled), 0.0)
    return tl.sum(tl.sum(sizes, 1), 0) < float("inf")
