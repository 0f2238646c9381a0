"""A Triton that cannot compile the tuned kernels. The others run, on a GPU or under the interpreter."""

import dataclasses
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from backends.test_grouped import check as check_experts
from expecttest import assert_expected_inline
from layers import check_layer, quantized
from training.test_training import MIXED, check, expected, three_matmuls

from mx_tensor import explain_route, kernels, quantize_
from mx_tensor.backends import linear
from mx_tensor.backends.common import hardware

pytestmark = pytest.mark.hopper
PORTABLE = {"_quantize", "_dequantize", "_activation_cast", "_portable", "_split_k_reduce", "_grouped_portable"}
# No other test has this width, so none of its launches has been compiled already.
N = 88


def forget_routes():
    hardware._COMPILE_ERRORS.clear()
    hardware.hardware_of.cache_clear()
    linear.forget_routes()


@pytest.fixture
def compiles(kernel_device, monkeypatch):
    """The names of the kernels that Triton still takes. The device passes for a Hopper GPU."""
    names, real, described = set(PORTABLE), kernels.launch.compile_kernel, hardware._described

    def compile_kernel(kernel, *args, **options):
        if kernel.__name__ not in names:
            raise RuntimeError("at 3:4:\n    old(x)\n    ^") from TypeError("old has been removed")
        return real(kernel, *args, **options)

    monkeypatch.setattr(kernels.launch, "compile_kernel", compile_kernel)
    monkeypatch.setattr(
        hardware, "_described", lambda d: dataclasses.replace(described(d), name="GPU", interpreted=False)
    )
    monkeypatch.setattr(hardware, "library", lambda: (None, None, None, "it passes for a GPU"))
    monkeypatch.setattr(sys.modules["triton"], "__version__", "9.9")
    forget_routes()
    yield names
    forget_routes()


def operands(m, k=64):
    return torch.randn(m, k).bfloat16(), torch.randn(N, k).bfloat16()


def test_every_matmul_goes_on_after_one_warning(compiles, kernel_device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for m, activation in ((1, None), (20, "mxfp8_e4m3"), (70, None)):
            check_layer(*operands(m), "mxfp4", kernel_device, activation=activation)
        check_experts([3, 0, 2], N, 64, ("auto", kernel_device))
    [message] = (str(warning.message) for warning in caught if "mx_tensor" in str(warning.message))
    assert_expected_inline(message, """Triton 9.9 cannot compile the kernel _gemv_mma (TypeError: old has been removed). On GPU, mx_tensor takes its portable kernels from now on, which are slower; upgrade mx_tensor, or install an earlier Triton""")  # fmt: skip
    weight = quantized(operands(1)[1], device=kernel_device, weight="mxfp4").weight
    routes = [explain_route(operands(m)[0].to(kernel_device), weight) for m in (20, 70)]
    assert [route.backend for route in routes] == ["portable", "dequantize"]
    assert message.startswith(routes[0].reason)


def test_experts_can_be_the_first_to_find_out(compiles, kernel_device):
    with pytest.warns(UserWarning, match="cannot compile the kernel _grouped"):
        check_experts([3, 0, 2], N, 64, ("auto", kernel_device), backward=False)


@pytest.mark.parametrize("folds", [False, True])
def test_training_goes_on(folds, compiles, kernel_device):
    """If only the last kernel fails, operands that are already folded must be read without it."""
    compiles.update({"_survey", "_row_col_cast", "_fold_held_rows"} if folds else ())
    layer = torch.nn.Linear(40, N + 8 * folds).to(kernel_device, torch.bfloat16)
    quantize_(layer, MIXED)
    x, grad = (torch.randn(35, width).to(kernel_device, torch.bfloat16) for width in layer.weight.shape[::-1])
    with pytest.warns(UserWarning, match="_repair_lines" if folds else "_survey"):
        got = three_matmuls(layer, x, grad)
    check(got, expected(layer, x, grad, ("mxfp6_e2m3", "rne"), ("mxfp4", "floor"), ("mxfp8_e5m2", "rceil")))


@pytest.mark.filterwarnings("error:.*portable kernels")
@pytest.mark.parametrize("backend", ["triton", "triton_fp8", "scaled_mm"])
def test_a_forced_backend_raises(backend, compiles, kernel_device):
    x, weight = operands(20)
    with pytest.raises(RuntimeError, match=f'backend "{backend}" cannot run: Triton 9.9 cannot compile .*"auto"'):
        check_layer(x, weight, "mxfp4", kernel_device, activation="mxfp8_e4m3", backend=backend)
    if backend == "triton":
        with pytest.raises(RuntimeError, match='backend "triton" cannot run'):
            check_experts([3, 2], N, 64, (backend, kernel_device))
    check_layer(x, weight, "mxfp4", kernel_device, backend="portable")


def test_the_portable_kernels_do_not_need_gluon(kernel_device):
    script = """
from mx_tensor import kernels
from mx_tensor.kernels.common import errors, triton_internals
triton_internals.NAMES["gl"] = triton_internals.NAMES["gluon"] = ["triton.moved"]
kernels.quantize, kernels.portable, kernels.grouped_portable, kernels.activation_cast, kernels.nan
try:
    kernels.gemv_mma
except errors.CompileError as error:
    print(error)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.stdout.endswith("has no triton.moved\n"), result.stderr
