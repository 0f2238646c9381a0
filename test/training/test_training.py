
import oracle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mx_tensor import MXTrainingConfig, quantize_

E4M3 = ("mxfp8_e4m3", "rceil")
MIXED = MXTrainingConfig(activation="mxfp6", weight="mxfp4", gradient="mxfp8_e5m2", weight_rounding="floor")


def three_products(layer, x, grad, run=None):
    x = x.detach().requires_grad_()
    out = layer(x) if run is None else run(x)
    return out, *torch.autograd.grad(out, (x, layer.weight, layer.bias), grad)


def expected(layer, x, grad, activation=E4M3, weight=E4M3, gradient=E4M3, exact=()):
    def product(name, left, left_cast, right, right_cast):
        if name not in exact:
            left, right = oracle.round_trip(left, *left_cast), oracle.round_trip(right, *right_cast)
        return left.cpu().double() @ right.cpu().double().T

    w, x, grad = layer.weight.detach(), x.flatten(0, -2), grad.flatten(0, -2)
    return (
        product("output", x, activation, w, weight) + layer.bias.detach().cpu(),
        product("input_gradient", grad, gradient, w.T, weight),
        product("weight_gradient", grad.T, gradient, x.T, activation),
        grad.cpu().double().sum(0),
    )


def check(got, want):
    for ours, theirs in zip(got, want, strict=True):
        oracle.assert_product(ours.flatten(0, -2) if ours.ndim > 2 else ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("config", "casts"),
    [
        (MXTrainingConfig(), {}),
        (
            MIXED,
            {"activation": ("mxfp6_e2m3", "rne"), "weight": ("mxfp4", "floor"), "gradient": ("mxfp8_e5m2", "rceil")},
        ),
        *(
            (MXTrainingConfig(high_precision=[name]), {"exact": [name]})
            for name in ("output", "input_gradient", "weight_gradient")
        ),
    ],
)
def test_each_product_casts_along_its_own_axis(config, casts, dtype, device):
    layer = nn.Linear(70, 45).to(device, dtype)
    quantize_(layer, config)
    # A token slice, and a gradient that is not contiguous.
    x, grad = torch.randn(2, 40, 70).to(device, dtype)[:, 3:], torch.randn(2, 45, 37).to(device, dtype).mT
    check(three_products(layer, x, grad), expected(layer, x, grad, **casts))


@pytest.mark.parametrize("rows", [5, 0])
def test_worked_example_with_accumulation(rows, device):
    layer = nn.Linear(40, 16, bias=False, device=device)
    nn.init.ones_(layer.weight)
    quantize_(layer, MXTrainingConfig())
    x = torch.ones(rows, 40, device=device, requires_grad=True)
    for step in (1, 2):
        (out := layer(x)).sum().backward()
        assert (out.tolist(), x.grad.tolist()) == ([[40] * 16] * rows, [[16 * step] * 40] * rows)
        assert layer.weight.grad.tolist() == [[rows * step] * 40] * 16


def test_autocast_saves_only_packed_operands(device):
    layer, saved = nn.Linear(64, 96, device=device), []
    quantize_(layer, MXTrainingConfig())
    x, grad = torch.randn(128, 64, device=device), torch.randn(128, 96, device=device).bfloat16()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t)
    with hooks:
        got = three_products(layer, x, grad, torch.autocast(device, torch.bfloat16)(layer.forward))
    assert [t.dtype for t in got] == [torch.bfloat16, *[torch.float32] * 3]
    assert sum(saved) == x.numel() * 8.25 / 8 + layer.weight.nbytes
    check([t.bfloat16() for t in got], expected(layer, x.bfloat16(), grad))


def test_compiled_and_checkpointed(device):
    layer = nn.Linear(70, 45, device=device)
    quantize_(layer, MXTrainingConfig())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (33, 50):
        x, grad = torch.randn(rows, 70, device=device), torch.randn(rows, 45, device=device)
        for run in (compiled, lambda x: checkpoint(layer, x, use_reentrant=False)):
            check(three_products(layer, x, grad, run), expected(layer, x, grad))
