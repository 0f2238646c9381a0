"""MX times MX by `tl.dot_scaled`, for nvfp4, or any pair of e4m3, e5m2 and fp4. `scale_fixup` must follow those."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ...numerics.formats import Format
from ..common import blocks
from ..common.arguments import Operand, as_bytes
from ..common.heuristics import DOT_SCALED_TILE, program_count
from ..common.launch import Launch
from ..common.primitives import INTERPRETED, dot, narrow, nvidia_capability, widen

TILE_M, TILE_N, TILE_K = map(tl.constexpr, DOT_SCALED_TILE[:3])
BAND = tl.constexpr(8)
"""Tiles are taken in bands of this many along the input, so that those in progress share what is in the cache."""


@triton.constexpr_function
def _element_name(bits: int, mantissa_bits: int) -> str:
    return f"e{bits - 1 - mantissa_bits}m{mantissa_bits}"


@triton.jit
def tile_rows(M: tl.tensor, N: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows of the input, and of the weight."""
    tile, down, across = tl.program_id(0), tl.cdiv(M, TILE_M), tl.cdiv(N, TILE_N)
    first = tile // (BAND * across) * BAND
    height, rest = tl.minimum(down - first, BAND), tile % (BAND * across)
    first_m, first_n = (first + rest % height).to(tl.int64) * TILE_M, (rest // height).to(tl.int64) * TILE_N
    return first_m + tl.arange(0, TILE_M), first_n + tl.arange(0, TILE_N)


@triton.jit
def store_tile(
    Y: tl.tensor, total: tl.tensor, BIAS: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor
) -> None:
    if BIAS is not None:
        total += widen(tl.load(BIAS + n, n < N, 0.0))[None, :]
    tl.store(Y + m[:, None] * N + n[None, :], narrow(total, Y.dtype.element_ty), (m[:, None] < M) & (n[None, :] < N))


@triton.jit
def _load(
    data_rows: tl.tensor, scale_rows: tl.tensor, step: tl.tensor, K: tl.tensor, FMT: tl.constexpr, RAGGED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    byte = step * (TILE_K * FMT.bits // 8) + tl.arange(0, TILE_K * FMT.bits // 8)[None, :]
    BLOCK: tl.constexpr = FMT.scale_type.block_size
    block, count = step * (TILE_K // BLOCK) + tl.arange(0, TILE_K // BLOCK)[None, :], tl.cdiv(K, BLOCK)
    if RAGGED:
        # Foreign fp8 may hold NaN in the padding of a short block. fp4 has none, so it is read in whole blocks.
        end = K if FMT.bits == 8 else count * (BLOCK // 2)
        finite: tl.constexpr = 0 if FMT.has_tensor_scale else 127
        return tl.load(data_rows + byte, byte < end, 0), tl.load(scale_rows + block, block < count, finite)
    else:
        return tl.load(data_rows + byte), tl.load(scale_rows + block)


@triton.jit
def _as_e4m3(data: tl.tensor) -> tl.tensor:
    """The e4m3 bytes of packed fp4, whose values it holds exactly."""
    codes = tl.interleave(data, data >> 4)
    magnitude = codes & 7
    return tl.where(magnitude < 2, magnitude * 0x30, magnitude * 4 + 0x30) | ((codes & 8) << 4)


@triton.jit
def _emulated(data: tl.tensor, scale: tl.tensor, FMT: tl.constexpr) -> tl.tensor:
    """A stand-in. Like Triton's own emulation on a GPU, it reads scale byte 0 as zero."""
    codes = tl.interleave(data, data >> 4) if FMT.bits == 4 else data
    if FMT.has_tensor_scale:
        factors = blocks.e4m3_scale_values(scale)
    else:
        factors = tl.where(scale == 0, 0.0, blocks.scale_values(scale.to(tl.int32)))
    elements = blocks.decode(codes, FMT).reshape(scale.shape[0], scale.shape[1], TILE_K // scale.shape[1])
    return (elements * factors[:, :, None]).reshape(codes.shape)


@triton.jit(do_not_specialize=["M"])
def _dot_scaled(
    A: tl.tensor,
    A_SCALE: tl.tensor,
    B: tl.tensor,
    B_SCALE: tl.tensor,
    A_TENSOR_SCALE: tl.tensor,
    B_TENSOR_SCALE: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    a_stride: tl.tensor,
    a_scale_stride: tl.tensor,
    b_stride: tl.tensor,
    b_scale_stride: tl.tensor,
    A_FMT: tl.constexpr,
    B_FMT: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """With WIDEN, fp4 is multiplied as e4m3."""
    m, n = tile_rows(M, N)
    a_row, b_row = tl.minimum(m, M - 1)[:, None], tl.minimum(n, N - 1)[:, None]
    A_AS: tl.constexpr = blocks.E4M3.value if WIDEN and A_FMT.bits == 4 else A_FMT
    B_AS: tl.constexpr = blocks.E4M3.value if WIDEN and B_FMT.bits == 4 else B_FMT
    A_NAME: tl.constexpr = _element_name(A_AS.bits, A_AS.mantissa_bits)
    B_NAME: tl.constexpr = _element_name(B_AS.bits, B_AS.mantissa_bits)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(K, TILE_K)):
        a, a_scale = _load(A + a_row * a_stride, A_SCALE + a_row * a_scale_stride, step, K, A_FMT, RAGGED)
        b, b_scale = _load(B + b_row * b_stride, B_SCALE + b_row * b_scale_stride, step, K, B_FMT, RAGGED)
        if A_AS.bits != A_FMT.bits:
            a = _as_e4m3(a)
        if B_AS.bits != B_FMT.bits:
            b = _as_e4m3(b)
        if INTERPRETED:
            total = tl.dot(_emulated(a, a_scale, A_AS), _emulated(b, b_scale, B_AS).T, total, input_precision="ieee")
        elif A_FMT.has_tensor_scale and nvidia_capability() == 90:
            # Triton emulates only e8m0 scales. This lets the rest of the kernel be tested on Hopper.
            total = dot(_emulated(a, a_scale, A_AS).to(tl.float16), _emulated(b, b_scale, B_AS).to(tl.float16).T, total)
        else:
            if A_FMT.has_tensor_scale:
                a_scale, b_scale = a_scale.to(tl.float8e4nv, bitcast=True), b_scale.to(tl.float8e4nv, bitcast=True)
            total = tl.dot_scaled(a, a_scale, A_NAME, b.T, b_scale, B_NAME, total)
    if A_FMT.has_tensor_scale:
        total *= blocks.multiplier(tl.load(A_TENSOR_SCALE + a_row))
        total *= blocks.multiplier(tl.load(B_TENSOR_SCALE + tl.minimum(n, N - 1)))[None, :]
    store_tile(Y, total, BIAS, m, n, M, N)


def _mixes_widths(capability: int) -> bool:
    """For sm_120 and sm_121, Triton emulates fp8 x fp4, but not fp8 x fp8."""
    return capability not in (120, 121)


def _stages(capability: int) -> int:
    if capability == 90:
        return 1  # Pipelined, Hopper's emulation would meet the race that `primitives.dot` describes.
    return DOT_SCALED_TILE.stages if capability else 2  # AMD's pipeliner is made for two.


def _options(k: int, formats: tuple[Format, ...]) -> dict[str, Any]:
    capability = nvidia_capability()
    widens = formats[0].bits != formats[1].bits and not _mixes_widths(capability)
    return {"RAGGED": k % DOT_SCALED_TILE.k != 0, "WIDEN": widens, "num_stages": _stages(capability)}


@functools.lru_cache(maxsize=2048)
def _plan(kernel: Any, device: torch.device, dtype: torch.dtype, has_bias: bool, *arguments: Any) -> Launch:
    names = "M", "N", "K", "a_stride", "a_scale_stride", "b_stride", "b_scale_stride", "A_FMT", "B_FMT"
    bound = dict(zip(names, arguments, strict=True), num_warps=DOT_SCALED_TILE.warps, num_stages=1)
    if kernel is _dot_scaled:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            bound |= _options(bound["K"], arguments[-2:])
    return Launch(kernel, (program_count(DOT_SCALED_TILE, *arguments[:2]),), device, **bound)


def launch(
    kernel: Any, out: torch.Tensor, a: Operand, b: Operand, bias: torch.Tensor | None, k: int, *others: Any
) -> None:
    """A program for each tile of the contiguous `out`. `others` are the arguments between the blocks and the bias."""
    parts = [as_bytes(part) for part in (a.data, a.scale, b.data, b.scale)]
    arguments = *out.shape, k, *(part.stride(0) for part in parts), a.format, b.format
    _plan(kernel, out.device, out.dtype, bias is not None, *arguments)(*parts, *others, bias, out)


def multiply(a: Operand, b: Operand, bias: torch.Tensor | None, k: int, dtype: torch.dtype) -> torch.Tensor:
    """`a @ b.T + bias`. The rows of each part are contiguous, and `a` has zeros in the padding of a short block."""
    out = a.data.new_empty((len(a.data), len(b.data)), dtype=dtype)
    launch(_dot_scaled, out, a, b, bias, k, a.tensor_scale, b.tensor_scale)
    return out
