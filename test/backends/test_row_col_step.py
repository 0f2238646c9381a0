"""A step by address must give the bits of the ops that it stands for."""

import contextlib
import ctypes
import functools

import pytest
import torch
from layers import Dispatched
from torch import nn
from torch.utils.checkpoint import checkpoint
from training.test_training import MIXED

from mx_tensor import MXTrainingConfig, kernels, quantize_
from mx_tensor.backends import linear, row_col, row_col_step

pytestmark = pytest.mark.hopper


@pytest.fixture
def place(kernel_device, monkeypatch):
    """Without a GPU, each launch gets a launcher that hands the interpreter whatever lies at its addresses."""
    if kernel_device == "cuda":
        yield kernel_device
        return
    through_triton = kernels.launch.Launch._through_triton

    def with_launcher(launch, *tensors):
        def run(stream, *addresses):
            through_triton(launch, *map(tensor_at, addresses, dtypes))

        dtypes = [None if t is None else t.dtype for t in tensors]
        through_triton(launch, *tensors)
        launch.launcher = kernels.launch.Launcher(run, None)

    def tensor_at(address, dtype):
        return address and torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)

    monkeypatch.setattr(kernels.launch.Launch, "_through_triton", with_launcher)
    monkeypatch.setattr(row_col, "serves", lambda *_: True)
    for module in (kernels.row_col_cast, kernels.repair_lines):
        monkeypatch.setattr(module, "plan", functools.cache(module.plan.__wrapped__))
    for module in (kernels.launch, row_col_step):
        monkeypatch.setattr(module, "current_cuda_device", lambda: -1)
        monkeypatch.setattr(module, "current_cuda_stream", lambda device: 0)
    linear.forget_routes()
    yield kernel_device
    linear.forget_routes()


@pytest.fixture
def steps(monkeypatch):
    """The passes that went by address."""
    seen = []
    for name in ("forward", "backward"):
        real = getattr(row_col_step.Step, name)
        monkeypatch.setattr(row_col_step.Step, name, lambda *args, real=real: seen.append(real.__name__) or real(*args))
    return seen


def results(run, layer, x, grad):
    out = run(x)
    return out, *torch.autograd.grad(out, (x, *layer.parameters()), grad)


@pytest.mark.parametrize(
    ("batch", "n", "k", "config", "dtype", "has_bias"),
    [
        ((1, 35), 16, 48, MXTrainingConfig(), torch.bfloat16, True),
        ((7,), 48, 16, MIXED, torch.float32, False),
        pytest.param((2, 1024), 1024, 4096, MXTrainingConfig(), torch.bfloat16, False, marks=pytest.mark.gpu),
        pytest.param((), 32, 16400, MXTrainingConfig(block_size=64), torch.float16, True, marks=pytest.mark.gpu),
    ],
)
def test_a_step_gives_the_bits_of_the_ops(batch, n, k, config, dtype, has_bias, place, steps):
    layer, narrow = nn.Linear(k, n, has_bias, place, dtype), torch.bfloat16 if dtype == torch.float32 else dtype
    quantize_(layer, config)
    x, grad = (torch.randn(*batch, width).to(place, narrow) for width in (k, n))
    if dtype != torch.float16:
        # Lines of each operand that must be repaired.
        for t in (x, grad, layer.weight.data):
            t.view(-1, t.shape[-1])[3, 5] = 2.0**70 if t is x else 2.0**20
    run = torch.autocast(place, narrow, dtype != narrow)(layer.forward)
    with Dispatched():
        want = results(run, layer, x.requires_grad_(), grad)
    assert steps == []
    got = results(run, layer, x, grad)
    assert steps == ["forward", "backward"] and got[0]._base is None
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    if place == "cuda":
        # Addresses recur, with the views that were kept for them, and then the memory is given up.
        for _ in range(3):
            torch.testing.assert_close(results(run, layer, x, grad), want, rtol=0, atol=0)
        torch.cuda.empty_cache()
        torch.testing.assert_close(results(run, layer, x, grad), want, rtol=0, atol=0)


def test_backward_launches_on_no_memory_that_it_did_not_expect(place, steps):
    layer = nn.Linear(16, 16, False, place)
    quantize_(layer, MXTrainingConfig())
    x, run = torch.randn(3, 16, device=place, requires_grad=True), torch.autocast(place, torch.bfloat16)(layer.forward)
    with torch.no_grad():
        layer.weight.copy_(layer.weight.bfloat16())
    [want] = torch.autograd.grad(run(x).float().square().sum(), x)
    # Autograd stores no zeros for this gradient.
    assert not torch.autograd.grad(run(x).sgn().sum(), x)[0].any()
    loss = run(x).float().square().sum()
    layer.weight.data = layer.weight.data.bfloat16()
    assert torch.equal(torch.autograd.grad(loss, x)[0], want) and steps[-2:] == ["forward"] * 2


@pytest.mark.parametrize("cause", ["strides", "mode", "checkpoint", "second derivative"])
def test_the_ops_can_finish_a_step(cause, place, steps):
    layer = nn.Linear(16, 16, False, place, torch.bfloat16)
    quantize_(layer, MXTrainingConfig())
    x, grad = (torch.randn(1, 3, 16).to(place, torch.bfloat16).requires_grad_() for _ in range(2))
    want = results(layer, layer, x, grad)[1:]
    steps.clear()
    out = checkpoint(layer, x, use_reentrant=False) if cause == "checkpoint" else layer(x)
    with Dispatched() if cause in ("mode", "checkpoint") else contextlib.nullcontext():
        grad = grad.mT.contiguous().mT if cause == "strides" else grad
        got = torch.autograd.grad(out, (x, layer.weight), grad, create_graph=cause == "second derivative")
    assert steps == ["forward"] and all(map(torch.equal, got, want))
    if cause == "second derivative":
        with pytest.raises(RuntimeError, match="once_differentiable"):
            got[0].sum().backward()
