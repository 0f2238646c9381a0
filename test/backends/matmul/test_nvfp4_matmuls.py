"""NVFP4 on every route, against the oracle."""

import itertools

import oracle
import pytest
import torch
import torch.nn.functional as F
from nvfp4_layers import as_activations, calibrated, exact, with_uneven_rows
from oracle import assert_identical

from mx_tensor import Format, MXTensor, explain_route, to_mx
from mx_tensor.backends.common.architectures import KNOWN
from mx_tensor.backends.common.hardware import Hardware, hardware_of
from mx_tensor.backends.routing import BACKENDS, choose_route
from mx_tensor.numerics.settings import Matmul, Settings
from mx_tensor.torch_internals import grouped_mm

DTYPES = [torch.bfloat16, torch.float16]
GPU, NVFP4 = pytest.mark.gpu, Format.nvfp4
ROUTES = [(3, "auto"), (21, "torch"), (21, "dequantize"), (21, "portable")]
ROUTES += [pytest.param(m, "triton", marks=GPU) for m in (1, 3, 7, 13, 21, 50, 130, 700)]


def rounded(x, tensor_scale=None):
    own = oracle.nvfp4_tensor_scale(x, -1) if tensor_scale is None else tensor_scale
    return oracle.nvfp4_round_trip(x, own).double()


@pytest.mark.parametrize(("m", "backend"), ROUTES)
@pytest.mark.parametrize("k", [1100, 1110, 512])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights(dtype, k, m, backend, kernel_device):
    """Rows of 69, 70 and 32 blocks. The second call takes the shortcut."""
    weight = as_activations(with_uneven_rows(70, k, dtype=dtype, device=kernel_device), None, backend)
    x, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (70,)))
    got, again = (F.linear(x.to(kernel_device), weight, bias.to(kernel_device)) for _ in range(2))
    oracle.assert_matmul(got, x.double() @ exact(weight).T + bias.double())
    assert_identical(again, got)


@GPU
@pytest.mark.parametrize("m", [1, 8, 16, 32, 64, 128, 512, 3000])
@pytest.mark.parametrize(("n", "k"), [(5000, 2880), (1024, 8192)])
def test_real_sizes(n, k, m):
    weight, x = (
        with_uneven_rows(n, k, dtype=torch.bfloat16, device="cuda"),
        torch.randn(m, k).to("cuda", torch.bfloat16),
    )
    want = x.double() @ exact(weight).cuda().T
    for backend in ("auto", "triton"):
        oracle.assert_matmul(F.linear(x, as_activations(weight, None, backend)), want)


@pytest.mark.parametrize(("m", "backend"), [(16, "portable"), *(pytest.param(m, "triton", marks=GPU) for m in (8, 64))])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.subnormals
def test_every_code_at_every_scale_is_exact(dtype, m, backend, kernel_device):
    data, scale = oracle.every_code_and_scale("mxfp4")
    scale, columns = scale.repeat(1, 2), torch.arange(m) * 67 % 256
    weight = MXTensor.from_parts(data, scale, "nvfp4", dtype, tensor_scale=4.0).to(kernel_device)
    got = F.linear(torch.eye(256)[columns].to(kernel_device, dtype), as_activations(weight, None, backend))
    want = oracle.nvfp4_dequantize(data, scale, 4, dtype).T[columns]
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("m", "backend"), ROUTES)
def test_views_of_a_weight_and_a_nan_in_it(m, backend, kernel_device):
    dense = torch.randn(40, 160).to(kernel_device, torch.bfloat16)
    dense[7, 40] = torch.nan
    weight = as_activations(to_mx(dense, "nvfp4"), None, backend)[1::2, 16:144]
    x = torch.randn(m, 128).to(kernel_device, torch.bfloat16)
    got, others = F.linear(x, weight), torch.arange(20) != 3
    assert got[:, 3].isnan().all()
    oracle.assert_matmul(got[:, others], (x.cpu().double() @ exact(weight).T)[:, others])


@pytest.mark.parametrize(("m", "backend"), [*ROUTES, (21, "dot_scaled")])
@pytest.mark.parametrize("activation_scale", [None, 5e-4, -2000.0])
def test_activations(activation_scale, m, backend, kernel_device):
    """The calibrated scales clip, so a kernel that found its own would fail."""
    weight = with_uneven_rows(40, 280, dtype=torch.float16, device=kernel_device)
    weight = (
        calibrated(weight, activation_scale, backend) if activation_scale else as_activations(weight, backend=backend)
    )
    x, bias = (torch.randn(m, 280) * torch.logspace(0, -2, m)[:, None]).half(), torch.randn(40).half() / 100
    got = F.linear(x.to(kernel_device), weight, bias.to(kernel_device))
    inputs = rounded(x, None if activation_scale is None else oracle.single(5e-4))
    if activation_scale is not None and activation_scale < 0:
        # At a tie, a divisor may round otherwise.
        assert (got.cpu() - inputs @ exact(weight).T - bias).norm() < 0.02 * got.norm().cpu()
    else:
        oracle.assert_matmul(got, inputs @ exact(weight).T + bias.double())


def test_a_token_does_not_depend_on_the_others_in_its_batch(device):
    weight = as_activations(with_uneven_rows(40, 256, dtype=torch.bfloat16, device=device))
    x = torch.randn(4, 256).to(device, torch.bfloat16)
    others = torch.cat([x[:1], x[1:2] * 1000, x[2:3] * torch.nan, x[3:] * 0])
    assert_identical(F.linear(others, weight)[0], F.linear(x, weight)[0])


@pytest.mark.parametrize(("m", "backend"), [(9, "torch"), (9, "portable"), (3, "triton"), (40, "triton")])
def test_beside_another_format_each_has_its_own_block_size(m, backend, kernel_device):
    x, dense = (torch.randn(rows, 128).to(kernel_device, torch.float16) for rows in (m, 24))
    weight = as_activations(to_mx(dense, "nvfp4"), "mxfp4", backend)
    oracle.assert_matmul(F.linear(x, weight), oracle.round_trip(x, "mxfp4", "rceil").double() @ exact(weight).T)
    weight = as_activations(to_mx(dense, "mxfp4"), "nvfp4", backend)
    oracle.assert_matmul(F.linear(x, weight), rounded(x) @ oracle.round_trip(dense, "mxfp4").double().T)


@pytest.mark.parametrize("backend", ["torch", "portable", pytest.param("triton", marks=GPU)])
@pytest.mark.parametrize("sizes", [(3, 0, 9, 1), pytest.param((300, 0, 500, 277), marks=GPU)])
@pytest.mark.parametrize("kind", ["weights", "per token", "calibrated"])
def test_experts_and_their_input_gradient(kind, sizes, backend, kernel_device):
    dtype, scales = torch.bfloat16, [2**-11, 1, 2**-9, 2**-13]
    stack = as_activations(with_uneven_rows(4, 72, 160, dtype=dtype, device=kernel_device), None, backend)
    if kind != "weights":
        stack = calibrated(stack, scales, backend) if kind == "calibrated" else as_activations(stack, backend=backend)
    x, grad = (torch.randn(sum(sizes) + 2, width).to(kernel_device, dtype) for width in (160, 72))
    ends = list(itertools.accumulate(sizes))
    offsets = torch.tensor(ends, dtype=torch.int32, device=kernel_device)
    want, want_grad = torch.zeros(grad.shape).double(), torch.zeros(x.shape).double()
    for weight, scale, (start, end) in zip(exact(stack), scales, itertools.pairwise([0, *ends]), strict=True):
        rows = x[start:end].cpu()
        if len(rows) and kind != "weights":
            rows = rounded(rows, scale if kind == "calibrated" else None)
        want[start:end], want_grad[start:end] = rows.double() @ weight.T, grad[start:end].cpu().double() @ weight
    oracle.assert_matmul(grouped_mm(x, stack.mT, offsets), want)
    oracle.assert_matmul(grouped_mm(grad, stack, offsets), want_grad)


@GPU
@pytest.mark.hopper
@pytest.mark.parametrize("kind", ["weights", "per token", "calibrated"])
def test_a_row_for_each_chosen_expert(kind):
    stack, scales = with_uneven_rows(4, 72, 160, dtype=torch.bfloat16, device="cuda"), [2**-11, 1, 2**-9, 2**-13]
    stack = {"weights": stack, "per token": as_activations(stack), "calibrated": calibrated(stack, scales)}[kind]
    x, chosen = torch.randn(2, 160).to("cuda", torch.bfloat16), torch.tensor([[3, 0], [2, 3]], device="cuda")
    matmul = Matmul(4, 72, 160, x.dtype, Settings(NVFP4, 16, None if kind == "weights" else NVFP4))
    got = BACKENDS["triton"].prepare_gathered(matmul, hardware_of(x.device))(x, stack._parts, None, chosen)
    want = []
    for row, expert in zip(x.cpu().repeat_interleave(2, 0), chosen.flatten().tolist(), strict=True):
        row = row.double() if kind == "weights" else rounded(row, scales[expert] if kind == "calibrated" else None)
        want.append(exact(stack)[expert] @ row)
    oracle.assert_matmul(got, torch.stack(want))


@pytest.mark.parametrize(
    ("name", "activation", "backends"),
    [
        ("sm_90", None, ["triton", "triton", "dequantize"]),
        ("sm_90", NVFP4, ["triton", "triton", "dequantize"]),
        ("sm_90", Format.mxfp8_e4m3, ["triton", "triton", "dequantize"]),
        ("sm_80", NVFP4, ["triton", "portable", "dequantize"]),
        ("sm_100", NVFP4, ["triton", "portable", "dot_scaled"]),
        ("sm_120", NVFP4, ["triton", "portable", "dot_scaled"]),
        ("sm_100", Format.mxfp4, ["triton", "portable", "dequantize"]),
        ("gfx950", NVFP4, ["portable", "portable", "dequantize"]),
    ],
)
def test_routes(name, activation, backends):
    matmuls = (Matmul(m, 4096, 4096, torch.bfloat16, Settings(NVFP4, 16, activation)) for m in (1, 64, 8192))
    assert [choose_route(each, Hardware(name=name, architecture=KNOWN[name])).backend for each in matmuls] == backends


def test_a_route_that_folds_scales_is_refused(kernel_device):
    weight = to_mx(torch.randn(32, 64).to(kernel_device, torch.bfloat16), "nvfp4")
    with pytest.raises(RuntimeError, match="scales of nvfp4 are not powers of two"):
        explain_route(weight.dequantize(), as_activations(weight, backend="scaled_mm"))
