"""The routes for block-scaled matrix instructions. Hopper and the interpreter emulate `dot_scaled`."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from layers import check_layer

from mx_tensor import Format, MXTensor, kernels, to_mx
from mx_tensor.backends.common.hardware import hardware_of
from mx_tensor.backends.matmul import block_scaled
from mx_tensor.backends.routing import choose_route
from mx_tensor.kernels.common.arguments import Operand
from mx_tensor.numerics.settings import Matmul, Settings

E4M3, E5M2, FP4 = "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4"
E8M0 = torch.float8_e8m0fnu
PAIRS = [(a, b) for a in (E4M3, E5M2, FP4) for b in (E4M3, E5M2, FP4)]


def operand(t):
    return Operand(t.qdata, t.scale, t.format)


def exact(t):
    return oracle.dequantize(t.qdata, t.scale, t.format.value, length=t.shape[1])


def swizzled_place(row, block, blocks):
    """The formula in the documentation of cuBLAS."""
    return (row // 128 * -(-blocks // 4) + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (128, 4), (130, 7), (384, 8)])
def test_swizzle_follows_its_index_formula(rows, blocks):
    scale = torch.randint(1, 256, (rows, 2 * blocks), dtype=torch.uint8)[:, ::2]
    want = torch.zeros(-(-rows // 128) * -(-blocks // 4) * 512, dtype=torch.uint8)
    want[swizzled_place(torch.arange(rows)[:, None], torch.arange(blocks), blocks)] = scale
    assert torch.equal(block_scaled.swizzle(scale), want)


@pytest.mark.parametrize("fmt", [E4M3, FP4])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 32), (200, 272, 416), (256, 128, 1024)])
def test_torch_accepts_the_blackwell_call_on_meta_tensors(m, n, k, fmt, monkeypatch):
    # Unlike the CUDA kernels, the meta kernels count fp4 scales by bytes: until 2.13, and F.scaled_mm's until 2.14.
    if fmt == FP4 and torch.__version__ < "2.13":
        pytest.skip("both of this torch's meta kernels are wrong for fp4")
    if torch.version.hip:
        pytest.skip("this torch checks the call for ROCm")
    calls, scaled_mm = [], F.scaled_mm

    def checked(a, b, a_scale, a_recipe, b_scale, *rest):
        # The older entry point has the stricter meta kernel: it checks strides and the number of scales.
        calls.append((a, b, a_scale, b_scale))
        out = torch._scaled_mm(*calls[0], out_dtype=rest[-1])
        return out if fmt == FP4 and torch.__version__ < "2.14" else scaled_mm(a, b, a_scale, a_recipe, b_scale, *rest)

    monkeypatch.setattr(F, "scaled_mm", checked)
    a, b = (operand(to_mx(torch.empty(rows, k, device="meta"), fmt)) for rows in (m, n))
    bias = None if fmt == FP4 else torch.empty(n, device="meta").bfloat16()
    out = block_scaled.torch_matmul(a, b, bias, torch.bfloat16, is_amd=False)
    assert (out.shape, out.dtype) == ((m, n), torch.bfloat16)
    [(a, b, a_scale, b_scale)] = calls
    with pytest.raises(RuntimeError):
        torch._scaled_mm(a, b, a_scale[4:], b_scale, out_dtype=torch.bfloat16)


def documented_scaled_mm(is_amd):
    """What torch's source says that F.scaled_mm takes and does, in float64."""

    def scaled_mm(a, b, a_scale, a_recipe, b_scale, b_recipe, a_order, b_order, bias, dtype):
        assert a_recipe == b_recipe == F.ScalingType.BlockWise1x32
        assert a_order == b_order == (F.SwizzleType.NO_SWIZZLE if is_amd else F.SwizzleType.SWIZZLE_32_4_4)
        assert not (is_amd and bias is not None)
        fmt, values = {torch.float8_e4m3fn: E4M3, torch.float4_e2m1fn_x2: FP4}[a.dtype], []
        for data, scale in ((a, a_scale), (b.t(), b_scale)):
            assert scale.dtype == E8M0
            assert all(part.is_contiguous() and part.data_ptr() % 16 == 0 for part in (data, scale))
            rows, blocks, scale = len(data), data.shape[1] // 4 // oracle.bits_of(fmt), scale.view(torch.uint8)
            if is_amd:
                assert rows % 32 == 0
                scale = scale.view(rows, blocks)
            else:
                scale = scale[swizzled_place(torch.arange(rows)[:, None], torch.arange(blocks), blocks)]
            values.append(oracle.dequantize(data, scale, fmt))
        return (values[0] @ values[1].T + (0 if bias is None or fmt == FP4 else bias)).to(dtype)

    return scaled_mm


@pytest.mark.parametrize("is_amd", [False, True])
@pytest.mark.parametrize("fmt", [E4M3, FP4])
def test_the_call_means_the_matmul(fmt, is_amd, monkeypatch):
    monkeypatch.setattr(F, "scaled_mm", documented_scaled_mm(is_amd))
    x = to_mx(torch.randn(150, 384) * 2.0 ** torch.randint(4, (150, 384)), fmt)
    weight, bias = to_mx(torch.randn(161, 384), fmt)[1:], 100 * torch.randn(160).bfloat16()
    bias = None if is_amd or fmt == FP4 else bias
    got = block_scaled.torch_matmul(operand(x), operand(weight), bias, torch.bfloat16, is_amd)
    oracle.assert_matmul(got, exact(x) @ exact(weight).T + (0 if bias is None else bias))
    assert got.is_contiguous()


@pytest.mark.parametrize(("activation", "fmt"), PAIRS)
def test_the_kernel_takes_e8m0_scales_and_leaves_them_alone(activation, fmt, kernel_device):
    # On a GPU that cannot compile the kernel, this raises, and the test is skipped.
    matmul = Matmul(20, 24, 256, torch.float16, Settings(Format(fmt), 32, Format(activation), backend="dot_scaled"))
    choose_route(matmul, hardware_of(torch.empty(0, device=kernel_device).device))
    x, weight = (to_mx(torch.randn(n, 256, device=kernel_device), f) for n, f in ((20, activation), (24, fmt)))
    a, b = operand(x), operand(weight)
    before = a.scale.view(torch.uint8).clone()
    oracle.assert_matmul(kernels.dot_scaled.multiply(a, b, None, 256, torch.float16), exact(x) @ exact(weight).T)
    assert torch.equal(a.scale.view(torch.uint8), before)


@pytest.mark.parametrize(("activation", "fmt"), [(E5M2, FP4), (FP4, E4M3)])
def test_fp4_widened_to_e4m3_as_on_sm_120(activation, fmt, kernel_device, monkeypatch):
    monkeypatch.setattr(kernels.dot_scaled, "_plan", kernels.dot_scaled._plan.__wrapped__)
    monkeypatch.setattr(kernels.dot_scaled, "_mixes_widths", lambda capability: False)
    x, weight = torch.randn(20, 200).half(), torch.randn(24, 200).half()
    check_layer(x, weight, fmt, kernel_device, None, activation, backend="dot_scaled")


@pytest.mark.parametrize(
    ("m", "n", "k", "fmt", "activation", "dtype"),
    [
        (130, 129, 135, E5M2, E5M2, torch.float16),
        (1030, 130, 7, FP4, E4M3, torch.bfloat16),  # two bands of tiles
        pytest.param(1500, 3000, 2880, E4M3, FP4, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(1500, 3000, 4096, FP4, FP4, torch.float16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_dot_scaled_on_many_tiles(m, n, k, fmt, activation, dtype, kernel_device):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,)))
    check_layer(x, weight / 8, fmt, kernel_device, bias, activation, backend="dot_scaled")


def layer_for(weight, backend):
    """A layer whose weight has these very bytes."""
    spec = weight._spec._replace(activation=weight.format.value, activation_rounding="rceil", backend=backend)
    return lambda x: F.linear(x, weight._with_spec(spec))


@pytest.mark.parametrize(
    "backend", ["dot_scaled", "portable", pytest.param("scaled_mm", marks=pytest.mark.block_scaled)]
)
@pytest.mark.parametrize("fmt", [E4M3, FP4])
@pytest.mark.subnormals
def test_scale_bytes_0_and_255(fmt, backend, kernel_device):
    if backend == "scaled_mm" and fmt not in hardware_of(torch.device("cuda", 0)).architecture.torch_block_scaled:
        pytest.skip("torch has no such matmul on this GPU")
    ones = torch.ones(160, 128)
    data, scale = oracle.quantize(ones, fmt)
    one = 2.0 ** (127 - int(scale[0, 0]))  # the element that stands for 1
    # Each in a tile of its own, so that neither hides the other.
    scale[3], scale[150, 1] = 0, 255
    weight = MXTensor.from_parts(data.to(kernel_device), scale.to(kernel_device).view(E8M0), fmt)
    x = ones[:130].clone()
    x[0], x[129] = 2.0**100, 2.0**-127
    got = layer_for(weight, backend)(x.to(kernel_device, torch.bfloat16))
    want = (x.double() @ exact(weight).T).bfloat16()
    assert (want[0, 3], want[129, 0]) == (128 * one * 2.0**-27, 2.0**-120)
    assert want.isnan().sum() == 130
    oracle.assert_identical(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.subnormals
def test_only_tiles_with_extreme_scales_are_recomputed(dtype, kernel_device):
    largest = 127 + (127 if dtype == torch.bfloat16 else 15) - Format.mxfp4.emax
    data, scale = oracle.quantize(torch.randn(640, 64), FP4)
    data[5, :16], scale[5, 0] = 0x88, 0  # zeros, of either sign
    scale[130, 1], scale[260, 1], scale[390, 0], scale[639, 1] = largest, largest + 1, 0, 255
    weight = MXTensor.from_parts(data.to(kernel_device), scale.to(kernel_device), FP4)
    x = to_mx(torch.eye(64, device=kernel_device)[32:], E4M3)
    out = torch.full((32, 640), -77.0, dtype=dtype, device=kernel_device)
    kernels.scale_fixup.recompute(out, operand(x), operand(weight), None, 64)
    assert out[:, :256].eq(-77).all()
    want = oracle.dequantize(data, scale, FP4, dtype).T[32:, 256:]
    torch.testing.assert_close(out[:, 256:].cpu(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.block_scaled
@pytest.mark.parametrize("data", ["signed", "positive"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 32, 128), (333, 416, 384), (2048, 4096, 4096)])
def test_torch_on_block_scaled_hardware(m, n, k, data):
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((m, k), (n, k), (n,)))
    x, weight = (x.abs(), weight.abs()) if data == "positive" else (x, weight)
    architecture = hardware_of(torch.device("cuda", 0)).architecture
    for fmt in architecture.torch_block_scaled:
        check_layer(x, weight / 8, fmt.value, "cuda", None, fmt.value, backend="scaled_mm")
    bias = None if architecture.is_amd else bias.half()
    check_layer(x.half(), weight.half() / 8, E4M3, "cuda", bias, E4M3, backend="scaled_mm")
