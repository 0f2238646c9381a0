"""MX in float64, straight from the definitions. It shares no code and no tables with the package."""

import numpy as np
import torch

# exponent bits, mantissa bits, largest value, and the fractions from which rne and above which rceil bump the scale
FORMATS = {
    "mxfp8_e4m3": (4, 3, 448, 1.9375, 1.75),
    "mxfp8_e5m2": (5, 2, 57344, 1.875, 1.75),
    "mxfp6_e2m3": (2, 3, 7.5, 1.9375, 1.875),
    "mxfp6_e3m2": (3, 2, 28, 1.875, 1.75),
    "mxfp4": (2, 1, 6, 1.75, 1.5),
    "mxint8": (0, 7, 127 / 64, 2 - 2**-7, 127 / 64),
}
FLOAT_FORMATS = [name for name in FORMATS if name != "mxint8"]
ROUNDINGS = ["floor", "ceil", "rne", "rceil"]


def bits_of(fmt):
    return 1 + sum(FORMATS[fmt][:2])


def code_values(fmt):
    exponent_bits, mantissa_bits, largest, *_ = FORMATS[fmt]
    if fmt == "mxint8":
        return np.arange(256).astype(np.int8) / 64
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    values = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values = np.where(values <= largest, values, np.where(mantissa == 0, np.inf, np.nan))
    return np.concatenate([values, -values])


def nearest_code(magnitude, fmt):
    grid = code_values(fmt)
    grid = grid[: np.flatnonzero(grid == FORMATS[fmt][2])[0] + 1]
    midpoints = (grid[1:] + grid[:-1]) / 2
    below, above = np.searchsorted(midpoints, magnitude, "left"), np.searchsorted(midpoints, magnitude, "right")
    return np.where(below % 2 == 0, below, above)


def quantize(x, fmt, rounding="floor", block_size=32):
    """Packed bytes and scale bytes, with blocks along the last axis."""
    *_, largest, rne_from, rceil_above = FORMATS[fmt]
    x = x.detach().cpu().double().numpy()
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block_size)]).reshape(*x.shape[:-1], -1, block_size)
    broken = ~np.isfinite(x).all(-1, keepdims=True)
    x = np.where(broken, 0.0, x)
    half_fraction, exponent = np.frexp(np.abs(x).max(-1, keepdims=True))
    f = 2 * half_fraction
    bump = {"floor": 0, "ceil": f > 1, "rne": f >= rne_from, "rceil": f > rceil_above}[rounding]
    power = np.where(f == 0, -127, np.clip(exponent - 1 - np.floor(np.log2(largest)) + bump, -127, 127))

    codes, bits = nearest_code(np.abs(x) / 2.0**power, fmt), bits_of(fmt)
    codes = np.where(np.signbit(x), -codes % 256 if fmt == "mxint8" else codes + 2 ** (bits - 1), codes)
    stream = ((codes[..., None] >> np.arange(bits)) & 1).astype(np.uint8).reshape(*x.shape[:-2], -1)
    scale = np.where(broken, 255, power + 127)[..., 0].astype(np.uint8)
    return torch.from_numpy(np.packbits(stream, -1, bitorder="little")), torch.from_numpy(scale)


def dequantize(data, scale, fmt, dtype=torch.float64, length=None):
    data, scale, bits = data.view(torch.uint8).cpu().numpy(), scale.view(torch.uint8).cpu().numpy(), bits_of(fmt)
    codes = np.unpackbits(data, -1, bitorder="little").reshape(*scale.shape, -1, bits) @ (1 << np.arange(bits))
    values = code_values(fmt)[codes] * np.where(scale == 255, np.nan, 2.0 ** (scale.astype(int) - 127))[..., None]
    limit = torch.finfo(dtype).max
    values = np.where(np.isinf(values), values, np.clip(values, -limit, limit))
    return torch.from_numpy(values).flatten(-2)[..., :length].to(dtype)


def round_trip(x, fmt, rounding="floor", block_size=32):
    return dequantize(*quantize(x, fmt, rounding, block_size), fmt, x.dtype, x.shape[-1])


def single(values):
    """Rounded to float32. After one float64 operation on float32 values, that is the same as rounding once."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float32).astype(np.float64)


def nvfp4_tensor_scale(x, axes=None):
    x = x.detach().cpu().double().numpy()
    peak = np.where(np.isfinite(x), np.abs(x), 0).max(axes, keepdims=axes is not None)
    return np.maximum(single(peak / (6 * 448)), 2.0**-100)


def nvfp4_quantize(x, tensor_scale):
    """Packed bytes and scale bytes, with blocks along the last axis. `tensor_scale` broadcasts to `x`."""
    x, t = x.detach().cpu().double().numpy(), np.asarray(tensor_scale, np.float64)[..., None]
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 16)]).reshape(*x.shape[:-1], -1, 16)
    broken = ~np.isfinite(x).all(-1, keepdims=True)
    x = np.where(broken, 0.0, x)
    peak = np.abs(x).max(-1, keepdims=True)
    scale = nearest_code(np.where(peak == 0, 1, single(peak / single(6 * t))), "mxfp8_e4m3").clip(1)
    codes = nearest_code(single(np.abs(x) / single(code_values("mxfp8_e4m3")[scale] * t)), "mxfp4") + 8 * np.signbit(x)
    data = (codes[..., 0::2] + 16 * codes[..., 1::2]).reshape(*x.shape[:-2], -1)
    return tuple(torch.from_numpy(part.astype(np.uint8)) for part in (data, np.where(broken, 0x7F, scale)[..., 0]))


def nvfp4_dequantize(data, scale, tensor_scale, dtype=torch.float64, length=None, divides=False):
    data, scale = (part.view(torch.uint8).cpu().numpy() for part in (data, scale))
    elements = code_values("mxfp4")[np.stack([data % 16, data // 16], -1).reshape(*scale.shape, 16)]
    block_scale, t = code_values("mxfp8_e4m3")[scale], np.asarray(tensor_scale, np.float64)
    values = elements * single(block_scale / t if divides else block_scale * t)[..., None]
    limit = torch.finfo(dtype).max
    values = np.clip(values if dtype == torch.float64 else single(values), -limit, limit)
    return torch.from_numpy(values).flatten(-2)[..., :length].to(dtype)


def nvfp4_round_trip(x, tensor_scale=None):
    tensor_scale = nvfp4_tensor_scale(x) if tensor_scale is None else tensor_scale
    return nvfp4_dequantize(*nvfp4_quantize(x, tensor_scale), tensor_scale, x.dtype, x.shape[-1])


def hadamard(size):
    """Sylvester's matrix, orthogonal."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float64) / size**0.5


def rotate(x, size):
    """Each group along the last axis, in float64."""
    return (x.cpu().double().unflatten(-1, (-1, size)) @ hadamard(size)).flatten(-2)


def butterflies(x, size):
    """`rotate` in the order of float32 operations that docs/numerics.md gives, rounded to the dtype of `x`."""
    values, place = x.detach().cpu().double().numpy(), np.arange(x.shape[-1])
    for distance in 2 ** np.arange(size.bit_length() - 1):
        with np.errstate(invalid="ignore"):
            partners = values[..., place ^ distance]
            values = single(np.where(place & distance, partners - values, values + partners))
    return torch.from_numpy(single(values * single(size**-0.5))).float().to(x.dtype)


def rotated_round_trip(x, fmt, rounding, size, block_size=32):
    """In float64, the values that a rotated cast stands for."""
    inner = butterflies(x, size).double()
    return rotate(nvfp4_round_trip(inner) if fmt == "nvfp4" else round_trip(inner, fmt, rounding, block_size), size)


def every_pattern(dtype):
    """Blocks of 32 in which each 16-bit pattern is once the largest, once among its neighbours, once among others."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    generator = torch.Generator().manual_seed(0)
    finite = patterns[patterns.isfinite()]
    shuffled = finite[torch.randperm(len(finite), generator=generator)]
    smaller = patterns[:, None] * (2 * torch.rand(2**16, 31, generator=generator) - 1) ** 3
    leading = torch.cat([patterns[:, None], smaller.to(dtype)], 1)
    return torch.cat([patterns, shuffled, torch.zeros(-len(finite) % 1024, dtype=dtype), leading.flatten()]).view(
        -1, 1024
    )


def every_code_and_scale(fmt):
    """Packed bytes and scale bytes that pair each code with each scale."""
    bits = bits_of(fmt)
    codes = np.tile(np.arange(256) % 2**bits, (256, 1))
    stream = ((codes[..., None] >> np.arange(bits)) & 1).astype(np.uint8).reshape(256, -1)
    scale = torch.arange(256).to(torch.uint8)[:, None].repeat(1, 8)
    return torch.from_numpy(np.packbits(stream, -1, bitorder="little")), scale


def assert_identical(got, want):
    """Equal bit for bit, the sign of zero included, but any NaN equals any other."""
    got, want = got.detach().cpu(), want.detach().cpu()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


def assert_matmul(got, want):
    """The accuracy promised of every route, against a float64 result."""
    assert got.shape == want.shape
    error = (got.detach().cpu().double() - want.cpu()).norm() / want.cpu().norm()
    assert error <= (3e-3 if got.dtype == torch.bfloat16 else 1e-3), error
