"""Our casts against torchao's own, on a CPU. docs/migrating.md lists the differences that are pinned here."""

import functools
import importlib.util
import math

import pytest
import torch
from oracle import FLOAT_FORMATS, ROUNDINGS, assert_identical

from mx_tensor import Format, MXTensor, to_mx

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torchao") is None, reason="needs torchao")

ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}
every_format = pytest.mark.parametrize("fmt", FLOAT_FORMATS)
every_rounding = pytest.mark.parametrize("rounding", ROUNDINGS)


def torchao_cast(x, fmt, rounding):
    from torchao.prototype.mx_formats import ScaleCalculationMode, mx_tensor

    mode = ScaleCalculationMode("even" if rounding == "rne" else rounding)
    return mx_tensor.MXTensor.to_mx(x, ELEMENTS[fmt], 32, mode)


def scales(t):
    return t.scale.view(torch.uint8).flatten()


def elements(t, fmt):
    """Bytes as torchao holds them, which for fp6 is one for each element."""
    data = t.qdata.view(torch.uint8)
    if isinstance(t, MXTensor) and "fp6" in fmt:
        words = (data.unflatten(1, (-1, 3)).int() << torch.tensor([0, 8, 16])).sum(2, keepdim=True)
        return (words >> torch.tensor([0, 6, 12, 18]) & 63).flatten(1).byte()
    return data


@functools.cache
def hard_blocks(dtype):
    """Every finite bfloat16, which has every tie of every format, beside its neighbours and beside far larger values.

    In float32 they come a last place to either side as well, and with random low bits.
    """
    generator = torch.Generator().manual_seed(0)
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.isfinite()]
    # Shuffled within about 4 binades, within about 32, and throughout.
    keys = (
        torch.arange(len(values)) + reach * torch.rand(len(values), generator=generator)
        for reach in (0, 2**9, 2**12, 2**20)
    )
    mixed = torch.cat([values[key.argsort()] for key in keys]).view(-1, 32)
    # Every magnitude of these binades is a block's largest: the lowest, those around 1, and the highest.
    peaks = torch.cat([torch.arange(128 * low, 128 * high) for low, high in [(0, 20), (125, 130), (252, 255)]])
    peaks = peaks.short().view(torch.bfloat16)[:, None] * torch.linspace(-1, 0.9, 32).bfloat16()
    x = torch.cat([mixed, peaks, torch.tensor([[0.0], [-0.0]]).expand(2, 32).bfloat16()]).to(dtype)
    if dtype == torch.float32:
        bits = x.view(torch.int32)
        noise = torch.randint(2**16, bits.shape, generator=generator, dtype=torch.int32)
        x = torch.cat([bits, bits + 1, bits - (x != 0).int(), bits + noise]).view(dtype)
    return x


def just_above_the_largest_element(x, fmt):
    """Whether a block's largest magnitude is above that element times a power of two, by under 1 part in 100,000."""
    ratio = x.double().abs().amax(1).frexp().mantissa / math.frexp(Format(fmt).largest)[0]
    return (ratio > 1) & (ratio < 1 + 1e-5)


@every_format
@every_rounding
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_same_bits(fmt, rounding, dtype):
    x = hard_blocks(dtype)
    if rounding == "rceil" and dtype == torch.float32:
        x = x[~just_above_the_largest_element(x, fmt)]
    ours, theirs = to_mx(x, fmt, rounding), torchao_cast(x, fmt, rounding)
    assert torch.equal(scales(ours), scales(theirs))
    same = (scales(ours) > 0) | (x == 0).all(1)
    assert same.float().mean() > 0.8
    assert torch.equal(elements(ours, fmt)[same], elements(theirs, fmt)[same])
    want = theirs.dequantize(dtype)[same]
    # Where a value rounds up past the dtype's range, torchao gives Inf and we saturate.
    assert_identical(ours.dequantize()[same], want.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))


@every_format
@every_rounding
def test_with_the_smallest_scale_torchao_halves_or_drops_the_values(fmt, rounding):
    x = torch.full((1, 32), 2.0**-127)
    ours, theirs = to_mx(x, fmt, rounding), torchao_cast(x, fmt, rounding)
    assert scales(ours).item() == scales(theirs).item() == 0
    assert torch.equal(ours.dequantize(), x)
    assert torch.equal(theirs.dequantize(), x * (0 if rounding == "rceil" else 0.5))


@every_format
def test_just_above_the_largest_element_torchaos_rceil_can_clip(fmt):
    edge = torch.full((1, 32), Format(fmt).largest * 2.0**-20)
    x = edge.nextafter(2 * edge)
    assert just_above_the_largest_element(x, fmt)
    assert scales(to_mx(x, fmt, "rceil")).item() == 127 - 19
    assert scales(torchao_cast(x, fmt, "rceil")).item() == 127 - 20


@every_format
@every_rounding
def test_a_block_with_nan_has_the_same_scale_and_values_but_other_elements(fmt, rounding):
    x = torch.tensor([[math.nan] + [1.0] * 31])
    ours, theirs = to_mx(x, fmt, rounding), torchao_cast(x, fmt, rounding)
    assert scales(ours).item() == scales(theirs).item() == 255
    assert ours.dequantize().isnan().all() and theirs.dequantize().isnan().all()
    assert not elements(ours, fmt).any() and elements(theirs, fmt).any()


@every_format
@every_rounding
@pytest.mark.parametrize("infinity", [math.inf, -math.inf])
def test_a_block_with_inf_is_nan_only_for_us(fmt, rounding, infinity):
    x = torch.tensor([[infinity] + [1.0] * 31])
    assert to_mx(x, fmt, rounding).dequantize().isnan().all()
    assert torchao_cast(x, fmt, rounding).dequantize().tolist() == [[infinity] + [0.0] * 31]


@every_format
def test_past_the_dtypes_range_torchao_decodes_inf_and_we_saturate(fmt):
    x = torch.full((1, 32), torch.finfo(torch.bfloat16).max, dtype=torch.bfloat16)
    assert torch.equal(to_mx(x, fmt, "rceil").dequantize(), x)
    assert torchao_cast(x, fmt, "rceil").dequantize().isposinf().all()
