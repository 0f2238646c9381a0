"""fp8 with a power of two for each tile, from transformers' own quantizer."""

import json
import re
import types

import pytest
import safetensors.torch
import torch
from expecttest import assert_expected_inline
from other_layouts import E4M3, assert_exact, edit_tensors, mx_parts, nvfp4_parts, write
from tiny_experts import tiny_moe
from tiny_models import assert_same, edit_config, tiny, transformers

import mx_tensor
from mx_tensor.cli import main

fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
pytestmark = pytest.mark.filterwarnings("ignore:mx_tensor does not round activations")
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


def test_a_weight_whose_scales_are_no_powers_of_two_is_kept_dense(tmp_path):
    values = quantized_by_them(tiny("Llama"), tmp_path, torch.Tensor.float)
    name, stored = "model.layers.1.self_attn.o_proj.weight", safetensors.torch.load_file(tmp_path / "model.safetensors")
    scale = stored[f"{name}_scale_inv"] * (1 + torch.rand(4, 2))
    values[name] = fp8.Fp8Dequantize(None)._dequantize_one(stored[name], scale)
    edit_tensors(tmp_path, {f"{name}_scale_inv": scale})
    packed, messages = assert_exact(tmp_path, values)
    assert len(packed) == 13
    assert_expected_inline(
        "\n".join(messages),
        """\
model.layers.1.self_attn.o_proj.weight has a scale that is no power of two; such a weight is kept dense, and any dtype below float32 rounds it
mx_tensor does not round activations for model.layers.0.mlp.down_proj.weight, model.layers.0.mlp.gate_proj.weight, model.layers.0.mlp.up_proj.weight and 11 more; this checkpoint's own engines do, by a scheme that mx_tensor does not apply""",
    )


def test_stacks(tmp_path):
    def quantize(name, weight):
        data = (weight * 99).to(E4M3)
        scale = 2.0 ** torch.randint(-8, -5, (len(weight), weight.shape[1] // 16, weight.shape[2] // 32))
        return {name: data, f"{name}_scale_inv": scale}, fp8.Fp8Dequantize(None)._dequantize_one(data, scale)

    values = write(tiny_moe("GptOss"), tmp_path, quantize, CONFIG, lambda name: name.endswith("_proj"))
    assert len(assert_exact(tmp_path, values)[0]) == 4


@pytest.mark.parametrize("is_beside, fmt", [(False, "mxfp4"), (True, "mxfp4"), (True, "nvfp4")])
def test_v4(tmp_path, is_beside, fmt):
    """NVIDIA's releases have nvfp4 experts."""

    def quantize(name, weight):
        if ".experts." in name and fmt == "nvfp4":
            data, scale, t, values = nvfp4_parts(weight.shape)
            of_input = {name.replace("weight", "input_scale"): torch.tensor(0.01)}
            return {name: data, f"{name}_scale": scale, f"{name}_scale_2": t} | of_input, values
        if ".experts." in name:
            data, scale, _ = mx_parts(weight, "mxfp4")
            data = data.view(torch.int8)
        else:
            data = (weight * 999).to(E4M3)
            scale = torch.randint(116, 119, (len(weight) // 16, weight.shape[1] // 32), dtype=torch.uint8)
        scale = scale.view(torch.float8_e8m0fnu)
        values = fp8.Fp8Dequantize(None)._dequantize_one(data, scale, torch.float32)
        return {name: data, name.removesuffix("weight") + "scale": scale}, values

    sizes = dict.fromkeys(["hidden_size", "q_lora_rank"], 64) | {"vocab_size": 96, "num_hidden_layers": 2}
    sizes |= dict.fromkeys(["moe_intermediate_size", "head_dim", "o_lora_rank", "index_head_dim"], 32)
    sizes |= dict.fromkeys(["num_attention_heads", "o_groups", "index_n_heads", "num_experts_per_tok"], 2)
    kinds = {
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    }
    model = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**sizes, **kinds, n_routed_experts=4))
    experts, folder = {"expert_dtype": "fp4"}, tmp_path / "theirs"
    is_weight = re.compile(r".*(\.w[123]|wq_[ab]|wo_[ab]|attn\.wkv)\.weight").fullmatch
    config = CONFIG | ({} if is_beside else experts)
    if fmt == "nvfp4":
        layers = {f"*layers.{n}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for n in "01"}
        config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    values = write(model, folder, quantize, config, is_weight)
    edit_config(folder, **experts if is_beside else {})
    assert any(name.endswith("layers.1.ffn.experts.3.w3.weight") for name in values)
    # transformers has no use for its head that drafts tokens.
    edit_tensors(folder, quantize("mtp.0.attn.wq_a.weight", torch.zeros(64, 64))[0])
    packed, _ = assert_exact(folder, values)
    assert sorted((p.ndim, p.format.value) for p in packed.values()) == [(2, "mxfp8_e4m3")] * 17 + [(3, fmt)] * 4
    main(["dequantize", str(folder), str(tmp_path / "dense")])
    assert "expert_dtype" not in (tmp_path / "dense/config.json").read_text()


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
def test_if_no_weight_has_only_powers_of_two(tmp_path, bad):
    with pytest.raises(ValueError, match=r"0\.weight has a scale that is no power of two"):
        ones_times(tmp_path, [[1.0, 2.0], [4.0, bad]])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"scale_fmt": "float"}, "scale_fmt is 'float'"),
        ({"activation_scheme": "static"}, "activation_scheme is 'static'"),
        ({"expert_dtype": "int4"}, "expert_dtype is 'int4'"),
        ({"weight_block_size": None}, "tiles of None"),
        ({"weight_block_size": [128, 80]}, "not whole blocks of 32"),
        ({"weight_block_size": [64, 128]}, r"must be \(3, 2\)"),
        ({"shape": (130, 150)}, "whole blocks of 32"),
        ({"shape": (2, 130, 160)}, r"must be \(2, 2, 2\)"),
    ],
)
def test_what_is_not_mx_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        ones_times(tmp_path, [[1.0, 2.0], [4.0, 8.0]], **changes)
