"""fp8 with a power of two for each tile, from transformers' own quantizer."""

import json
import types

import pytest
import safetensors.torch
import torch
from tiny_experts import tiny_moe
from tiny_models import assert_same, edit_config, tiny

import mx_tensor

fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint's own engines")
CONFIG = {"quant_method": "fp8", "scale_fmt": "ue8m0", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}


def quantized_by_them(model, folder, stored_as=lambda scale: scale):
    """Gives the weights as they read them, by the checkpoint's names."""
    model.save_pretrained(folder)
    quantizer = types.SimpleNamespace(quantization_config=types.SimpleNamespace(**CONFIG))
    tensors, values = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        sizes = 2.0 ** torch.randint(-2, 2, (len(tensors[name]) // 16, 1)).repeat_interleave(16, 0)
        data, scale = fp8.Fp8Quantize(quantizer).convert({name: tensors[name] * sizes}).values()
        values[name] = fp8.Fp8Dequantize(quantizer)._dequantize_one(data, scale)
        tensors |= {name: data, f"{name}_scale_inv": stored_as(scale)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=CONFIG)
    return values


@pytest.mark.parametrize("stored_as", [lambda s: s, torch.Tensor.float, lambda s: s.view(torch.uint8)])
def test_a_model(tmp_path, stored_as):
    values = quantized_by_them(tiny("Llama"), tmp_path / "theirs", stored_as)
    with pytest.warns(UserWarning, match="does not round activations"):
        ours = mx_tensor.from_pretrained(tmp_path / "theirs")
    assert len(values) == 14
    for name, want in values.items():
        got = ours.get_parameter(name)
        assert got.format == "mxfp8_e4m3" and torch.equal(got.dequantize(), want)
    mx_tensor.export(ours, tmp_path / "converted")
    assert_same(mx_tensor.from_pretrained(tmp_path / "converted"), ours)


def test_experts_are_stacked_and_stay_packed(tmp_path):
    values = quantized_by_them(tiny_moe("Qwen3Moe", torch.bfloat16), tmp_path)
    got = mx_tensor.from_pretrained(tmp_path).model.layers[1].mlp.experts.gate_up_proj
    want = [values[f"model.layers.1.mlp.experts.3.{name}_proj.weight"] for name in ("gate", "up")]
    assert isinstance(got, mx_tensor.MXTensor) and torch.equal(got[3].dequantize(), torch.cat(want))


def ones_times(folder, scale, shape=(130, 160), **changes):
    tensors = {"0.weight": torch.ones(shape).to(torch.float8_e4m3fn), "0.weight_scale_inv": torch.tensor(scale)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = CONFIG | {"weight_block_size": [128, 128]} | changes
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    model = torch.nn.Sequential(torch.nn.Linear(shape[-1], shape[-2], bias=False))
    mx_tensor.load(model, folder)
    return model[0].weight.dequantize()


def test_short_last_tiles(tmp_path):
    got, want = ones_times(tmp_path, [[1.0, 2.0], [4.0, 2.0**-100]]), torch.ones(130, 160)
    want[:128, 128:], want[128:, :128], want[128:, 128:] = 2, 4, 2.0**-100
    assert torch.equal(got, want)


@pytest.mark.parametrize("bad", [3.0, 0.0, -2.0, torch.inf, torch.nan])
def test_a_scale_that_is_no_power_of_two(tmp_path, bad):
    with pytest.raises(ValueError, match=r"0\.weight has a scale that is no power of two"):
        ones_times(tmp_path, [[1.0, 2.0], [4.0, bad]])


def test_from_pretrained_names_such_a_scale_too(tmp_path):
    quantized_by_them(tiny_moe("Qwen3Moe", torch.bfloat16), tmp_path, lambda scale: scale.float() * 1.5)
    with pytest.raises(ValueError, match=r"_proj\.weight has a scale that is no power of two"):
        mx_tensor.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"scale_fmt": "float"}, "scale_fmt is 'float'"),
        ({"activation_scheme": "static"}, "activation_scheme is 'static'"),
        ({"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        ({"weight_block_size": None}, "weight_block_size in config.json is None"),
        ({"weight_block_size": [128, 80]}, "a multiple of 32"),
        ({"weight_block_size": [64, 128]}, r"must be F32, F8_E8M0 or U8 \(3, 2\)"),
        ({"shape": (130, 150)}, "whole blocks of 32"),
        ({"shape": (2, 130, 160)}, "not a matrix"),
    ],
)
def test_what_is_not_mx_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        ones_times(tmp_path, [[1.0, 2.0], [4.0, 8.0]], **changes)
