"""ModelOpt's layout, in files that are built from its description. test_modelopt_files.py has ModelOpt's own."""

import json

import pytest
import torch
from expecttest import assert_expected_inline
from other_layouts import E4M3, assert_exact, edit_tensors, error_of, mx_parts, nvfp4_parts, opened, write
from tiny_experts import tiny_moe
from tiny_models import assert_same, edit_config, tiny, transformers

import mx_tensor
from mx_tensor.cli import main

ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"


def input_scale_of(name):
    """Gate and up have the same input."""
    return torch.tensor((1 + sum(int(word) for word in name.split(".") if word.isdecimal())) / 700)


def nvfp4(name, weight, calibrated=False):
    is_stack = weight.ndim == 3
    data, scale, t, values = nvfp4_parts(weight.mT.shape if is_stack else weight.shape)
    data, scale, values = (each.mT if is_stack else each for each in (data, scale, values))
    stem = f"{name}_" if is_stack else name.removesuffix("weight")
    stored = {name: data, f"{stem}weight_scale": scale, f"{stem}weight_scale_2": t}
    return stored | ({f"{stem}input_scale": input_scale_of(name)} if calibrated else {}), values


def calibrated_nvfp4(name, weight):
    return nvfp4(name, weight, True)


def mx(fmt):
    def quantize(name, weight):
        data, scale, values = mx_parts(weight, fmt)
        return {name: data, f"{name}_scale": scale}, values

    return quantize


def fp8(name, weight, by_row=False):
    scale = (weight.float().abs().amax(1, keepdim=True) if by_row else weight.float().abs().max()) / 448
    data = (weight.float() / scale).to(E4M3)
    return {name: data, f"{name}_scale": scale.squeeze()}, data.double() * scale.double()


def config(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **fields}


@pytest.fixture
def folder(tmp_path):
    write(tiny("Llama"), tmp_path, calibrated_nvfp4, config("NVFP4", group_size=16))
    return tmp_path


@pytest.mark.parametrize(
    "algorithm, quantize, fmt, activation",
    [
        ("NVFP4", calibrated_nvfp4, "nvfp4", "nvfp4"),
        ("NVFP4", nvfp4, "nvfp4", "nvfp4"),
        ("W4A16_NVFP4", nvfp4, "nvfp4", None),
        ("MXFP8", mx("mxfp8_e4m3"), "mxfp8_e4m3", "mxfp8_e4m3/rceil"),
        ("MXFP4", mx("mxfp4"), "mxfp4", "mxfp4/rceil"),
        ("W4A16_MXFP4", mx("mxfp4"), "mxfp4", None),
    ],
)
def test_a_model(tmp_path, algorithm, quantize, fmt, activation):
    packed, messages = assert_exact(tmp_path, write(tiny("Llama"), tmp_path, quantize, config(algorithm)))
    assert len(packed) == 14 and not messages
    for p in packed.values():
        assert p.format == fmt and (f"activation={activation}" in repr(p) if activation else "activ" not in repr(p))


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "GptOss"])
@pytest.mark.parametrize("algorithm, quantize", [("W4A16_NVFP4", nvfp4), ("NVFP4", calibrated_nvfp4)])
def test_experts(tmp_path, family, algorithm, quantize):
    packed, messages = assert_exact(tmp_path, write(tiny_moe(family), tmp_path, quantize, config(algorithm)))
    assert sum(p.ndim == 3 for p in packed.values()) == 4 and not messages
    if algorithm == "NVFP4":
        stack = packed["model.layers.1.mlp.experts.gate_up_proj"]
        want = [input_scale_of("1" if family == "GptOss" else f"1.{expert}") for expert in range(4)]
        assert torch.equal(stack._activation_scale[:, 0, 0], torch.stack(want))


def test_an_engines_name_for_it(folder):
    want = mx_tensor.from_pretrained(folder)
    edit_config(folder, quantization_config=config("NVFP4", quant_method="modelopt_fp4"))
    assert_same(mx_tensor.from_pretrained(folder), want)


def test_the_calibrated_scale_is_used(folder):
    edit_tensors(folder, {f"{DOWN}.input_scale": torch.tensor(2.0**-10)})
    layer = mx_tensor.from_pretrained(folder, dtype=torch.float32).get_submodule(DOWN)
    x = torch.zeros(1, 96)
    x[0, 5] = 100
    # The scale saturates at 448, and the element at 6.
    torch.testing.assert_close(layer(x)[0], layer.weight.dequantize()[:, 5] * (448 * 6 * 2.0**-10))


def test_its_own_config_may_be_the_only_sign(folder, tmp_path_factory, capsys):
    want, out = mx_tensor.from_pretrained(folder), tmp_path_factory.mktemp("out")
    edit_config(folder, quantization_config=None)
    assert "has no quantization_config" in error_of(folder)
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    assert_same(mx_tensor.from_pretrained(folder), want)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(folder), want)
    mx_tensor.load(fresh := tiny("Llama"), folder)
    assert_same(fresh, want)
    main(["inspect", str(folder)])
    assert "Layout: modelopt. 14 of 20 tensors" in capsys.readouterr().out

    main(["dequantize", str(folder), str(out)])
    assert sorted(file.name for file in out.iterdir() if "config" in file.name) == [
        "config.json",
        "generation_config.json",
    ]
    assert torch.equal(type(want).from_pretrained(out).get_submodule(DOWN).weight, want.get_submodule(DOWN).weight)


@pytest.mark.parametrize("is_packed", [False, True])
def test_its_own_config_is_not_believed_of_later_weights(tmp_path, is_packed):
    model = tiny("Llama")
    if is_packed:
        mx_tensor.quantize_(model, mx_tensor.MXInferenceConfig(weight="mxfp4"))
    model.save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_same(mx_tensor.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("library", [mx_tensor, transformers.AutoModelForCausalLM])
def test_it_is_saved_in_our_layout(folder, tmp_path_factory, library):
    (model := library.from_pretrained(folder)).save_pretrained(out := tmp_path_factory.mktemp("out"))
    assert_same(mx_tensor.from_pretrained(out), mx_tensor.from_pretrained(folder))
    mx_tensor.dequantize_(model)
    model.save_pretrained(out)
    assert "quant" not in (out / "config.json").read_text()


def test_the_kv_cache_stays_in_high_precision(folder):
    want = mx_tensor.from_pretrained(folder)
    edit_tensors(folder, {f"{ATTENTION}.{kind}_proj.{kind}_scale": torch.tensor(0.5) for kind in "kv"})
    got, messages = opened(folder)
    assert_same(got, want)
    assert_expected_inline(
        "\n".join(messages),
        """this checkpoint quantizes its KV cache; mx_tensor keeps that in high precision, and does not use model.layers.0.self_attn.k_proj.k_scale, model.layers.0.self_attn.v_proj.v_scale""",
    )
    with pytest.warns(UserWarning, match="KV cache"):
        mx_tensor.load(tiny("Llama"), folder)


def test_a_cache_without_scales_is_named_too(folder):
    edit_config(folder, quantization_config=config("NVFP4", kv_cache_scheme={"num_bits": 8, "type": "float"}))
    assert_expected_inline(
        "\n".join(opened(folder)[1]),
        """this checkpoint quantizes its KV cache; mx_tensor keeps that in high precision""",
    )


def mixed(folder, model, algorithms):
    """By a part of a weight's name."""
    by_algorithm = {
        "FP8": fp8,
        "FP8_PER_CHANNEL_PER_TOKEN": lambda name, weight: fp8(name, weight, True),
        "MXFP8": mx("mxfp8_e4m3"),
        "W4A16_NVFP4": nvfp4,
    }

    def quantize(name, weight):
        return by_algorithm[next(each for part, each in algorithms.items() if part in name)](name, weight)

    layers = {f"*{part}*": {"quant_algo": algorithm} for part, algorithm in algorithms.items()}
    return write(model, folder, quantize, config("MIXED_PRECISION", quantized_layers=layers))


def test_mixed_precision(tmp_path, capsys):
    algorithms = {"0.self_attn": "FP8", "o_proj": "FP8_PER_CHANNEL_PER_TOKEN", "attn": "MXFP8", "mlp": "W4A16_NVFP4"}
    values = mixed(tmp_path, tiny("Llama"), algorithms)
    edit_tensors(tmp_path, {f"{ATTENTION}.q_proj.input_scale": torch.tensor(0.1)})
    packed, messages = assert_exact(tmp_path, values)
    assert sorted(p.format.value for p in packed.values()) == ["mxfp8_e4m3"] * 3 + ["nvfp4"] * 6
    assert_expected_inline(
        "\n".join(messages),
        """\
model.layers.0.self_attn.k_proj.weight, model.layers.0.self_attn.o_proj.weight, model.layers.0.self_attn.q_proj.weight and 1 more have fp8 with a scale for each tensor; such a weight is kept dense, and any dtype below float32 rounds it
model.layers.1.self_attn.o_proj.weight has fp8 with a scale for each row; such a weight is kept dense, and any dtype below float32 rounds it
mx_tensor does not round activations for model.layers.0.self_attn.k_proj.weight, model.layers.0.self_attn.o_proj.weight, model.layers.0.self_attn.q_proj.weight and 2 more; this checkpoint's own engines do, by a scheme that mx_tensor does not apply""",
    )
    name = f"{ATTENTION}.q_proj.weight"
    with pytest.warns(UserWarning):
        mx_tensor.load(model := tiny("Llama").float(), tmp_path)
        assert torch.equal(model.get_parameter(name), values[name].float())
        assert torch.equal(mx_tensor.from_pretrained(tmp_path).get_parameter(name), values[name].float().bfloat16())
    main(["inspect", str(tmp_path)])
    [line] = (line for line in capsys.readouterr().out.splitlines() if line.startswith(name))
    assert line.endswith("F8_E4M3, read as dense")
    main(["convert", str(tmp_path), str(out := tmp_path / "converted")])
    for dtype in (torch.float32, None):
        got = mx_tensor.from_pretrained(out, dtype=dtype or "auto").get_parameter(name)
        assert torch.equal(got, values[name].float().to(dtype or torch.bfloat16))


def test_experts_may_be_named_together(tmp_path):
    values = mixed(tmp_path, tiny_moe("Qwen3Moe"), {"": "W4A16_NVFP4"})
    layers = {
        f"model.layers.{n}.{part}": {"quant_algo": "W4A16_NVFP4"} for n in "01" for part in ("mlp.experts", "self_attn")
    }
    edit_config(tmp_path, quantization_config=config("MIXED_PRECISION", quantized_layers=layers))
    assert len(assert_exact(tmp_path, values)[0]) == 12
    del layers[ATTENTION]
    edit_config(tmp_path, quantization_config=config("MIXED_PRECISION", quantized_layers=layers))
    assert_expected_inline(
        error_of(tmp_path),
        """model.layers.0.self_attn.k_proj.weight is quantized, but is not among the config's quantized_layers; add its layer there""",
    )


def test_experts_in_two_formats_are_kept_dense(tmp_path):
    values = mixed(tmp_path, tiny_moe("Qwen3Moe"), {"0.mlp.experts.2.down": "MXFP8", "": "W4A16_NVFP4"})
    packed, messages = assert_exact(tmp_path, values)
    assert len(packed) == 11
    assert_expected_inline(
        "\n".join(messages),
        """kept model.layers.0.mlp.experts.down_proj dense, with activations in high precision: transformers joins tensors of different formats or activation scales there, or cuts across their blocks""",
    )


def test_so_are_gate_and_up_with_two_activation_scales(tmp_path):
    values = write(tiny_moe("Qwen3Moe"), tmp_path, calibrated_nvfp4, config("NVFP4"))
    edit_tensors(tmp_path, {"model.layers.1.mlp.experts.2.up_proj.input_scale": torch.tensor(0.5)})
    packed, [message] = assert_exact(tmp_path, values)
    assert len(packed) == 11 and message.startswith("kept model.layers.1.mlp.experts.gate_up_proj dense")


def test_other_algorithms_are_refused(folder):
    messages = []
    for fields in (config("NVFP4_AWQ"), config("NVFP4", group_size=32), config("MXFP8"), {"quant_method": "modelopt"}):
        edit_config(folder, quantization_config=fields)
        messages.append(error_of(folder))
    write(tiny("Llama"), folder, fp8, config("FP8"))
    assert_expected_inline(
        "\n".join([*messages, error_of(folder)]),
        """\
model.layers.0.mlp.down_proj.weight is in ModelOpt's NVFP4_AWQ, and mx_tensor reads NVFP4, W4A16_NVFP4, MXFP8, MXFP4, W4A16_MXFP4, alone or mixed with fp8; run it with an engine that has that, or quantize the original model
model.layers.0.mlp.down_proj.weight is in ModelOpt's NVFP4 with a group_size of 32, and mx_tensor reads NVFP4, W4A16_NVFP4, MXFP8, MXFP4, W4A16_MXFP4, alone or mixed with fp8; run it with an engine that has that, or quantize the original model
model.layers.0.mlp.down_proj.weight, U8 (64, 48), and its scales, F8_E4M3 (64, 6), are not mxfp8_e4m3 in blocks of 32, though the config says so; fetch the checkpoint again
neither config.json nor hf_quant_config.json gives the quant_algo of FOLDER; fetch the checkpoint again
no weight of FOLDER is in a format of mx_tensor's: model.layers.0.mlp.down_proj.weight, model.layers.0.mlp.gate_proj.weight, model.layers.0.mlp.up_proj.weight and 11 more have fp8 with a scale for each tensor. Load it with the library that wrote it, or quantize the original model""",
    )


@pytest.mark.parametrize(
    "changes, message",
    [
        ({f"{DOWN}.pre_quant_scale": torch.ones(96)}, "down_proj.pre_quant_scale, which mx_tensor cannot apply"),
        ({"lm_head.pre_quant_scale": torch.ones(64)}, "lm_head.pre_quant_scale, which mx_tensor cannot apply"),
        ({f"{DOWN}.svdquant_lora_a": torch.ones(4, 96)}, "svdquant_lora_a, which mx_tensor cannot apply"),
        ({f"{DOWN}.something.new": torch.ones(1)}, "something.new, which mx_tensor cannot apply"),
        ({f"{DOWN}.weight_scale_2": None}, "weight_scale_2 is missing"),
        ({f"{DOWN}.weight_scale": None}, "weight_scale is missing"),
        ({f"{DOWN}.weight": torch.ones(64, 96)}, "no scales for the fp8 model.layers.0.mlp.down_proj.weight_scale"),
        ({f"{DOWN}.weight_scale": torch.ones(64, 3).to(E4M3)}, "are not nvfp4 in blocks of 16"),
        ({f"{DOWN}.weight_scale_2": torch.ones(3)}, "weight_scale_2 must be one float"),
        ({f"{DOWN}.weight_scale_2": torch.tensor(-1.0)}, "weight_scale_2 must be finite and positive"),
        ({f"{DOWN}.input_scale": torch.tensor(torch.nan)}, "input_scale must be finite and positive"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(folder, changes, message):
    edit_tensors(folder, changes)
    assert message in error_of(folder)
