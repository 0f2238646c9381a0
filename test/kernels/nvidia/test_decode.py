"""The fast decode of the Gluon kernels, in a kernel that the interpreter can run too."""

import oracle
import pytest
import torch

from mx_tensor import Format

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from mx_tensor.kernels.nvidia import decode  # noqa: E402

pytestmark = pytest.mark.hopper


@triton.jit
def decode_rows(WORDS, SCALE, OUT, FMT: tl.constexpr):
    """Rows of 256 codes with one scale."""
    dtype: tl.constexpr = OUT.dtype.element_ty
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    words, factor = WORDS + row * (8 * FMT.bits), decode.factors(tl.load(SCALE + row * 8), FMT, dtype)
    if FMT.bits == 8:
        values = decode.decode_fours(tl.load(words + tl.arange(0, 64)[None, :]), decode.repeat(factor, 64), FMT, dtype)
    else:
        if FMT.bits == 4:
            early = tl.load(words + tl.arange(0, 32)[None, :])
            late = early
        else:
            words += 3 * tl.arange(0, 16)[None, :]
            early, late = decode.fp6_windows(tl.load(words), tl.load(words + 1), tl.load(words + 2))
        values = decode.decode_eights(early, late, decode.repeat(factor, 32), FMT, dtype)
    tl.store(OUT + row * 256 + tl.arange(0, 256)[None, :], values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fmt", list(map(Format, oracle.FORMATS)))
def test_each_code_at_each_scale_is_right_or_not_finite(fmt, dtype, kernel_device):
    data, scale = oracle.every_code_and_scale(fmt.value)
    want = oracle.dequantize(data, scale, fmt.value, dtype)
    if fmt.bits < 8:
        want = want.view(256, 32, 2, 4).mT.flatten(1)
    got = torch.empty_like(want, device=kernel_device)
    decode_rows[(16,)](data.view(torch.uint32).to(kernel_device), scale.to(kernel_device), got, fmt)
    has_headroom = fmt.bits < 8 and dtype == torch.bfloat16
    got = got.cpu() * 2**24 if has_headroom else got.cpu()
    assert torch.equal(got[got.isfinite()], want[got.isfinite()])
    fast = slice(127 - 103 if has_headroom else 0, 127 + 25 if dtype == torch.bfloat16 else 128)
    assert torch.equal(got[fast].isfinite(), want[fast].isfinite()), "these scales must not need the exact loop"


@triton.jit
def decode_nvfp4_rows(WORDS, SCALES, OUT, BYTE: tl.constexpr, FMT: tl.constexpr):
    dtype: tl.constexpr = OUT.dtype.element_ty
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    words = tl.load(WORDS + row * 32 + tl.arange(0, 32)[None, :])
    factor = decode.repeat(decode.e4m3_factors(tl.load(SCALES + row), BYTE, FMT, dtype), 32)
    tl.store(OUT + row * 256 + tl.arange(0, 256)[None, :], decode.decode_eights(words, words, factor, FMT, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("byte", [0, 1])
def test_each_nvfp4_code_at_each_scale_is_exact(byte, dtype, kernel_device):
    data, scale = oracle.every_code_and_scale("mxfp4")
    want = oracle.nvfp4_dequantize(data, scale.repeat(1, 2), 2.0**-12).view(256, 32, 2, 4).mT.flatten(1)
    # The other byte is NaN.
    scales = (torch.arange(256) << 8 * byte | 0x7F00 >> 8 * byte).to(kernel_device, torch.int32).view(torch.uint32)
    got = torch.empty_like(want, dtype=dtype, device=kernel_device)
    decode_nvfp4_rows[(16,)](data.view(torch.uint32).to(kernel_device), scales, got, byte, Format.nvfp4)
    oracle.assert_identical(got.double(), want)
