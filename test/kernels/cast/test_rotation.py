"""The rotation inside the kernels' casts: its bits, and each route's result."""

import oracle
import pytest
import torch
from layers import quantized
from oracle import assert_identical

from mx_tensor import Format, MXInferenceConfig, Rounding, explain_route, kernels
from mx_tensor.backends.common.hardware import hardware_of
from mx_tensor.backends.routing import BACKENDS
from mx_tensor.numerics.parts import Parts
from mx_tensor.numerics.settings import Matmul, Settings, resolve
from mx_tensor.torch_internals import grouped_mm
from mx_tensor.workflow.weights import cast_weight

FP4, NVFP4 = Format.mxfp4, Format.nvfp4
BF16, FP16 = torch.bfloat16, torch.float16
CASES = [(16, FP16), (32, BF16), (64, torch.float32), (128, BF16)]


def uneven(rows, length, dtype):
    """Of such different sizes that the order of the sums shows, with zeros of both signs, NaN and Inf."""
    x = torch.randn(rows, length) * 2.0 ** torch.randint(-12, 6, (rows, length))
    x[0, :128], x[1, 5], x[2, 200] = -0.0, torch.nan, torch.inf
    return x.to(dtype)


@pytest.mark.parametrize(("size", "dtype"), CASES)
def test_the_activation_cast_has_the_specified_bits(size, dtype, kernel_device):
    x = uneven(9, 1152, dtype)
    want = oracle.butterflies(x, size)
    # Few rows have narrower tiles.
    got = kernels.activation_cast.cast(x[:3].to(kernel_device), None, Rounding.RNE, 32, hadamard=size)
    assert_identical(got, want[:3])
    got = kernels.activation_cast.cast(x.to(kernel_device), FP4, Rounding.RNE, 32, hadamard=size)
    assert_identical(got, oracle.round_trip(want, "mxfp4", "rne"))


@pytest.mark.parametrize(("size", "dtype", "is_transposed"), [(16, FP16, False), (32, BF16, False), (128, BF16, True)])
def test_a_weight_is_cast_and_restored(size, dtype, is_transposed, kernel_device):
    x = uneven(6, 384, dtype)
    x[3] = torch.finfo(dtype).max / 256
    there = x.to(kernel_device).t().contiguous().t() if is_transposed else x.to(kernel_device)
    parts = kernels.quantize.quantize(there, FP4, Rounding.RNE, 32, hadamard=size)
    want = oracle.quantize(oracle.butterflies(x, size), "mxfp4", "rne")
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(parts, want, strict=True))
    restored = oracle.butterflies(oracle.dequantize(*want, "mxfp4", torch.float32), size).to(dtype)
    assert_identical(kernels.quantize.dequantize(parts, FP4, 384, dtype, size), restored)


def test_restoring_saturates(kernel_device):
    parts = Parts(*oracle.quantize(torch.full((1, 32), 2.0**15), "mxfp4")).map(lambda part: part.to(kernel_device))
    assert kernels.quantize.dequantize(parts, FP4, 32, FP16, 32).tolist() == [[65504.0] + [0.0] * 31]


@pytest.mark.parametrize("length", [256, 4224])
def test_a_tensor_scale_is_that_of_the_rotated_row(length, kernel_device):
    x = uneven(3, length, BF16)
    want = torch.from_numpy(oracle.nvfp4_tensor_scale(oracle.butterflies(x, 64), -1)).float()
    assert_identical(kernels.quantize.row_scales(x.to(kernel_device), NVFP4, 64), want)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("size", "k", "keep_packed"),
    [(32, 256, True), (128, 384, False), pytest.param(64, 16448, False, marks=pytest.mark.gpu)],
)
def test_the_fold_rotates_as_it_casts(size, k, keep_packed, kernel_device):
    x = torch.randn(2, k).bfloat16()
    x[1, :128] *= 2.0**-20  # This row is marked, and so written once more.
    data, scale = (part.to(kernel_device) for part in oracle.quantize(torch.randn(1, k), "mxfp4"))
    matmul = Matmul(2, 1, k, BF16, Settings(FP4, 32, FP4, Rounding.RNE, hadamard=size))
    plan = kernels.fold.plan(data.device, matmul, (k, k // 2, k // 32), keep_packed)
    scratch = plan(x.to(kernel_device), data, scale).cpu()
    folded = plan.folded._make(region and region.of(scratch) for region in plan.folded)
    want = oracle.round_trip(oracle.butterflies(x, size), "mxfp4", "rne")
    first = folded.inputs[0].view(torch.float8_e4m3fn).float() * folded.row_scale[16]
    first = first.view(-1, 8, 4, 4).transpose(1, 2).flatten() if keep_packed else first
    assert folded.marked[16:18].tolist() == [0, 1]
    assert torch.equal(first[:k], want[0].float()) and torch.equal(folded.exact_inputs[1, :k], want[1])


def as_multiplied(x, activation, size):
    x = oracle.butterflies(x, size)
    if activation == "nvfp4":
        return oracle.nvfp4_round_trip(x, oracle.nvfp4_tensor_scale(x, -1)).double()
    return (x if activation is None else oracle.round_trip(x, activation, "rceil")).double()


def stored(dense, size):
    return oracle.round_trip(oracle.butterflies(dense, size), "mxfp4", "rceil").double()


def check_route(backend, activation, size, shape, device, dtype=BF16):
    m, n, k = shape
    x, dense, bias = (torch.randn(each).to(dtype) for each in ((m, k), (n, k), (n,)))
    x[:, 7] *= 30
    layer = quantized(dense / 8, bias, device, weight="mxfp4", activation=activation, backend=backend, hadamard=size)
    want = as_multiplied(x, activation, size) @ stored(dense / 8, size).T + bias.double()
    # Later calls take the shortcut.
    for _ in range(3 if device == "cuda" else 1):
        oracle.assert_matmul(layer(x.to(device)), want)


@pytest.mark.parametrize(
    ("backend", "activation", "size"),
    [
        ("torch", "mxfp4", 32),
        ("torch", None, 16),
        ("portable", None, 64),
        ("dequantize", "nvfp4", 32),
        ("scaled_mm", "mxfp4", 32),
    ],
)
def test_routes_of_any_gpu(backend, activation, size, kernel_device):
    check_route(backend, activation, size, (3, 16, 128), kernel_device)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("backend", "activation", "size", "shape", "dtype"),
    [
        ("triton", "mxfp4", 32, (1, 256, 4096), BF16),
        ("triton", None, 128, (2, 256, 4096), BF16),
        ("triton", "nvfp4", 16, (2, 256, 4096), BF16),
        ("triton", "mxfp4", 32, (100, 256, 4224), BF16),
        ("triton", None, 64, (100, 256, 4224), BF16),
        ("triton", "mxfp8_e4m3", 128, (40, 256, 1024), FP16),
        ("triton_fp8", "mxfp4", 32, (300, 256, 4096), BF16),
        ("triton_fp8", "mxfp8_e4m3", 128, (300, 256, 4096), BF16),
        ("scaled_mm", "mxfp8_e4m3", 16, (300, 256, 1040), BF16),
        ("dot_scaled", "mxfp4", 32, (130, 256, 512), BF16),
    ],
)
def test_routes_of_hopper(backend, activation, size, shape, dtype):
    check_route(backend, activation, size, shape, "cuda", dtype)


@pytest.mark.gpu
def test_a_rotation_changes_no_route():
    layers = [
        quantized(torch.ones(4096, 4096, dtype=BF16), None, "cuda", activation="mxfp8", hadamard=h) for h in (None, 32)
    ]
    for rows in (1, 64, 8192):
        plain, rotated = (
            explain_route(torch.empty(rows, 4096, dtype=BF16, device="cuda"), each.weight) for each in layers
        )
        assert plain == rotated


@pytest.mark.parametrize("activation", [None, "mxfp4"])
def test_experts(activation, kernel_device):
    dense, x = torch.randn(3, 64, 256).bfloat16() / 8, torch.randn(6, 256).bfloat16()
    config = MXInferenceConfig(weight="mxfp4", activation=activation, rounding="rceil", backend="triton", hadamard=32)
    stack, experts = cast_weight(dense.to(kernel_device), 2, config), torch.tensor([0, 0, 2, 2, 2, 2])
    matrices, there = stored(dense, 32)[experts], x.to(kernel_device).requires_grad_()
    want = (matrices @ as_multiplied(x, activation, 32)[..., None])[..., 0]
    got = grouped_mm(there, stack.mT, torch.tensor([2, 2, 6], dtype=torch.int32, device=kernel_device))
    oracle.assert_matmul(got, want)

    got.backward(grad := torch.randn_like(got))
    oracle.assert_matmul(there.grad, oracle.rotate((grad.cpu().double()[:, None] @ matrices)[:, 0], 32))

    matmul = Matmul(6, 64, 256, BF16, resolve(*stack._spec.named_settings))
    if gathered := BACKENDS["triton"].prepare_gathered(matmul, hardware_of(stack.device)):
        oracle.assert_matmul(gathered(there.detach(), stack._parts, None, experts.to(kernel_device)[:, None]), want)
