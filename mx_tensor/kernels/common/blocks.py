"""The numerics of a block, as device functions: twins of those in mx_tensor.numerics.

A tile of blocks has shape [rows, blocks, block size], and its scale bytes, as int32, [rows, blocks]. A tensor
scale is [rows, 1], or None if the format has none.
"""

import triton
import triton.language as tl

from ...numerics import e4m3
from ...numerics.formats import Format
from .primitives import INTERPRETED, as_bits, as_float, narrow, nvidia_capability, widen
from .stochastic import round_at_random

E4M3 = tl.constexpr(Format.mxfp8_e4m3)
E4M3_NAN, E4M3_LEAST = tl.constexpr(e4m3.NAN), tl.constexpr(e4m3.LEAST)


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def peak_bits(blocks: tl.tensor) -> tl.tensor:
    """The bits of each block's largest magnitude. Unlike tl.max on floats, this keeps NaN."""
    if INTERPRETED:
        return tl.max(as_bits(blocks) & 0x7FFFFFFF, 2)
    else:
        return as_bits(tl.reduce(tl.abs(blocks), 2, _larger_or_nan))


@triton.jit
def choose_scales(peak: tl.tensor, FMT: tl.constexpr, CARRY: tl.constexpr) -> tl.tensor:
    normalised = tl.where(peak < (1 << 23), 2 * peak - (1 << 23), peak)
    scale = tl.minimum(tl.maximum(((normalised + CARRY) >> 23) - FMT.emax, 0), 254)
    return tl.where(peak >= 0x7F800000, 255, scale)


@triton.jit
def scale_values(scale: tl.tensor) -> tl.tensor:
    return as_float(tl.where(scale == 255, 0x7FC00000, tl.maximum(scale << 23, 1 << 22)))


@triton.jit
def under(values: tl.tensor, tensor_scale: tl.tensor) -> tl.tensor:
    return tl.where(tensor_scale < 0, tl.div_rn(values, -tensor_scale), values * tensor_scale)


@triton.jit
def multiplier(tensor_scale: tl.tensor) -> tl.tensor:
    """For a total, where the last bit of the division does not matter."""
    return tl.where(tensor_scale < 0, -1.0 / tensor_scale, tensor_scale)


@triton.jit
def e4m3_scale_values(scale: tl.tensor) -> tl.tensor:
    FMT: tl.constexpr = E4M3.value
    return decode(scale, FMT, True)


@triton.jit
def steps_of(scale: tl.tensor, tensor_scale: tl.tensor) -> tl.tensor:
    if tensor_scale is None:
        return scale_values(scale)
    else:
        return under(e4m3_scale_values(scale), tensor_scale)


@triton.jit
def choose_e4m3_scales(peak: tl.tensor, FMT: tl.constexpr, tensor_scale: tl.tensor) -> tl.tensor:
    ratio = tl.div_rn(as_float(peak), under(tl.zeros_like(tensor_scale) + FMT.largest, tensor_scale))
    ratio, is_finite = tl.where(peak == 0, 1.0, tl.maximum(ratio, E4M3_LEAST)), peak < 0x7F800000
    SCALE_FMT: tl.constexpr = E4M3.value
    codes = encode(ratio[:, :, None], tl.full(peak.shape, 1.0, tl.float32), is_finite, SCALE_FMT, True)
    return tl.where(is_finite, codes.reshape(peak.shape) & 0xFF, E4M3_NAN)


@triton.jit
def encode(
    blocks: tl.tensor, factor: tl.tensor, valid: tl.tensor, FMT: tl.constexpr, PORTABLE: tl.constexpr = False
) -> tl.tensor:
    """The code nearest to each value times its block's factor, saturating, in the low byte of an int32.

    A block that is not valid gets zeros. If PORTABLE, no GPU uses its own fp8 conversion.
    """
    values = blocks * factor[:, :, None]
    # For sm_89, Triton converts by way of float16, which rounds twice.
    if FMT.bits == 8 and not FMT.is_integer and not PORTABLE and nvidia_capability() >= 90:
        fp8 = tl.where(valid[:, :, None], values, 0.0).to(tl.float8e4nv if FMT.mantissa_bits == 3 else tl.float8e5)
        return fp8.to(tl.uint8, bitcast=True).to(tl.int32)
    else:
        MANTISSA: tl.constexpr = FMT.mantissa_bits
        limit = tl.where(valid, FMT.largest, 0.0)[:, :, None]
        magnitude = (
            tl.where(tl.abs(values) < limit, tl.abs(values), limit)
            if INTERPRETED
            else tl.minimum(tl.abs(values), limit)
        )
        binade = tl.maximum(as_float(as_bits(magnitude) & 0x7F800000), 2.0**FMT.emin)
        # The sum's last place is the element's, so the addition rounds, and its low bits count those places.
        # Its exponent counts binades, from a start that OFFSET cancels.
        OFFSET: tl.constexpr = (1 << 14) - ((150 + FMT.emin - MANTISSA) << MANTISSA)
        rounded = as_bits(binade * (((1 << 23) + OFFSET) / (1 << MANTISSA)) + magnitude)
        codes = rounded + (rounded >> (23 - MANTISSA))
        if FMT.is_integer:
            return tl.where(values < 0, -codes, codes)
        else:
            return codes - (as_bits(values) >> 31) * tl.where(valid, 1 << (FMT.bits - 1), 0)[:, :, None]


@triton.jit
def quantize(
    x: tl.tensor, FMT: tl.constexpr, CARRY: tl.constexpr, noise: tl.tensor = None, tensor_scale: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """Casts a tile of blocks, giving its codes and scale bytes. With `noise`, elements are rounded at random."""
    blocks = widen(x)
    if tensor_scale is None:
        scale = choose_scales(peak_bits(blocks), FMT, CARRY)
        factor, valid = scale_values(254 - scale), scale != 255
    else:
        scale = choose_e4m3_scales(peak_bits(blocks), FMT, tensor_scale)
        blocks = tl.div_rn(blocks, steps_of(scale, tensor_scale)[:, :, None])
        factor, valid = tl.full(scale.shape, 1.0, tl.float32), scale != E4M3_NAN
    if noise is not None:
        blocks, factor = round_at_random(blocks * factor[:, :, None], noise, FMT), tl.full(scale.shape, 1.0, tl.float32)
    return encode(blocks, factor, valid, FMT), scale


@triton.jit
def decode(codes: tl.tensor, FMT: tl.constexpr, PORTABLE: tl.constexpr = False) -> tl.tensor:
    """The float32 value of the code in the low bits of each integer. Higher bits are ignored.

    If PORTABLE, no GPU uses its own fp8 conversion.
    """
    if FMT.is_integer:
        # Placed under the exponent of 2^17, a byte counts 64ths. This is faster than an integer conversion.
        return as_float((codes.to(tl.int32) & 0xFF) ^ 0x48000080) - 131074.0
    elif FMT.bits == 8 and not PORTABLE and nvidia_capability() >= 89:
        return (
            codes.to(tl.uint8).to(tl.float8e4nv if FMT.mantissa_bits == 3 else tl.float8e5, bitcast=True).to(tl.float32)
        )
    else:
        magnitude = codes.to(tl.int32) & ((1 << (FMT.bits - 1)) - 1)
        sign = (codes.to(tl.int32) >> (FMT.bits - 1)) << 31
        # The fields line up with a float32's, subnormals too, and only the bias differs.
        values = as_float(sign | (magnitude << (23 - FMT.mantissa_bits))) * 2.0 ** (126 + FMT.emin)
        if FMT.bits == 8:
            infinite = (magnitude == 0x7C) & (FMT.mantissa_bits == 2)
            special = as_float(sign | tl.where(infinite, 0x7F800000, 0x7FC00000))
            values = tl.where(tl.abs(values) > FMT.largest, special, values)
        return values


@triton.jit
def apply_scales(
    elements: tl.tensor, scale: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr, tensor_scale: tl.tensor = None
) -> tl.tensor:
    """Dequantizes a tile of blocks."""
    return scaled(elements, steps_of(scale, tensor_scale)[:, :, None], FMT, dtype)


@triton.jit
def saturated(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    limit: tl.constexpr = 65504.0 if dtype == tl.float16 else (2 - 2.0**-dtype.fp_mantissa_width) * 2.0**127
    return tl.clamp(values, -limit, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def scaled(elements: tl.tensor, scale_value: tl.tensor, FMT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Saturating, unless the element itself is Inf."""
    values = elements * scale_value
    kept = saturated(values, dtype)
    if FMT.bits == 8 and FMT.mantissa_bits == 2:
        kept = tl.where(tl.abs(elements) > FMT.largest, values, kept)
    return narrow(kept, dtype)


@triton.jit
def round_trip(x: tl.tensor, FMT: tl.constexpr, CARRY: tl.constexpr, tensor_scale: tl.tensor = None) -> tl.tensor:
    """A tile of blocks, cast to FMT and back."""
    codes, scale = quantize(x, FMT, CARRY, None, tensor_scale)
    return apply_scales(decode(codes, FMT), scale, FMT, x.dtype, tensor_scale)
