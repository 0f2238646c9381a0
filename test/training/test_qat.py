import copy

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import output, tiny, transformers
from torch import nn

from mx_tensor import MXInferenceConfig, MXQATConfig, MXTensor, fake_quantize, quantize_

FP4 = {"weight": "mxfp4"}
FP4_BY_FP8 = {"weight": "mxfp4", "activation": "mxfp8"}
UNUSUAL = {"weight": "mxfp6", "activation": "mxint8", "rounding": "floor", "block_size": 16}


def assert_conversion_keeps_outputs(model, fields, run, filter_fn=None):
    with torch.no_grad():
        dense = run(model)
    prepared = quantize_(model, MXQATConfig(**fields), filter_fn)
    aware = run(model)
    packed = quantize_(model, MXInferenceConfig(**fields), filter_fn)
    assert [layer.format for layer in prepared.layers] == [layer.format for layer in packed.layers]
    assert not any("MXTraining" in type(module).__name__ for module in model.modules())
    with torch.no_grad():
        oracle.assert_identical(aware, run(model))
    assert not torch.equal(aware, dense)


@pytest.mark.parametrize("fields", [FP4, FP4_BY_FP8, UNUSUAL], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"], ids=str)
def test_conversion_keeps_outputs(fields, dtype, device):
    stored = torch.float32 if dtype == "autocast" else dtype
    model = nn.Sequential(nn.Linear(70, 45), transformers.Conv1D(64, 45), nn.Linear(64, 32, bias=False))
    nn.init.normal_(model[1].bias, std=0.1)
    x = torch.randn(3, 11, 70).to(device, stored)
    with torch.autocast(device, torch.bfloat16, enabled=dtype == "autocast"):
        assert_conversion_keeps_outputs(model.to(device, stored), fields, lambda model: model(x))


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("filter_fn", [None, lambda module, name: True], ids=["default", "tied head and embedding"])
def test_conversion_keeps_a_language_models_outputs(family, filter_fn, device):
    model = tiny(family).to(device)
    assert_conversion_keeps_outputs(model, FP4_BY_FP8, output, filter_fn)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert isinstance(model.lm_head.weight, MXTensor) == (filter_fn is not None)


@pytest.mark.parametrize("batch_first", [False, True])
def test_conversion_keeps_attentions_outputs(batch_first, device):
    model = nn.TransformerDecoderLayer(64, 2, 96, 0, batch_first=batch_first).to(device, torch.bfloat16)
    for attention in (model.self_attn, model.multihead_attn):
        nn.init.normal_(attention.in_proj_bias)
    x, memory = torch.randn(2, 5, 5, 64).to(device, torch.bfloat16)
    assert_conversion_keeps_outputs(model, FP4_BY_FP8, torch.no_grad()(lambda model: model(x, memory)))


@pytest.mark.parametrize("fields", [FP4, FP4_BY_FP8], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_pass_straight_through(fields, autocast, device):
    layer, dtype = nn.Linear(70, 45, device=device), torch.bfloat16 if autocast else torch.float32
    quantize_(layer, MXQATConfig(**fields))
    x, grad = torch.randn(37, 70, device=device, requires_grad=True), torch.randn(37, 45).to(device, dtype)
    w, g = oracle.round_trip(layer.weight, "mxfp4", "rne").double(), grad.cpu().double()
    seen = oracle.round_trip(x.to(dtype), "mxfp8_e4m3", "rceil") if "activation" in fields else x.detach().to(dtype)
    seen = seen.cpu().double()
    want = seen @ w.T + layer.bias.detach().cpu(), g @ w, g.T @ seen, g.sum(0)
    torch.compiler.reset()
    for each in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out = each(x)
        grads = torch.autograd.grad(out, (x, layer.weight, layer.bias), grad)
        assert out.dtype == dtype and all(t.dtype == torch.float32 for t in grads)
        for ours, theirs in zip((out, *grads), want, strict=True):
            oracle.assert_matmul(ours.to(dtype), theirs)


def test_an_embedding_trains_through_its_rounded_rows(device):
    table, ids = nn.Embedding(5, 40, device=device), torch.tensor([[1, 3, 1]], device=device)
    quantize_(table, MXQATConfig(**FP4), lambda module, name: True)
    for each in (table, torch.compile(table, fullgraph=True, backend="aot_eager")):
        out = each(ids)
        oracle.assert_identical(out, oracle.round_trip(table.weight, "mxfp4", "rne")[ids.cpu()])
        assert torch.autograd.grad(out.sum(), table.weight)[0].tolist() == [[n] * 40 for n in (0, 2, 0, 1, 0)]


def test_it_lowers_the_converted_models_loss():
    teacher = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
    # Inputs in a subspace, as real ones nearly are, let weights make up for each other's rounding.
    x, held_out = torch.randn(2, 256, 4) @ torch.randn(4, 32)
    rounded, student = copy.deepcopy(teacher), copy.deepcopy(teacher)
    quantize_(student, MXQATConfig(**FP4))
    optimizer, target = torch.optim.Adam(student.parameters(), 1e-3), teacher(x).detach()
    for _ in range(60):
        optimizer.zero_grad()
        (student(x) - target).square().mean().backward()
        optimizer.step()
    losses = []
    for model in (rounded, student):
        quantize_(model, MXInferenceConfig(**FP4))
        losses.append((model(held_out) - teacher(held_out)).square().mean())
    assert losses[1] < 0.5 * losses[0]


def test_bad_input():
    layer = nn.Linear(64, 8)
    with pytest.raises(RuntimeError, match="cannot serve"):
        quantize_(layer, MXQATConfig(backend="triton"))
    assert type(layer) is nn.Linear
    quantize_(layer, MXQATConfig())
    with pytest.raises(RuntimeError, match="takes 64 features, not 60"):
        layer(torch.ones(60))
    with pytest.raises(RuntimeError, match="convert one, or use autocast"):
        layer(torch.ones(64).half())


@pytest.mark.parametrize("config", [MXInferenceConfig, MXQATConfig])
def test_activations_may_have_their_own_rounding(config):
    """7 becomes 6 by floor, and 8 by rceil."""

    def output(**fields):
        layer = nn.Linear(32, 1, bias=False)
        nn.init.constant_(layer.weight, 7)
        quantize_(layer, config(weight="mxfp4", activation="mxfp4", **fields))
        return layer(torch.full([32], 3.5)).item() / 32

    assert output(rounding="floor") == 6 * 3
    assert output(rounding="floor", activation_rounding="RCEIL") == 6 * 4
    assert output(rounding="rceil", activation_rounding="floor") == 8 * 3


def test_an_activation_rounding_without_effect_is_refused():
    messages = []
    for fields in ({}, {"activation": "nvfp4"}):
        with pytest.raises(ValueError) as error:
            MXQATConfig(activation_rounding="rceil", **fields)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
activation_rounding has no effect without activation; give a format, or leave it out
nvfp4 activations have no choice of scale; leave activation_rounding out""",
    )


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4"])
def test_a_layer_is_a_matmul_with_its_fake_quantized_weight(fmt):
    layer, x, grad = nn.Linear(64, 8), torch.randn(5, 64, requires_grad=True), torch.randn(5, 8)
    rounding = "rceil" if fmt == "mxfp4" else None
    want = nn.functional.linear(x, fake_quantize(layer.weight, fmt, rounding), layer.bias)
    quantize_(layer, MXQATConfig(weight=fmt, rounding=rounding))
    got, want = ([y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)] for y in (layer(x), want))
    torch.testing.assert_close(got, want)
