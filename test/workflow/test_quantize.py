import copy
import re

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from mx_tensor import MXInferenceConfig, MXTensor, quantize_

FP4 = MXInferenceConfig(weight="mxfp4")


def mlp():
    return nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 8))


def packed_names(model):
    return [name for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, MXTensor)]


def mixed_model():
    names = ["body", "twin", "broken", "normed", "lm_head"]
    model = nn.ModuleDict({"embed": nn.Embedding(10, 64)} | {name: nn.Linear(64, 10) for name in names})
    model.twin.weight, model.lm_head.weight = model.body.weight, model.embed.weight
    with torch.no_grad():
        # In fp4, 5.5 becomes 6: an error of one part in 11, or 20.8 dB.
        model.body.weight.fill_(5.5)
        model.broken.weight[0, 0] = torch.nan
    nn.utils.parametrizations.weight_norm(model.normed)
    return model


def test_default_choice_and_report():
    model = mixed_model()
    assert_expected_inline(
        str(quantize_(model, FP4)),
        """\
layer    shape  format  bytes     SQNR
embed    10x64  -       2,560        -  skipped: a tied embedding
body     10x64  mxfp4     340  20.8 dB
twin     10x64  mxfp4       0  20.8 dB  same weight as body
broken   10x64  -       2,560        -  skipped: its weight holds NaN or Inf
normed   10x64  -       2,560        -  skipped: its weight is computed, not a parameter; remove the parametrization first
lm_head  10x64  -           0        -  skipped: a tied embedding; same weight as embed
Quantized 2 of 6 layers: 10,240 -> 8,020 bytes.
The whole model: 10,480 -> 8,260 bytes, of which these stay dense:
  skipped layers                   7,720  93%  see the table
  biases, norms and other vectors    200   2%  not matrices""",
    )
    assert packed_names(model) == ["body.weight", "twin.weight"]
    assert model.twin.weight is model.body.weight
    assert isinstance(model.body.weight, nn.Parameter)
    assert quantize_(model, FP4).layers[1].skipped == "already mxfp4"


def test_filter_fn_can_ask_for_a_tied_head():
    model = mixed_model()
    want = oracle.round_trip(model.embed.weight, "mxfp4", "rne")
    quantize_(model, FP4, filter_fn=lambda module, name: name == "lm_head")
    assert packed_names(model) == ["embed.weight", "lm_head.weight"]
    assert model.lm_head.weight is model.embed.weight
    assert torch.equal(model.embed(torch.tensor([3, 1])), want[[3, 1]])


@pytest.mark.parametrize(("rounding", "for_fp4", "for_fp8"), [(None, "rne", "rceil"), ("ceil", "ceil", "ceil")])
def test_rounding(rounding, for_fp4, for_fp8):
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(30, 256)
    weight = oracle.round_trip(layer.weight, "mxfp4", for_fp4)
    quantize_(layer, MXInferenceConfig(weight="mxfp4", activation="mxfp8", rounding=rounding))
    torch.testing.assert_close(layer(x), oracle.round_trip(x, "mxfp8_e4m3", for_fp8) @ weight.T)


def test_bad_input_leaves_the_model_as_it_was(kernel_device):
    model = mlp().to(kernel_device)
    model[0].half()
    messages = []
    for call in (
        lambda: quantize_(model, MXInferenceConfig(backend="triton")),
        lambda: quantize_(model, MXInferenceConfig(backend="cutlass")),
        lambda: quantize_(model, "mxfp4"),
        lambda: quantize_(model[0].weight, FP4),
        lambda: quantize_(model, FP4, lambda module, name: {"0": True}[name]),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError, KeyError)) as error:
            call()
        messages.append(str(error.value))
        assert packed_names(model) == []
    assert_expected_inline(
        re.sub(" on .*?:", " on the device:", "\n".join(messages).replace(', "cpu"', ""), count=1),
        """\
layer 2: backend "triton" cannot serve mxfp8_e4m3 x float32 on the device: the tensor-core kernels take bfloat16 or float16 inputs, not float32. Use backend="auto", or one that can: "torch", "dequantize". The model is unchanged.
unknown backend 'cutlass'; use one of auto, torch, triton, dequantize, scaled_mm, triton_fp8, portable, dot_scaled, cpu
config must be a config such as MXInferenceConfig(weight="mxfp4"), or a dict of them by name pattern, not 'mxfp4'
quantize_ takes an nn.Module, not Parameter; for a tensor, use to_mx
'2'""",
    )


def test_moves_copies_and_state_dicts(device):
    model, other, x = mlp(), mlp(), torch.randn(5, 40)
    with torch.inference_mode():
        quantize_(model, FP4)
    quantize_(other, FP4)
    want = model(x).double()
    moved = copy.deepcopy(model).to(device).half()
    assert packed_names(moved) == ["0.weight", "2.weight"]
    oracle.assert_matmul(moved(x.to(device).half()), want)

    plain = mlp()
    for target in (other, plain):
        target.load_state_dict(model.state_dict())
        oracle.assert_matmul(target(x), want)
    moved.load_state_dict(mlp().state_dict())
    assert torch.equal(model(x).double(), want)


def test_a_meta_model_filled_later_equals_one_quantized_directly():
    config = MXInferenceConfig(weight="mxfp4", activation="mxfp8", rounding="floor")
    direct, late, x = mlp(), mlp().to("meta"), torch.randn(5, 40)
    quantize_(late, config)
    late.to_empty(device="cpu").load_state_dict(direct.state_dict())
    quantize_(direct, config)
    assert torch.equal(late(x), direct(x))


def test_torch_encoder_does_not_take_its_fused_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True), 2)
    quantize_(encoder, MXInferenceConfig(activation="mxfp4"), lambda module, name: name.startswith("layers.1"))
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        want = encoder.train()(x, src_key_padding_mask=padding).double()
        for run in (encoder.eval(), torch.compile(encoder, backend="aot_eager")):
            oracle.assert_matmul(run(x, src_key_padding_mask=padding)[~padding], want[~padding])


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_language_model_matches_its_dequantized_twin(family, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 99, "hidden_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, family + "Config")(**sizes, intermediate_size=96)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    twin = copy.deepcopy(model)
    report = quantize_(model, FP4)
    assert len(packed_names(model)) == {"Llama": 14, "GPT2": 8}[family]
    assert report.bytes_after < report.bytes_before
    twin.load_state_dict(model.state_dict())
    tokens = torch.randint(99, (2, 9), device=device)
    with torch.no_grad():
        want = twin(tokens).logits.double()
        oracle.assert_matmul(model(tokens).logits, want)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        oracle.assert_matmul(compiled(tokens, use_cache=False).logits, want)
