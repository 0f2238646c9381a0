import oracle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mx_tensor import MXTrainingConfig, quantize_
from mx_tensor.backends import row_col

E4M3 = ("mxfp8_e4m3", "rceil")
MIXED = MXTrainingConfig(activation="mxfp6", weight="mxfp4", gradient="mxfp8_e5m2", weight_rounding="floor")


@pytest.fixture(params=["cpu", "kernels"])
def place(request, monkeypatch):
    """A device. Without a GPU, "kernels" takes Hopper's route on a CPU, under the interpreter."""
    if request.param == "cpu":
        return "cpu"
    device = request.getfixturevalue("kernel_device")
    if device == "cpu":
        monkeypatch.setattr(row_col, "serves", lambda *_: True)
    return device


def three_matmuls(layer, x, grad, run=None):
    x = x.detach().requires_grad_()
    out = layer(x) if run is None else run(x)
    return out, *torch.autograd.grad(out, (x, layer.weight, layer.bias), grad)


def expected(layer, x, grad, activation=E4M3, weight=E4M3, gradient=E4M3, exact=()):
    def matmul(name, left, left_cast, right, right_cast):
        if name not in exact:
            left, right = oracle.round_trip(left, *left_cast), oracle.round_trip(right, *right_cast)
        return left.cpu().double() @ right.cpu().double().T

    w, x, grad = layer.weight.detach(), x.flatten(0, -2), grad.flatten(0, -2)
    return (
        matmul("output", x, activation, w, weight) + layer.bias.detach().cpu(),
        matmul("input_gradient", grad, gradient, w.T, weight),
        matmul("weight_gradient", grad.T, gradient, x.T, activation),
        grad.cpu().double().sum(0),
    )


def check(got, want):
    for ours, theirs in zip(got, want, strict=True):
        oracle.assert_matmul(ours.flatten(0, -2) if ours.ndim > 2 else ours, theirs)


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
    check(three_matmuls(layer, x, grad), expected(layer, x, grad, **casts))


@pytest.mark.parametrize("config", [MXTrainingConfig(), MXTrainingConfig(stochastic=True)])
@pytest.mark.parametrize("rows", [5, 0])
def test_worked_example_with_accumulation(rows, config, place):
    layer = nn.Linear(40, 16, bias=False, device=place, dtype=torch.bfloat16)
    nn.init.ones_(layer.weight)
    quantize_(layer, config)
    x = torch.ones(rows, 40, device=place, dtype=torch.bfloat16, requires_grad=True)
    for step in (1, 2):
        (out := layer(x)).sum().backward()
        assert (out.tolist(), x.grad.tolist()) == ([[40] * 16] * rows, [[16 * step] * 40] * rows)
        assert layer.weight.grad.tolist() == [[rows * step] * 40] * 16


def test_a_small_block_counts_beside_a_large_one_in_every_product(place):
    """Along each summed axis, one operand is a block of 2^20 and one of ones, and the other is zeros and then ones."""
    uneven, halves = (torch.tensor(pair).repeat_interleave(32).expand(64, 64) for pair in ([2.0**20, 1], [0.0, 1]))
    layer, ones = nn.Linear(64, 64, device=place, dtype=torch.bfloat16), torch.ones(64, 64)
    quantize_(layer, MXTrainingConfig())
    nn.init.zeros_(layer.bias)
    for a, b in ((uneven, halves), (halves, uneven)):
        for matmul, operands in enumerate([(a, b, ones), (ones, b.T, a), (b.T, ones, a.T)]):
            x, layer.weight.data, grad = (t.to(place, torch.bfloat16) for t in operands)
            assert (three_matmuls(layer, x, grad)[matmul] == 32).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["signed", "positive", "outliers"])
def test_large_layers(kind, dtype):
    layer = nn.Linear(1024, 640, device="cuda", dtype=dtype)
    quantize_(layer, MXTrainingConfig())
    x, grad = torch.randn(4096, 1024), torch.randn(4096, 640) / 64
    if kind == "positive":
        x, grad, layer.weight.data = x.abs(), grad.abs(), layer.weight.abs()
    if kind == "outliers":
        x[:, 7] *= 100
        x[100, 64:96] *= 5000
        grad[2048:] /= 300
    x, grad = x.to("cuda", dtype), grad.to("cuda", dtype)
    got = three_matmuls(layer, x, grad)
    check(got, expected(layer, x.double(), grad.double()))
    assert all(map(torch.equal, got, three_matmuls(layer, x, grad)))


@pytest.mark.parametrize("operand", ["activation", "weight", "gradient"])
def test_stochastic_operands_are_seeded_and_right_on_average(operand, device):
    layer = nn.Linear(64, 32, device=device, dtype=torch.bfloat16)
    quantize_(layer, MXTrainingConfig(**{operand: "mxfp4"}, stochastic=[operand]))
    # The other two operands are exact in MXFP8.
    operands = {"activation": (48, 64), "weight": (32, 64), "gradient": (48, 32)}
    x, layer.weight.data, grad = (
        (torch.randn(shape) if name == operand else torch.randint(-3, 4, shape)).to(device, torch.bfloat16)
        for name, shape in operands.items()
    )
    draws = []
    for seed in (0, *range(64)):
        torch.manual_seed(seed)
        draws.append(three_matmuls(layer, x, grad))
    torch.manual_seed(0)
    again = three_matmuls(layer, x, grad, lambda x: checkpoint(layer, x, use_reentrant=False))
    assert all(map(torch.equal, draws[0], draws[1])) and all(map(torch.equal, draws[0], again))
    exact = expected(layer, x, grad, exact=("output", "input_gradient", "weight_gradient"))
    for matmuls, want in zip(zip(*draws[1:], strict=True), exact, strict=True):
        # To nearest, fp4 is about 0.11 off.
        assert (torch.stack(matmuls).cpu().double().mean(0) - want).norm() < 0.03 * want.norm()


@pytest.mark.parametrize("kept", [(), "output"])
def test_dropout_repeats_when_a_reentrant_checkpoint_recomputes(kept, place):
    model = nn.Sequential(nn.Linear(32, 64), nn.Dropout()).to(place, torch.bfloat16)
    quantize_(model, MXTrainingConfig(stochastic=True, high_precision=kept))
    x = torch.randn(1, 32, device=place, dtype=torch.bfloat16, requires_grad=True)
    (out := checkpoint(model, x, use_reentrant=True)).sum().backward()
    assert torch.equal(out[0] != 0, model[0].bias.grad != 0)


def test_autocast_saves_only_packed_operands(device):
    layer, saved = nn.Linear(64, 96, device=device), []
    quantize_(layer, MXTrainingConfig())
    x, grad = torch.randn(128, 64, device=device), torch.randn(128, 96, device=device).bfloat16()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t)
    with hooks:
        got = three_matmuls(layer, x, grad, torch.autocast(device, torch.bfloat16)(layer.forward))
    assert [t.dtype for t in got] == [torch.bfloat16, *[torch.float32] * 3]
    # The weight is the parameter itself. Where scales are folded, each input feature has a float32 besides.
    assert sum(saved) - layer.weight.nbytes - x.numel() * 8.25 / 8 in (0, 64 * 4)
    check([t.bfloat16() for t in got], expected(layer, x.bfloat16(), grad))


def test_compiled_and_checkpointed(place):
    is_interpreted = place == "cpu" and row_col.serves(torch.device(place), torch.bfloat16, *[E4M3[0]] * 3)
    layer = nn.Linear(70, 45, device=place, dtype=torch.bfloat16)
    quantize_(layer, MXTrainingConfig())
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if place == "cuda" else "aot_eager"
    )
    for rows in (9,) if is_interpreted else (33, 50):
        x, grad = (torch.randn(rows, width, device=place, dtype=torch.bfloat16) for width in (70, 45))
        for run in (compiled, lambda x: checkpoint(layer, x, use_reentrant=False))[: 1 if is_interpreted else 2]:
            check(three_matmuls(layer, x, grad, run), expected(layer, x, grad))
