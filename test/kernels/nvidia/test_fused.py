"""The kernels that decode weights in registers. Without a GPU, "triton" is the portable kernel too."""

import functools

import oracle
import pytest
import torch
from layers import check_layer, quantized
from oracle import FORMATS

from mx_tensor import Format, Rounding, kernels
from mx_tensor.backends import linear
from mx_tensor.kernels.common import heuristics
from mx_tensor.numerics.parts import Parts
from mx_tensor.numerics.settings import Settings

DTYPES = [torch.bfloat16, torch.float16]
GPU = pytest.mark.gpu
FORMAT_OF = {4: "mxfp4", 6: "mxfp6_e2m3", 8: "mxfp8_e4m3"}


@pytest.mark.parametrize(
    ("m", "backend"), [*(pytest.param(m, "triton", marks=GPU) for m in (1, 7, 13, 21)), (21, "portable")]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_ragged_matmul(fmt, dtype, m, backend, kernel_device):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, 1100), (70, 1100), (70,)))
    check_layer(x, weight / 30, fmt, kernel_device, bias, backend=backend)


@pytest.mark.parametrize(("m", "backend"), [*(pytest.param(m, "triton", marks=GPU) for m in (8, 64)), (64, "portable")])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", list(map(Format, oracle.FORMATS)))
@pytest.mark.subnormals
def test_every_code_at_every_scale_is_read_as_dequantize_reads_it(fmt, dtype, m, backend, kernel_device):
    data, scale = oracle.every_code_and_scale(fmt.value)
    # Without their Inf and NaN, so that rows with ordinary scales stay on the fast path.
    finite = torch.from_numpy(oracle.code_values(fmt.value)).isfinite()
    data = data * finite if fmt.bits == 8 else data
    weight = oracle.dequantize(data, scale, fmt.value, dtype)
    # A one-hot row picks out one weight, exactly.
    columns = torch.arange(m) * 67 % 256
    parts = Parts(data.to(kernel_device), scale.to(kernel_device))
    x = torch.eye(256)[columns].to(kernel_device, dtype)
    got = linear.linear(x, parts, None, Settings(fmt, backend=backend))
    torch.testing.assert_close(got.cpu(), weight.T[columns], rtol=0, atol=0, equal_nan=True)


@GPU
@pytest.mark.parametrize("m", [1, 64])
@pytest.mark.parametrize("fmt", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"])
def test_blocks_of_zeros_and_the_ends_of_the_fast_decode(fmt, m):
    """Each tile has one kind of block, since any other could send it through the exact loop."""
    scales = torch.tensor([0, 23, 24, 103, 151, 152, 160, 254, 255]).byte().repeat_interleave(256)
    data, scale = oracle.quantize(torch.randn(len(scales), 256), fmt)
    data[:, 4 * Format(fmt).bits :], scale[:, 1:], scale[:, 0] = 0, 0, scales
    data.view(-1, 2, 128, data.shape[1])[:, 1] = 0
    x, parts = torch.eye(256).bfloat16()[:m].cuda(), Parts(data.cuda(), scale.cuda())
    got = linear.linear(x, parts, None, Settings(Format(fmt), backend="triton"))
    want = oracle.dequantize(data, scale, fmt, torch.bfloat16).T[:m]
    want[:, scales == 255] = torch.nan
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("fmt", "largest"), [("mxfp8_e4m3", 448), ("mxfp8_e5m2", torch.nan)])
def test_ocp_bytes_are_not_read_as_fnuz(fmt, largest, kernel_device):
    """As fnuz, 0x80 would be NaN and 0x7E a smaller number."""
    data = torch.tensor([[0x7E], [0x80]], dtype=torch.uint8, device=kernel_device).repeat(1, 32)
    parts, x = Parts(data, torch.full_like(data[:, :1], 127)), torch.eye(1, 32, device=kernel_device).half()
    want = torch.tensor([[largest, -0.0]]).half()
    oracle.assert_identical(kernels.quantize.dequantize(parts, Format(fmt), 1, torch.float16).T, want)
    oracle.assert_identical(linear.linear(x, parts, None, Settings(Format(fmt), backend="portable")), want.abs())


@pytest.mark.parametrize(
    ("m", "n", "k", "block_size"),
    [(3, 70, 600, 16), (70, 30, 300, 128), *(pytest.param(m, 5000, 2880, 32, marks=GPU) for m in (16, 32, 64, 2000))],
)
@pytest.mark.parametrize("bits", FORMAT_OF)
def test_every_tiling_of_the_portable_kernel(bits, m, n, k, block_size, kernel_device):
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((m, k), (n, k), (n,)))
    weight[-1] *= 2**20
    got, want = check_layer(x, weight, FORMAT_OF[bits], kernel_device, bias, block_size=block_size, backend="portable")
    oracle.assert_matmul(got[:, :-1], want[:, :-1])


def force(monkeypatch, module, **rules):
    # A cache of its own, so that these tiles reach no other test.
    monkeypatch.setattr(module, "_plan", functools.cache(module._plan.__wrapped__))
    linear.forget_routes()
    for name, result in rules.items():
        monkeypatch.setattr(module, name, lambda *_, result=result: result)


def check_fast_and_exact_loops(m, n, k, bits, dtype=torch.bfloat16):
    """A row of NaN sends its tile through the exact loop at every step, and so does NaN in the padding at the last."""
    x, weight = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
    layer = quantized(weight, None, "cuda", weight=FORMAT_OF[bits], backend="triton")
    layer.weight.scale.view(torch.uint8)[n // 2] = 255
    if bits == 8:
        layer.weight.qdata.view(torch.uint8)[7, k:] = 0xFF
    got = layer(x.cuda()).cpu()
    oracle.assert_identical(layer(x.cuda()).cpu(), got)  # This time by address.
    want = x.double() @ oracle.round_trip(weight, FORMAT_OF[bits], "rceil").double().T
    want[:, n // 2] = torch.nan
    assert torch.equal(got.isnan(), want.isnan())
    for columns in (slice(None), slice(16), slice(n // 2 - 4, n // 2 + 12)):
        oracle.assert_matmul(got[:, columns].nan_to_num(), want[:, columns].nan_to_num())


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("bits", "picked"), [(b, t) for b, table in heuristics.CANDIDATES.items() for t in table], ids=str
)
def test_every_tiling_of_the_gemm(bits, picked, monkeypatch, request):
    monkeypatch.setattr(heuristics, "prefers_gemv", lambda *_: False)
    request.addfinalizer(linear.forget_routes)
    for split, whole, m, k in ((1, 0, 0, 4096), (3, 0, 3, 4096), (4, 3, 3, 4096), (2, 0, -1, 2870)):
        force(monkeypatch, kernels.gemm_sm90, gemm_tiles=picked._replace(split=split, whole=whole))
        check_fast_and_exact_loops(picked.m + m, 1000, k, bits)
    if picked.pieces > 1:  # Their instruction is written out for each dtype.
        check_fast_and_exact_loops(picked.m, 1000, 2870, bits, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [2, 3, 8, 9, 16])
@pytest.mark.parametrize(("k", "warps"), [(1024, 4), (2870, 4), (4096, 8)])
@pytest.mark.parametrize("bits", FORMAT_OF)
def test_every_tiling_of_the_gemv(bits, k, warps, m):
    assert heuristics.prefers_gemv(m, 1000, k)
    assert heuristics.gemv_tiles(m, 1000, k, bits, 132).warps == warps
    check_fast_and_exact_loops(m, 1000, k, bits)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_random_shapes(seed):
    torch.manual_seed(seed)
    m, n, k = (int(2 ** (top * torch.rand(()))) for top in (9, 11, 12))
    x, weight, bias = (torch.randn(shape).to(DTYPES[seed % 2]) for shape in ((m, k), (n, k), (n,)))
    check_layer(x, weight / 8, list(FORMATS)[seed // 2 % len(FORMATS)], "cuda", bias, backend="triton")


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_new_row_count_or_layer_compiles_little():
    def variants():
        used = (
            kernels.gemm_sm90._gemm_sm90,
            kernels.activation_cast._activation_cast,
            kernels.gemm_sm90.split_k._split_k_reduce,
        )
        return sum(len(kernel.device_caches[0][0]) for kernel in used)

    def run(n, k, row_counts):
        layer = quantized(torch.randn(n, k).bfloat16(), None, "cuda", weight="mxfp4", backend="triton")
        for m in row_counts:
            layer(torch.ones(m, k, device="cuda", dtype=torch.bfloat16))

    before = variants()
    run(4096, 4096, range(9, 700))
    run(14336, 2048, range(9, 700, 7))
    assert variants() - before <= len(heuristics.CANDIDATES[4]) + 4


@pytest.mark.parametrize(
    ("fmt", "m", "backend"),
    [
        ("mxfp4", 21, "portable"),
        ("mxfp4", 21, "dot_scaled"),
        ("mxfp4", 2, "scaled_mm"),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                *((f, m, "triton") for f in ("mxfp4", "mxfp6_e2m3") for m in (1, 3, 70)),
                *((f, 21, "triton_fp8") for f in ("mxfp4", "mxfp8_e4m3")),
            ]
        ),
    ],
)
def test_strided_operands(fmt, m, backend, kernel_device):
    fmt, activation = Format(fmt), None if backend in ("triton", "portable") else Format.mxfp8_e4m3
    data, scale = (part.to(kernel_device) for part in oracle.quantize(torch.randn(80, 320), fmt.value))
    data, scale = data[::2, 4 * fmt.bits : 28 * fmt.bits], scale[::2, 1:7]
    bias = torch.randn(80, device=kernel_device).bfloat16()[::2]
    wide = torch.randn(m, 400, device=kernel_device).bfloat16()
    # An aligned launch comes first, and must not be reused for the misaligned one.
    for x in (wide[:, :192], wide[:, 1:193], wide[:, :384:2], wide[:1, :192].expand(m, -1)):
        got = linear.linear(x, Parts(data, scale), bias, Settings(fmt, 32, activation, Rounding.FLOOR, backend))
        inputs = x.cpu() if activation is None else oracle.round_trip(x.cpu(), activation.value)
        oracle.assert_matmul(got, inputs.double() @ oracle.dequantize(data, scale, fmt.value).T + bias.cpu())
