"""The cast kernels against their twins in plain torch, with no tolerance."""

from unittest import mock

import oracle
import pytest
import torch
from oracle import assert_identical

from mx_tensor import Format, Rounding, kernels
from mx_tensor.numerics import tiled
from mx_tensor.numerics.parts import Parts, empty_parts

NVFP4 = Format.nvfp4


def check(x, fmt, rounding, block_size=32):
    poisoned = empty_parts(x, fmt, block_size).map(lambda part: part.fill_(0xFF))
    with mock.patch.object(kernels.quantize, "empty_parts", return_value=poisoned):
        data, scale = kernels.quantize.quantize(x, fmt, rounding, block_size)
    want_data, want_scale = tiled.quantize(x.cpu().flatten(0, -2), fmt, rounding, block_size)
    assert torch.equal(scale.cpu().flatten(0, -2), want_scale)
    assert torch.equal(data.cpu().flatten(0, -2), want_data)
    return tiled.dequantize(Parts(want_data, want_scale), fmt, x.shape[-1], x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fmt", list(map(Format, oracle.FORMATS)))
def test_quantize_and_round_trip(fmt, dtype, kernel_device):
    patterns = oracle.every_pattern(dtype)
    x = torch.cat([patterns[:64], patterns[64::33]]).to(kernel_device)
    # A rounding is only a constant in the kernel, so the slow interpreter tries them all in one dtype.
    for rounding in Rounding if x.is_cuda or dtype == torch.bfloat16 else [Rounding.RCEIL]:
        want = check(x, fmt, rounding)
    assert_identical(kernels.activation_cast.cast(x[::3], fmt, rounding, 32, hadamard=None), want[::3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("fmt", list(map(Format, oracle.FORMATS)))
def test_dequantize(fmt, dtype, kernel_device):
    data, scale = oracle.every_code_and_scale(fmt.value)
    got = kernels.quantize.dequantize(Parts(data.to(kernel_device), scale.to(kernel_device)), fmt, 256, dtype)
    assert_identical(got, tiled.dequantize(Parts(data, scale), fmt, 256, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_nvfp4_casts(dtype, kernel_device):
    """Each row has a tensor scale of its own, and every other one is a divisor."""
    patterns = oracle.every_pattern(torch.bfloat16 if dtype == torch.float32 else dtype)
    noise = torch.randn(40, 1024) * torch.logspace(-3, 3, 64).repeat_interleave(16)
    rows = torch.cat([patterns[:: 1 if kernel_device == "cuda" else 37].to(dtype), noise.to(dtype)]).to(kernel_device)
    for x in (rows, rows[-40:, :1001].T, rows[-10:].view(2, -1)[:, :5003]):
        own = tiled.row_scales(x.cpu(), NVFP4)
        assert_identical(kernels.quantize.row_scales(x, NVFP4), own)
        own[::2] = -1 / own[::2]
        want, there = Parts(*tiled.quantize(x.cpu(), NVFP4, Rounding.RNE, 16, None, own), own), own.to(x.device)
        got = kernels.quantize.quantize(x, NVFP4, Rounding.RNE, 16, None, there)
        assert torch.equal(got.scale.cpu(), want.scale) and torch.equal(got.data.cpu(), want.data)
        values = tiled.dequantize(want, NVFP4, x.shape[1], dtype)
        assert_identical(kernels.quantize.dequantize(Parts(*got, there), NVFP4, x.shape[1], dtype), values)
        rounded = kernels.activation_cast.cast(x[-9:], NVFP4, Rounding.RNE, 16, tensor_scale=there[-9:], hadamard=None)
        assert_identical(rounded, values[-9:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_nvfp4_dequantizes_every_code_at_every_scale(dtype, kernel_device):
    data, scale = oracle.every_code_and_scale("mxfp4")
    parts = Parts(data, scale.repeat(1, 2), torch.full((256, 1), 77.7))
    got = kernels.quantize.dequantize(parts.map(lambda part: part.to(kernel_device)), NVFP4, 256, dtype)
    assert_identical(got, oracle.nvfp4_dequantize(*parts, dtype))


@pytest.mark.parametrize("block_size", [16, 32, 128])
@pytest.mark.parametrize("fmt", [Format.mxfp4, Format.mxfp6_e3m2, Format.mxfp8_e4m3])
def test_ragged_shapes_in_both_directions(fmt, block_size, kernel_device):
    x = torch.randn(2, 35, 1031, device=kernel_device)
    check(x.mT, fmt, Rounding.RNE, block_size)
    want = check(x, fmt, Rounding.RNE, block_size)
    data, scale = tiled.quantize(x.flatten(0, 1), fmt, Rounding.RNE, block_size)
    at_odd_address = torch.nn.functional.pad(data, (1, 0))[:, 1:]
    assert_identical(kernels.quantize.dequantize(Parts(at_odd_address, scale), fmt, 1031, x.dtype), want)
