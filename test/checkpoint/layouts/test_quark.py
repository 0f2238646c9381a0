"""Quark's layout, in files that are built from its description. test_quark_files.py has Quark's own."""

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from other_layouts import E4M3, assert_exact, edit_tensors, error_of, mx_parts, write
from tiny_experts import tiny_moe
from tiny_models import assert_same, edit_config, tiny

import mx_tensor
from mx_tensor.cli import main

K_PROJ = "model.layers.0.self_attn.k_proj"
FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "ch_axis": None}


def mx(dtype, is_dynamic=False, mode="even"):
    fields = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "ch_axis": -1}
    return fields | {"dtype": dtype, "is_dynamic": is_dynamic, "scale_calculation_mode": mode}


def config(weight, input_tensors=None, **fields):
    scheme = {"weight": weight, "input_tensors": input_tensors, "output_tensors": None, "bias": None}
    export = {"weight_format": "real_quantized", "pack_method": "reorder"}
    return {"quant_method": "quark", "global_quant_config": scheme, "exclude": ["lm_head"], "export": export} | fields


def in_format(dtype, **by_part_of_name):
    def quantize(name, weight):
        found = next((each for part, each in by_part_of_name.items() if part in name), dtype)
        data, scale, values = found(weight) if callable(found) else mx_parts(weight, f"mx{found}")
        return {name: data, f"{name}_scale": scale}, values

    return quantize


@pytest.fixture
def folder(tmp_path):
    write(tiny("Llama"), tmp_path, in_format("fp4"), config(mx("fp4")))
    return tmp_path


@pytest.mark.parametrize(
    "dtype, inputs, activation",
    [
        ("fp4", mx("fp4", True), "mxfp4/rne"),
        ("fp4", None, None),
        ("fp6_e2m3", mx("fp8_e4m3", True, "floor"), "mxfp8_e4m3/floor"),
        ("fp6_e3m2", mx("fp6_e3m2", True, "ceil"), "mxfp6_e3m2/ceil"),
        ("fp8_e4m3", mx("fp8_e4m3", True, None), "mxfp8_e4m3/rne"),
        ("fp8_e5m2", None, None),
    ],
)
def test_a_model(tmp_path, dtype, inputs, activation):
    values = write(tiny_moe("Qwen3Moe"), tmp_path, in_format(dtype), config(mx(dtype), inputs))
    packed, messages = assert_exact(tmp_path, values)
    assert len(packed) == 12 and not messages
    for p in packed.values():
        assert p.format == f"mx{dtype}" and (
            f"activation={activation}" in repr(p) if activation else "activ" not in repr(p)
        )


def test_load_and_inspect(folder, capsys):
    mx_tensor.load(model := tiny("Llama"), folder)
    assert_same(model, mx_tensor.from_pretrained(folder))
    main(["inspect", str(folder)])
    assert "Layout: quark. 14 of 20 tensors" in capsys.readouterr().out


def test_a_name_beats_a_pattern_and_that_a_class(tmp_path):
    """The two kinds of fp6 have the same shapes, so only the config tells."""
    layers = {"*.self_attn.*": {"weight": mx("fp6_e3m2")}, K_PROJ: {"weight": mx("fp6_e2m3")}}
    fields = config(mx("fp6_e3m2"), layer_quant_config=layers, layer_type_quant_config={"Linear": layers[K_PROJ]})
    quantize = in_format("fp6_e2m3", **{K_PROJ: "fp6_e2m3", "self_attn": "fp6_e3m2"})
    packed, _ = assert_exact(tmp_path, write(tiny("Llama"), tmp_path, quantize, fields))
    assert sum(p.format == "mxfp6_e3m2" for p in packed.values()) == 7


def test_one_scale_for_several_rows(tmp_path):
    def in_tiles(weight):
        data = (weight * 99).to(E4M3)
        scale = torch.randint(118, 122, (-(-len(weight) // 24), weight.shape[1] // 32), dtype=torch.uint8)
        return data, scale, oracle.dequantize(data, scale.repeat_interleave(24, 0)[: len(weight)], "mxfp8_e4m3")

    fields = config(FP8 | {"qscheme": "per_block", "block_size": [24, 32]}, mx("fp8_e4m3", True))
    packed, messages = assert_exact(tmp_path, write(tiny("Llama"), tmp_path, in_format(in_tiles), fields))
    assert len(packed) == 14 and not messages


def test_fp8_layers_inputs_and_cache(tmp_path):
    def plain(weight, shape):
        data, scale = (weight * 99).to(E4M3), (torch.rand(shape) / 99).bfloat16()
        return data, scale, data.double() * scale.double().view(-1, 1)

    by_row = {"*o_proj": {"weight": FP8 | {"qscheme": "per_channel", "ch_axis": 0}}}
    cache = {"*k_proj": {"weight": FP8, "input_tensors": FP8, "output_tensors": FP8}}
    fields = config(mx("fp4"), FP8, layer_quant_config=by_row, kv_cache_quant_config=cache)
    quantize = in_format("fp4", k_proj=lambda weight: plain(weight, ()), o_proj=lambda weight: plain(weight, 64))
    values = write(tiny("Llama"), tmp_path, quantize, fields)
    edit_tensors(tmp_path, {f"{K_PROJ}.{role}_scale": torch.tensor(0.1) for role in ("input", "output")})
    packed, messages = assert_exact(tmp_path, values)
    assert len(packed) == 10 and not any("activ" in repr(p) for p in packed.values())
    assert_expected_inline(
        "\n".join(messages),
        """\
model.layers.0.self_attn.k_proj.weight, model.layers.1.self_attn.k_proj.weight have fp8 with a scale for each tensor; such a weight is kept dense, and any dtype below float32 rounds it
model.layers.0.self_attn.o_proj.weight, model.layers.1.self_attn.o_proj.weight have fp8 with a scale for each row; such a weight is kept dense, and any dtype below float32 rounds it
mx_tensor does not round activations for model.layers.0.mlp.down_proj.weight, model.layers.0.mlp.gate_proj.weight, model.layers.0.mlp.up_proj.weight and 9 more; this checkpoint's own engines do, by a scheme that mx_tensor does not apply
this checkpoint quantizes its KV cache; mx_tensor keeps that in high precision, and does not use model.layers.0.self_attn.k_proj.output_scale""",
    )


def test_what_is_already_in_the_weights_is_no_obstacle(folder):
    want, algorithms = (
        mx_tensor.from_pretrained(folder),
        [{"name": "gptq"}, {"name": "rotation", "r1": True, "r2": True}],
    )
    edit_config(folder, quantization_config=config(mx("fp4"), algo_config=algorithms))
    assert_same(mx_tensor.from_pretrained(folder), want)


def test_other_schemes_are_refused(folder):
    messages = []
    for fields in (
        config(mx("fp4"), algo_config=[{"name": "rotation", "r1": True, "online_r1_rotation": True}]),
        config(mx("fp4"), algo_config={"name": "svdquant"}),
        config(mx("fp4"), export={"weight_format": "fake_quantized"}),
        config(mx("mx")),
        config(mx("fp4") | {"scale_format": "e4m3"}),
        config([mx("fp4"), FP8]),
        config(mx("fp6_e2m3")),
        config(mx("fp4"), layer_quant_config=["*"]),
    ):
        edit_config(folder, quantization_config=fields)
        messages.append(error_of(folder))
    assert_expected_inline(
        "\n".join(messages),
        """\
this checkpoint rotates activations as it runs (online_r1_rotation), which mx_tensor does not; load it with transformers and Quark, or quantize the original model
this checkpoint was made with Quark's 'svdquant', which mx_tensor cannot apply; load it with transformers and Quark, or quantize the original model
this checkpoint's weight_format is 'fake_quantized'; export it again as 'real_quantized'
model.layers.0.mlp.down_proj.weight has dtype 'mx', qscheme 'per_group', group_size 32, scale_format 'e8m0', and of Quark's schemes mx_tensor reads MXFP4, MXFP6, MXFP8 and fp8; load it with transformers and Quark, or quantize the original model
model.layers.0.mlp.down_proj.weight has dtype 'fp4', qscheme 'per_group', group_size 32, scale_format 'e4m3', and of Quark's schemes mx_tensor reads MXFP4, MXFP6, MXFP8 and fp8; load it with transformers and Quark, or quantize the original model
model.layers.0.mlp.down_proj.weight has several stages of scales, and of Quark's schemes mx_tensor reads MXFP4, MXFP6, MXFP8 and fp8; load it with transformers and Quark, or quantize the original model
model.layers.0.mlp.down_proj.weight, U8 (64, 48), and its scales, U8 (64, 3), are not mxfp6_e2m3 in blocks of 32, though the config says so; fetch the checkpoint again
Quark's part of config.json is damaged (AttributeError("'list' object has no attribute 'items'")); fetch the checkpoint again""",
    )


@pytest.mark.parametrize(
    "name",
    [f"{K_PROJ}.input_rotation", "lm_head.input_rotation", f"{K_PROJ}.bias_scale", "model.layers.0.mlp.act_fn.scales"],
)
def test_what_cannot_be_applied_is_refused_by_name(folder, name):
    edit_tensors(folder, {name: torch.ones(32)})
    assert f"{name}, which mx_tensor cannot apply" in error_of(folder)
