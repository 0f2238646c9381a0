import copy

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

from mx_tensor import LayerSensitivity, MXInferenceConfig, SensitivityReport, quantize_, sensitivity


class Branches(nn.Module):
    """All its layers lose about as many dB, but one's output counts ten times."""

    def __init__(self):
        super().__init__()
        self.quiet, self.loud, self.other = (nn.Linear(70, 200, bias=False) for _ in range(3))

    def forward(self, x):
        return self.quiet(x) + 10 * self.loud(x) + 2 * self.other(x)


def test_errors_match_float64(device):
    model, x = Branches().to(device), torch.randn(4, 100, 70)
    with torch.inference_mode():
        report = sensitivity(model, list(x))
    assert all(p.grad is None and type(p) is nn.Parameter for p in model.parameters())
    output = model(x.to(device)).square().sum().item()
    for layer, factor in zip(report.layers, (1, 10, 2), strict=True):
        weight = getattr(model, layer.name).weight.detach().cpu()
        for fmt, rounding in (("mxfp4", "rne"), ("mxfp6_e2m3", "rne"), ("mxfp8_e4m3", "rceil")):
            noise = (x.double() @ (oracle.round_trip(weight, fmt, rounding) - weight).double().T).square().sum()
            decibels = 10 * ((x.double() @ weight.double().T).square().sum() / noise).log10()
            assert layer.sqnr_db[fmt] == pytest.approx(decibels.item(), abs=0.01)
            assert layer.effect[fmt] == pytest.approx(factor**2 * noise.item() / output, rel=0.2)


def test_every_output_counts_and_checkpointed_layers_keep_no_gradient():
    class Pair(Branches):
        def forward(self, x):
            return self.quiet(x), checkpoint(self.loud, self.other(x)[:, :70], use_reentrant=True)

    with torch.inference_mode():
        model = Pair()
    assert all(layer.effect["mxfp4"] > 0 for layer in sensitivity(model, [torch.randn(9, 70)]).layers)
    assert all(p.grad is None for p in model.parameters())


def test_a_language_models_effects_estimate_kl():
    model, ids = tiny("Llama").float(), torch.randint(96, (16, 2, 24))
    report = sensitivity(model, list(ids), "mxfp4")
    quantize_(rounded := copy.deepcopy(model), MXInferenceConfig(weight="mxfp4"))
    p, q = (each(ids.flatten(0, 1)).logits.double().log_softmax(-1) for each in (model, rounded))
    kl = (p.exp() * (p - q)).sum(-1).mean().item()
    assert report.measure == "KL" and sum(layer.effect["mxfp4"] for layer in report.layers) == pytest.approx(
        kl, rel=0.2
    )


@pytest.mark.parametrize("bits", [5.83, 6.8, 8, 100])
def test_a_proposal_keeps_to_its_budget(bits):
    model = Branches()
    mix = sensitivity(model, [torch.randn(50, 70)]).propose(bits)
    assert 8 * quantize_(model, mix).bytes_after <= bits * 3 * 70 * 200
    widths = [getattr(model, name).weight.format.bits for name in ("loud", "other", "quiet")]
    assert widths == {5.83: [4, 4, 4], 6.8: [6, 4, 4], 8: [6, 6, 4], 100: [8, 8, 8]}[bits]


def test_the_budget_goes_where_a_byte_gains_most():
    def layer(name, rows, effects):
        sizes = {"mxfp4": 17 * rows, "mxfp8_e4m3": 33 * rows}
        return LayerSensitivity(name, (rows, 32), sizes, {}, dict(zip(sizes, effects, strict=True)))

    report = SensitivityReport((layer("large", 2, (3, 0)), layer("a", 1, (2, 0)), layer("b", 1, (2, 0))), "KL")
    assert [config.weight for config in report.propose(6.25).values()] == ["mxfp4", "mxfp8_e4m3", "mxfp8_e4m3"]


def test_table_plot_and_messages(tmp_path):
    model, x = Branches(), torch.randn(50, 70)
    model.add_module(r"$\idle$", nn.Linear(64, 2))
    with pytest.warns(UserWarning) as caught:
        report = sensitivity(model, [x], ["mxfp8", "MXFP4"])
    lines = [str(report), str(caught[0].message)]
    quantize_(packed := Branches(), MXInferenceConfig())
    calls = [
        lambda: report.propose(4),
        lambda: report.propose("5"),
        lambda: sensitivity(packed, [x]),
        lambda: sensitivity(model, []),
        lambda: sensitivity(model, [x], []),
        lambda: sensitivity(model, [x * torch.nan]),
    ]
    for call in calls:
        with pytest.raises((ValueError, TypeError)) as error:
            call()
        lines.append(str(error.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
layer      mxfp4   effect  mxfp8_e4m3   effect
quiet    19.7 dB  1.1e-04     32.4 dB  5.0e-06
loud     19.4 dB  1.0e-02     32.3 dB  5.6e-04
other    19.5 dB  3.7e-04     32.3 dB  2.3e-05
$\\idle$        -  0.0e+00           -  0.0e+00
all               1.1e-02              5.9e-04
dB is the SQNR of the layer's output. An effect is the estimated relative squared error in the model's.
these layers seem to have no effect, since no batch used them, or no gradient reaches them: $\\idle$
no mix averages 4 bits: with their scales, these layers take at least 5.824
bits must be a number, such as 5.25, not '5'
this model has no linear layer to study; quiet.weight is skipped: already mxfp8_e4m3; call dequantize_ first to change its config
batches is empty; give at least one batch, and note that a generator serves only once
formats is empty; give at least one, such as "mxfp4"
the model's output holds NaN or Inf; check the batches, and the model's dtype""",
    )

    pytest.importorskip("matplotlib")
    figure = report.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert list(figure.axes[0].lines[0].get_ydata()[:3]) == [layer.effect["mxfp4"] for layer in report.layers[:3]]
