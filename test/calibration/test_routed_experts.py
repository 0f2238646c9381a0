"""quantize_ with calibration, on stacked experts."""

import copy
import weakref

import oracle
import pytest
import torch
import torch.nn.functional as F
from tiny_experts import tiny_moe
from torch import nn

from mx_tensor import Format, MXInferenceConfig, quantize_
from mx_tensor.calibration import experts as calibration

FP4 = MXInferenceConfig(weight="mxfp4")
pytestmark = pytest.mark.filterwarnings("ignore:calibration does little")


def experts_in(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def alone(family="Qwen3Moe", **changes):
    return experts_in(tiny_moe(family, **changes))[0]


def routed(tokens, device="cpu"):
    """Each of 4 experts meets a subspace of its own, so no other's tokens would serve it."""
    index, bases = torch.arange(tokens)[:, None] % 4, torch.randn(4, 6, 64, generator=torch.Generator().manual_seed(1))
    x = 0.4 * (torch.randn(tokens, 1, 6) @ bases[index[:, 0]])[:, 0] + 0.03 * torch.randn(tokens, 64)
    return x.to(device), index.to(device), torch.ones(tokens, 1, device=device)


@torch.no_grad()
def error(module, original, inputs):
    return (module(*inputs).double() - original(*inputs).double()).norm().item()


@pytest.fixture
def studied(monkeypatch):
    """For each stack, the sums of x x^T and of x e^T that each expert is rounded by."""
    seen, alive, original = {}, weakref.WeakSet(), calibration.round_group

    def spy(group, hessian):
        alive.add(hessian)
        assert len(alive) == 1, "one Hessian at a time"
        seen.setdefault(group[0].name, []).append((hessian.matrix.cpu().double(), hessian.drift.cpu().double()))
        return original(group, hessian)

    monkeypatch.setattr("mx_tensor.calibration.hessian._MOST_TIMES_THE_MEDIAN", torch.inf)
    monkeypatch.setattr(calibration, "round_group", spy)
    return seen


def calls_of(model, batches):
    """The arguments of the last experts, joined. Llama 4's has an axis for the expert."""
    calls = []
    with torch.no_grad(), experts_in(model)[-1].register_forward_pre_hook(lambda _, args: calls.append(args)):
        for batch in batches:
            model(**batch)
    calls = [args if args[1:] else [args[0].view(4, -1, 64)] for args in calls]
    return [torch.cat(parts, -2).cpu() for parts in zip(*calls, strict=True)]


def inner(family, module, expert, x):
    """The input of down_proj, in float64."""
    first = module.up_proj if family == "NemotronH" else module.gate_up_proj
    matrix = first.detach().dequantize()[expert].cpu().double()
    if family == "GptOss":
        y = x @ matrix + module.gate_up_proj_bias[expert].detach().cpu()
        gate, up = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if family == "NemotronH":
        return (x @ matrix.T).relu() ** 2
    gate, up = (x @ (matrix if family == "Llama4" else matrix.T)).chunk(2, 1)
    return F.silu(gate) * up


def assert_near(got, want):
    assert (got - want).norm() <= 5e-3 * want.norm()


@pytest.mark.parametrize(
    ("family", "implementation"),
    [("Mixtral", "eager"), ("Qwen3Moe", "batched_mm"), ("GptOss", "grouped_mm"), ("NemotronH", None), ("Llama4", None)],
)
def test_each_is_studied_on_its_own_real_tokens_in_the_rounded_model(family, implementation, studied, device):
    # NemotronH's shared expert is wide by default.
    original = tiny_moe(family, moe_shared_expert_intermediate_size=32).to(device)
    if implementation:
        original.set_experts_implementation(implementation)
    ids, mask = torch.randint(96, (6, 24)), torch.arange(24) < torch.randint(10, 24, (6, 1))
    batch = {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}
    halves = [{key: t[part] for key, t in batch.items()} for part in (slice(3), slice(3, 6))]
    report = quantize_(model := copy.deepcopy(original), FP4, calibration=halves)
    assert all(layer.calibrated for layer in report.layers if len(layer.shape) == 3)
    (x, *routes), (exact, *exact_routes) = calls_of(model, halves), calls_of(original, halves)
    assert family == "Llama4" or not torch.equal(routes[0], exact_routes[0])
    for expert, (first, second) in enumerate(zip(*list(studied.values())[-2:], strict=True)):
        if family == "Llama4":
            rows, twins = x[expert].double(), exact[expert].double()
            shares = rows.any(1).double()
        else:
            rows, twins, shares = x.double(), exact.double(), (routes[1] * (routes[0] == expert)).sum(1)
        later = (
            inner(family, experts_in(model)[-1], expert, rows),
            inner(family, experts_in(original)[-1], expert, twins),
        )
        for (matrix, drift), pair in ((first, (rows, twins)), (second, later)):
            got, want = (t * (shares * mask.flatten())[:, None] for t in pair)
            is_close = (want - got).norm(dim=1) < want.norm(dim=1)
            assert_near(matrix, got.T @ got)
            assert_near(drift, got[is_close].T @ (want - got)[is_close])


@pytest.mark.parametrize(
    ("family", "weight"), [*(("GptOss", fmt) for fmt in [*oracle.FORMATS, "nvfp4"]), ("Qwen3Moe", "nvfp4")]
)
def test_it_halves_the_error_on_other_tokens(family, weight, device):
    original, config = alone(family).to(device), MXInferenceConfig(weight=weight)
    original.down_proj.data[1] *= 3
    quantize_(plain := copy.deepcopy(original), config)
    quantize_(ours := copy.deepcopy(original), config, calibration=[routed(1600)])
    held_out = routed(200, device)
    assert error(ours, original, held_out) < 0.5 * error(plain, original, held_out)
    for got, want in ((ours.gate_up_proj, plain.gate_up_proj), (ours.down_proj, plain.down_proj)):
        assert repr(got) == repr(want) and got._data.stride() == want._data.stride()
    if Format(weight).has_tensor_scale:
        peaks = original.down_proj.detach().abs().amax((1, 2), keepdim=True)
        torch.testing.assert_close(ours.down_proj._parts[2], (peaks / (6 * 448)).expand_as(ours.down_proj._parts[2]))


def test_activations_are_studied_as_they_are_cast(studied):
    module, (x, index, shares) = alone(), routed(200)
    quantize_(module, MXInferenceConfig(weight="mxfp4", activation="mxfp8"), calibration=[(x, index, shares)])
    rows = oracle.round_trip(x[2::4], "mxfp8_e4m3", "rceil").double()
    later = oracle.round_trip(inner("Qwen3Moe", module, 2, rows), "mxfp8_e4m3", "rceil").double()
    assert_near(studied["gate_up_proj"][2][0], rows.T @ rows)
    assert_near(studied["down_proj"][2][0], later.T @ later)


@pytest.mark.parametrize("first", ["dense", "packed before", "mxfp8"])
def test_the_projections_may_differ(first, studied):
    module, (x, index, shares) = alone(), routed(200)
    if first == "packed before":
        quantize_(module, {"gate_up_proj": FP4})
    configs = {"gate_up_proj": MXInferenceConfig(weight=first) if first == "mxfp8" else None, "down_proj": FP4}
    quantize_(module, configs, calibration=[(x, index, shares)])
    rows = inner("Qwen3Moe", module, 1, x[1::4].double())
    assert_near(studied["down_proj"][1][0], rows.T @ rows)


def test_with_fewer_tokens_an_expert_nears_plain_rounding_and_is_counted(device):
    """Nothing can be learnt from these tokens, so all that a fit to them does is harm."""
    original = alone().to(device)
    index = torch.arange(4).repeat_interleave(torch.tensor([0, 1, 40, 400]))[:, None]
    batch = torch.randn(len(index), 64), index, torch.ones(len(index), 1)
    quantize_(plain := copy.deepcopy(original), FP4)
    with pytest.warns(UserWarning, match="calibration does little for gate_up_proj: they met fewer tokens"):
        report = quantize_(ours := copy.deepcopy(original), FP4, calibration=[batch])
    assert [layer.undersampled_experts for layer in report.layers] == [3, 2]
    assert "calibrated; 3 of 4 experts met few tokens" in str(report)
    want = oracle.round_trip(original.down_proj[0].detach().cpu(), "mxfp4", "rne")
    oracle.assert_identical(ours.down_proj.dequantize()[0].cpu(), want)
    for expert in range(4):
        held_out = [t.to(device) for t in (torch.randn(300, 64), torch.full((300, 1), expert), torch.ones(300, 1))]
        assert error(ours, original, held_out) < 1.1 * error(plain, original, held_out)


class Two(nn.Module):
    """Outside any block, two modules of experts take the same tokens by other routes."""

    def __init__(self):
        super().__init__()
        self.a, self.b = alone(), alone()

    def forward(self, x, index, shares):
        return self.a(x, index, shares) + self.b(x, 3 - index, shares)


def test_each_module_has_its_own_routes(studied):
    quantize_(Two(), FP4, calibration=[batch := routed(200)])
    for name, rows in (("a", batch[0][0::4].double()), ("b", batch[0][3::4].double())):
        assert_near(studied[f"{name}.gate_up_proj"][0][0], rows.T @ rows)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failure_midway_changes_nothing(failure, monkeypatch):
    module, (x, index, shares), original = alone(), routed(200), calibration.round_group
    before = [(p, p.clone()) for p in module.parameters()]

    def interrupted(group, hessian):
        if group[0].name == "down_proj":
            raise KeyboardInterrupt
        return original(group, hessian)

    if failure is KeyboardInterrupt:
        monkeypatch.setattr(calibration, "round_group", interrupted)
    else:
        x[3] = torch.nan
    with pytest.raises(failure, match="layer gate_up_proj hold NaN" if failure is ValueError else None):
        quantize_(module, FP4, calibration=[(x, index, shares)])
    assert all(p is q and torch.equal(p, values) for p, (q, values) in zip(module.parameters(), before, strict=True))
    assert not module._forward_pre_hooks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "weight"), [("GptOss", "mxfp4"), ("Qwen3Moe", "nvfp4")])
def test_a_model_on_the_cpu_is_calibrated_on_another_device(family, weight, dtype, device):
    original, ids = tiny_moe(family, dtype, num_hidden_layers=1), torch.randint(12, (3, 4, 32))
    configs = {"*.experts": MXInferenceConfig(weight=weight)}
    quantize_(plain := copy.deepcopy(original), configs)
    quantize_(ours := copy.deepcopy(original), configs, calibration=list(ids[1:]), calibration_device=device)
    assert {p.device.type for p in ours.parameters()} == {"cpu"}
    with torch.no_grad():
        want, before, after = (model(ids[0]).logits.double() for model in (original, plain, ours))
    assert (after - want).norm() < 0.8 * (before - want).norm()
