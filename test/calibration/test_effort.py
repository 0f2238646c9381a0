"""quantize_ with effort="high"."""

import copy

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from tiny_experts import tiny_moe
from tiny_models import assert_same, tiny, transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import mx_tensor
from mx_tensor import MXInferenceConfig, quantize_
from mx_tensor.calibration import gradients, sequence, tuning

FP4 = MXInferenceConfig(weight="mxfp4")
pytestmark = pytest.mark.filterwarnings("ignore:calibration does little")


def errors(model, batches, held_out, config=FP4):
    """With each effort, in float64."""
    found = []
    for effort in ("normal", "high"):
        quantize_(twin := copy.deepcopy(model), config, calibration=batches, effort=effort)
        with torch.no_grad():
            found.append((twin(held_out).double() - model(held_out).double()).norm().item())
    return found


@pytest.mark.parametrize(
    ("fmt", "kind", "tile"), [("mxfp4", "Linear", 2048), ("nvfp4", "Linear", 50), ("mxfp6", "Conv1D", 2048)]
)
def test_errors_move_to_where_the_output_does_not_look(fmt, kind, tile, device, monkeypatch):
    """The inputs are white, so GPTQ alone can do nothing. Only 4 directions of the layer's 90 reach the output."""
    monkeypatch.setattr(gradients, "_TILE", tile)
    first = nn.Linear(70, 90, bias=False) if kind == "Linear" else transformers.Conv1D(90, 70)
    model = nn.Sequential(first, nn.Linear(90, 4, bias=False)).to(device)
    *batches, held_out = torch.randn(5, 300, 70, device=device)
    normal, high = errors(model, batches, held_out, {"0": MXInferenceConfig(weight=fmt)})
    assert high < 0.65 * normal


@pytest.mark.parametrize("tokens", [32, 256])
def test_few_gradients_do_no_harm(tokens):
    model = nn.Sequential(nn.Linear(32, 256, bias=False), nn.GELU(), nn.Linear(256, 256, bias=False))
    normal, high = errors(model, [torch.randn(tokens, 32)], torch.randn(2000, 32), {"0": FP4})
    assert high < 1.03 * normal


class Gated(nn.Module):
    """A token in ten reaches the output."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 3, bias=False)

    def forward(self, x):
        return self.layer(x).relu_()[::10]


def test_tokens_count_as_much_as_the_output_depends_on_them(device):
    x = torch.randn(5, 1000, 64)
    x[:, ::10] = torch.randn(5, 100, 4) @ torch.randn(4, 64) / 2
    model = nn.Sequential(Gated()).to(device)
    nn.init.normal_(model[0].layer.weight)
    normal, high = errors(model, list(x[1:].to(device)), x[0].to(device), {"0.layer": FP4})
    assert high < 0.6 * normal


def test_the_sums_are_those_of_autograds_jacobian(monkeypatch):
    """With one output that is linear in the layer's, each token's gradient is a multiple of one row."""
    model, seen, real = nn.Sequential(nn.Linear(32, 6), nn.Linear(6, 1)), [], sequence.round_group
    monkeypatch.setattr(
        sequence, "round_group", lambda g, h, found: seen.append(found._tiles[g[0]][0].clone()) or real(g, h, found)
    )
    quantize_(copy.deepcopy(model), {"0": FP4}, calibration=[torch.randn(50, 32)], effort="high")
    row = model[1].weight.detach()
    torch.testing.assert_close(seen[0] / seen[0].trace(), row.T @ row / row.square().sum())


def texts(count):
    """One text, so that what helps on some batches helps on all."""
    return [torch.randint(96, (4, 32))] * count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tuned_vectors_are_reported_and_saved_and_nothing_else_changes(dtype, device, tmp_path):
    model, batches = tiny("Llama", initializer_range=0.1).to(device, dtype), texts(8)
    model.model.norm.weight.requires_grad_(False)
    original, kept = copy.deepcopy(model), copy.deepcopy(model)
    original.model.norm.weight = model.model.norm.weight
    with torch.inference_mode():
        report = quantize_(model, FP4, calibration=batches, effort="high")
    assert_same(original, kept)
    before = dict(kept.named_parameters())
    dense = {name: p for name, p in model.named_parameters() if not isinstance(p, mx_tensor.MXTensor)}
    assert report.tuned == tuple(name for name, p in dense.items() if not p.equal(before[name]))
    for name, p in dense.items():
        assert (p.dtype, p.requires_grad, p.grad, p.is_inference()) == (dtype, before[name].requires_grad, None, False)
    [line] = (line for line in str(report).splitlines() if "Tuned" in line)
    assert_expected_inline(
        line,
        """Tuned 5 vectors to make up for the rounding: model.layers.0.input_layernorm.weight, model.layers.0.post_attention_layernorm.weight, model.layers.1.input_layernorm.weight and 2 more.""",
    )

    untuned = copy.deepcopy(model)
    untuned.load_state_dict({name: before[name] for name in report.tuned}, strict=False)
    assert mx_tensor.compare(model, kept, batches[:1]).value < mx_tensor.compare(untuned, kept, batches[:1]).value
    model.save_pretrained(tmp_path)
    assert_same(mx_tensor.from_pretrained(tmp_path), model.cpu())
    weight = model.model.layers[0].mlp.up_proj.weight
    assert torch.equal(weight.dequantize(), oracle.dequantize(weight._data, weight._scale, "mxfp4", dtype))


def test_tuning_that_does_harm_or_cannot_be_checked_is_dropped(monkeypatch):
    model = tiny("Llama", initializer_range=0.1).float()
    assert quantize_(copy.deepcopy(model), FP4, calibration=texts(1), effort="high").tuned == ()
    monkeypatch.setattr(tuning, "_LEARNING_RATE", 10.0)
    assert quantize_(model, FP4, calibration=texts(3), effort="high").tuned == ()
    assert model.model.norm.weight.eq(1).all()


@pytest.mark.parametrize("family", ["GPT2", "Bert", "Mixtral"])
def test_other_families_gain_with_padding_and_activations(family, device):
    model = (tiny_moe(family) if family == "Mixtral" else tiny(family, initializer_range=0.1)).to(device).float()
    ids, mask = torch.randint(60, (2, 8, 24))
    batches = [{"input_ids": ids, "attention_mask": (torch.arange(24) < 12 + mask[:, :1]).long()}] * 4
    found = []
    for effort in ("normal", "high"):
        config = MXInferenceConfig(weight="mxfp4", activation="mxfp8")
        quantize_(twin := copy.deepcopy(model), config, calibration=batches, effort=effort)
        found.append(mx_tensor.compare(twin, model, batches[:1]).value)
    assert found[1] < found[0]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize(("owner", "name"), [(gradients.Gradients, "_add"), (torch.optim.Adam, "zero_grad")])
def test_a_failure_changes_nothing(owner, name, failure, monkeypatch):
    def fail(*args):
        raise failure

    kept = copy.deepcopy(model := tiny("Llama").train())
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(failure):
        quantize_(model, FP4, calibration=texts(2), effort="high")
    assert not any(m._forward_hooks or m._forward_pre_hooks or not m.training for m in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert_same(model.eval(), kept.eval())


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def small():
    return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32))


def test_checkpointing_changes_nothing():
    model, batches = nn.Sequential(small(), small()), list(torch.randn(3, 80, 32))
    checkpointed = Checkpointed(*copy.deepcopy(model))
    for each in (model, checkpointed):
        quantize_(each, FP4, calibration=batches, effort="high")
    assert torch.equal(checkpointed(batches[0]), model(batches[0]))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.with_cudnn = small(), nn.LSTM(32, 8), set()

    def forward(self, x):
        if torch.is_grad_enabled():
            self.with_cudnn.add(torch.backends.cudnn.enabled)
        return self.rnn(self.first(x))[0]


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_a_recurrent_layer_is_kept_from_cudnn_which_has_no_backward_pass_in_eval_mode(device):
    model = Recurrent().to(device)
    quantize_(model, FP4, calibration=list(torch.randn(2, 10, 8, 32)), effort="high")
    assert model.with_cudnn == {False}
    assert torch.backends.cudnn.enabled


class Faint(nn.Sequential):
    """Its gradients are as small as those of a mean over a long batch."""

    def forward(self, x):
        return super().forward(x).float() + 1000


@pytest.mark.parametrize("scale", [2.0**16, 2.0**46], ids=["as it is", "overflowing"])
def test_tuning_in_float16_does_not_lose_small_gradients(scale, device, monkeypatch):
    monkeypatch.setattr(tuning, "_FLOAT16_SCALE", scale)
    model = Faint(*small()).to(device, torch.float16)
    assert quantize_(model, FP4, calibration=[torch.randn(80, 32).half()] * 8, effort="high").tuned


def test_each_step_of_tuning_sees_the_last_under_autocast(monkeypatch):
    model, seen, real = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32)), [], tuning._error
    monkeypatch.setattr(tuning, "_error", lambda ours, theirs: seen.append(ours.rows[0].detach()) or real(ours, theirs))
    monkeypatch.setattr(tuning, "_LEARNING_RATE", 0.1)
    with torch.autocast("cpu"):
        quantize_(model, {"0": FP4}, calibration=[torch.randn(80, 32)] * 3, effort="high")
    assert not seen[0].equal(seen[1])


class Labels(nn.Sequential):
    def forward(self, x):
        return super().forward(x).argmax(-1)


def test_bad_input():
    messages, x = [], [torch.randn(80, 64)]
    for model, options in (
        (nn.Linear(64, 8), {"effort": "high"}),
        (nn.Linear(64, 8), {"effort": "max", "calibration": x}),
        (Labels(nn.Linear(64, 8)), {"effort": "high", "calibration": x}),
    ):
        with pytest.raises((TypeError, ValueError)) as error:
            quantize_(model, FP4, **options)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
effort="high" has no effect without calibration; give batches, or leave it out
unknown effort 'max'; use 'normal' or 'high'
no output of this model has a gradient to its weights; pass the part of it that gives scores, before any argmax, detach or no_grad
effort="high" runs backward passes through the whole model; "normal" needs none.
quantize_ failed during calibration. The model is unchanged.""",
    )
