"""The kernels that decode weights in registers."""

import itertools

import oracle
import pytest
import torch
from layers import check_layer
from oracle import FORMATS

from mx_tensor import Format, Rounding, kernels
from mx_tensor.backends import plain
from mx_tensor.kernels import tiles

DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("m", [1, 7, 21])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_ragged_product(fmt, dtype, m, kernel_device):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, 1100), (70, 1100), (70,)))
    check_layer(x, weight / 30, fmt, kernel_device, bias, backend="triton")


@pytest.mark.parametrize("m", [8, 64])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", Format)
def test_every_code_at_every_scale_is_read_as_dequantize_reads_it(fmt, dtype, m, kernel_device):
    data, scale = oracle.every_code_and_scale(fmt.value)
    # Without their Inf and NaN, so that rows with ordinary scales stay on the fast path.
    finite = torch.from_numpy(oracle.code_values(fmt.value)).isfinite()
    data = data * finite if fmt.bits == 8 else data
    weight = oracle.dequantize(data, scale, fmt.value, dtype)
    # A one-hot row picks out one weight, exactly.
    columns = torch.arange(m) * 67 % 256
    parts = data.to(kernel_device), scale.to(kernel_device)
    got = kernels.fused.linear(torch.eye(256)[columns].to(kernel_device, dtype), *parts, None, fmt, None, Rounding.RNE)
    torch.testing.assert_close(got.cpu(), weight.T[columns], rtol=0, atol=0, equal_nan=True)


def every_tiling():
    """One layer for each tile configuration that the rules can pick, split and not."""
    found = {}
    for bits, m, n, k in itertools.product((4, 6, 8), (1, 4, 8, 16, 32, 64, 200), (64, 4096, 40000), (256, 16384)):
        few = m <= tiles.FEW_ROWS
        picked = tiles.few_rows_tiles(m, n, 132) if few else tiles.many_rows_tiles(m, n, k, bits, 132)
        found[bits, picked._replace(split=1)] = m
    return [(bits, picked, m) for (bits, picked), m in found.items()]


@pytest.mark.parametrize(("bits", "picked", "m"), every_tiling(), ids=str)
def test_every_tiling(bits, picked, m, kernel_device, monkeypatch):
    module = kernels.fused.few_rows if m <= tiles.FEW_ROWS else kernels.fused.many_rows
    # Uncached, so that these tiles reach no other test.
    monkeypatch.setattr(module, "_plan", module._plan.__wrapped__)
    n, k = (1000, 4096) if kernel_device == "cuda" else (picked.n + 3, 1024)
    x, weight = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16()
    fmt = {4: "mxfp4", 6: "mxfp6_e2m3", 8: "mxfp8_e4m3"}[bits]
    for split in (1,) if m <= tiles.FEW_ROWS else (1, 3):
        rule = "few_rows_tiles" if m <= tiles.FEW_ROWS else "many_rows_tiles"
        monkeypatch.setattr(module, rule, lambda *_, split=split: picked._replace(split=split))
        check_layer(x, weight, fmt, kernel_device, backend="triton")


@pytest.mark.parametrize("m", [3, 21])
def test_strided_operands(m, kernel_device):
    data, scale = (part.to(kernel_device) for part in oracle.quantize(torch.randn(80, 320), "mxfp4"))
    data, scale = data[::2, 16:112], scale[::2, 1:7]
    bias = torch.randn(80, device=kernel_device).bfloat16()[::2]
    wide = torch.randn(m, 400, device=kernel_device).bfloat16()
    # An aligned launch comes first, and must not be reused for the misaligned one.
    for x in (wide[:, :192], wide[:, 1:193], wide[:, :384:2], wide[:1, :192].expand(m, -1)):
        got = kernels.fused.linear(x, data, scale, bias, Format.mxfp4, None, Rounding.RNE)
        oracle.assert_product(got, plain.linear(x.double(), data, scale, bias.double(), Format.mxfp4))
