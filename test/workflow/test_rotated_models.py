"""Models with `hadamard`: quantizing, calibrating, training and the command line."""

import copy
import dataclasses
import pickle

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from tiny_experts import dense_twin, logits, tiny_moe
from tiny_models import assert_same, output, tiny
from torch import nn

import mx_tensor
from mx_tensor import MXInferenceConfig, MXQATConfig, dequantize_, quantize_
from mx_tensor.cli import main

W4 = MXInferenceConfig(weight="mxfp4", hadamard=32)
W4A4 = dataclasses.replace(W4, activation="mxfp4")


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def packed_copy(model, config, *args, **kwargs):
    quantize_(model := copy.deepcopy(model), config, *args, **kwargs)
    return model


@torch.no_grad()
def test_calibration_gains_from_a_rotation_where_inputs_have_outliers():
    model, mixing = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 32)), torch.randn(24, 128) / 5
    x = torch.randn(2560, 24) @ mixing + 0.1 * torch.randn(2560, 128)
    x[:, ::32] *= 12
    model[0].weight[:, ::32] /= 12

    def error(config, **options):
        return relative_error(packed_copy(model, config, **options)(x[2048:]), model(x[2048:]))

    unrotated = dataclasses.replace(W4A4, hadamard=None)
    best = error(W4A4, calibration=[x[:2048]])
    assert best < 0.8 * error(unrotated, calibration=[x[:2048]]) and best < 0.8 * error(W4A4)
    assert error(W4A4, calibration=x[:2048].split(512), effort="high") < 1.1 * best


@pytest.mark.filterwarnings("ignore:calibration does little")
@pytest.mark.parametrize("family", ["GptOss", "Qwen3Moe"])
def test_experts_are_rotated_and_calibrated(family):
    model, config = tiny_moe(family, num_hidden_layers=1), {"*.experts": W4}
    plain = packed_copy(model, config)
    assert relative_error(logits(plain), logits(dense_twin(plain))) < 1e-5
    tokens = torch.arange(96).view(6, 16)
    calibrated = packed_copy(model, config, calibration=[tokens] * 8)
    with torch.no_grad():
        before, after = (relative_error(each(tokens).logits, model(tokens).logits) for each in (plain, calibrated))
    assert after < 0.8 * before


def test_dequantizing_gives_the_plain_layers_weights():
    model = nn.ModuleList([nn.Linear(64, 8), nn.Embedding(8, 64)])
    packed = packed_copy(model, W4, lambda *_: True)
    printed = repr(packed[0])
    dequantize_(packed)
    for got, layer in zip(packed, model, strict=True):
        assert relative_error(got.weight, oracle.rotated_round_trip(layer.weight, "mxfp4", "rne", 32)) < 1e-6
    assert_expected_inline(printed, """Linear(in_features=64, out_features=8, bias=True, weight=mxfp4, hadamard=32)""")


def test_lora_trains_and_merges():
    peft = pytest.importorskip("peft")
    packed = packed_copy(tiny("Llama").float(), W4)
    dequantize_(dense := copy.deepcopy(packed))
    models = []
    for model in (packed, dense):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)))
        models[-1](torch.arange(14).view(2, 7)).logits.square().sum().backward()
    gradients = [torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in models]
    assert relative_error(*gradients) < 1e-4
    assert relative_error(*(output(model.merge_and_unload()) for model in models)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_qat_has_the_outputs_of_inference(dtype):
    model, everything = tiny("GPT2").to(dtype), lambda module, name: "wpe" not in name
    trained = packed_copy(model, MXQATConfig(weight="mxfp4", activation="mxfp4", hadamard=32), everything)
    assert torch.equal(output(pickle.loads(pickle.dumps(trained))), output(packed_copy(model, W4A4, everything)))


def test_qat_has_the_gradients_of_the_rounded_operands():
    layer, x, grad = nn.Linear(64, 8), torch.randn(5, 64, requires_grad=True), torch.randn(5, 8)
    quantize_(layer, MXQATConfig(weight="mxfp4", activation="mxfp4", hadamard=32))
    layer(x).backward(grad)
    inputs, weight = (oracle.rotated_round_trip(t, "mxfp4", "rne", 32) for t in (x, layer.weight))
    oracle.assert_matmul(x.grad, grad.double() @ weight)
    oracle.assert_matmul(layer.weight.grad, grad.double().T @ inputs)
    assert_expected_inline(
        repr(layer),
        """MXTrainingLinear(in_features=64, out_features=8, bias=True, qat, weight=mxfp4/rne, activation=mxfp4/rne, hadamard=32)""",
    )


@pytest.mark.parametrize(("family", "fmt"), [("Llama", "nvfp4"), ("GPT2", "mxfp4")])
def test_the_command_and_loading_give_what_quantize_gives(family, fmt, tmp_path, capsys):
    (model := tiny(family)).save_pretrained(dense := tmp_path / "dense")
    options = ["--weight", fmt, "--activation", fmt, "--hadamard", "32", "--save-plan", str(tmp_path / "plan.json")]
    main(["quantize", str(dense), str(tmp_path / "packed"), *options])
    config = MXInferenceConfig(weight=fmt, activation=fmt, hadamard=32)
    want = packed_copy(model, config)
    assert mx_tensor.load_plan(tmp_path / "plan.json") == {"*": config}
    assert_same(mx_tensor.from_pretrained(tmp_path / "packed"), want)
    on_load = mx_tensor.MXQuantizationConfig(weight=fmt, activation=fmt, hadamard=32)
    assert_same(type(model).from_pretrained(dense, quantization_config=on_load), want)
    main(["inspect", str(tmp_path / "packed")])
    assert ", hadamard 32" in capsys.readouterr().out


def test_layers_that_share_a_tensor_scale_share_that_of_their_rotated_weights():
    attention = tiny("Llama").model.layers[0].self_attn
    attention.k_proj.weight.data.fill_(1)
    packed = packed_copy(attention, MXInferenceConfig(weight="nvfp4", hadamard=16))
    assert packed.q_proj.weight.tensor_scale == packed.k_proj.weight.tensor_scale == 4 / torch.tensor(2688.0)


def test_what_cannot_be_rotated_is_refused(tmp_path):
    messages = []
    for mistake in (
        lambda: quantize_(tiny("Llama"), dataclasses.replace(W4, hadamard=64)),
        lambda: quantize_(nn.Sequential(nn.Linear(40, 8)), MXQATConfig(hadamard=16)),
        lambda: MXQATConfig(weight="nvfp4", hadamard=16),
        lambda: mx_tensor.export(packed_copy(tiny_moe("GptOss"), {"*.experts": W4}), tmp_path, layout="gpt-oss"),
        lambda: mx_tensor.export(packed_copy(tiny_moe("Qwen3Moe"), W4), tmp_path, layout="compressed-tensors"),
    ):
        with pytest.raises(ValueError) as error:
            mistake()
        messages.append(str(error.value))
    with pytest.warns(UserWarning, match="already mxfp4 with hadamard=32"):
        quantize_(packed_copy(nn.Linear(64, 8), W4), MXInferenceConfig(weight="mxfp4"))
    assert_expected_inline(
        "\n".join(messages),
        """\
hadamard=64 cannot rotate model.layers.0.mlp.down_proj, whose 96 inputs are not whole groups; use hadamard=32, or give that layer a config without it
hadamard=16 cannot rotate 0, whose 40 inputs are not whole groups; give that layer a config without it
QAT cannot rotate nvfp4 weights; use mxfp4, or leave hadamard out
the gpt-oss layout cannot hold model.layers.0.mlp.experts.gate_up_proj: it has no rotations. Leave hadamard out, or use the layout mx_tensor
compressed-tensors cannot hold model.layers.0.mlp.experts.0.down_proj.weight, model.layers.0.mlp.experts.0.gate_proj.weight, model.layers.0.mlp.experts.0.up_proj.weight and 21 more: vLLM would not rotate the inputs of experts. Quantize them without hadamard, or use the layout mx_tensor""",
    )
