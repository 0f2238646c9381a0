"""Experts that ModelOpt and llm-compressor store one by one, in families whose own checkpoints have stacks."""

import pytest
import torch
from expecttest import assert_expected_inline
from other_layouts import edit_tensors, error_of, nvfp4_parts, write
from tiny_experts import tiny_moe
from tiny_models import assert_same, transformers

import mx_tensor
from mx_tensor.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:transformers' own loader")
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
# gate_up_proj is square, so that only its values tell which way round it is.
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 11, "moe_intermediate_size": 32}


def gemma():
    fields = {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    return transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**SIZES, **fields))


def qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    text = SIZES | {"num_experts_per_tok": 2, "rope_parameters": rope}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def one_by_one(model, folder):
    """Gives the values of each stack."""

    def quantize(name, _):
        stack, (experts, _, leaf) = model.get_parameter(name), name.rpartition(".")
        stored, values = {}, torch.empty(stack.shape)
        for index, matrix in enumerate(values):
            pieces = (
                {"down": matrix} if leaf == "down_proj" else dict(zip(["gate", "up"], matrix.chunk(2), strict=True))
            )
            for kind, rows in pieces.items():
                data, scale, t, rows[:] = nvfp4_parts(rows.shape)
                weight = f"{experts}.{index}.{kind}_proj.weight"
                stored |= {weight: data, f"{weight}_scale": scale, f"{weight}_scale_2": t}
        return stored, values

    config = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    return write(model, folder, quantize, config, lambda name: name.endswith("_proj"))


@pytest.mark.parametrize("family", [gemma, qwen_vl])
def test_they_are_joined(tmp_path, family):
    values = one_by_one(family(), source := tmp_path / "source")
    model = mx_tensor.from_pretrained(source)
    main(["dequantize", str(source), str(tmp_path / "dense")])
    main(["convert", str(source), str(tmp_path / "vllm"), "--layout", "compressed-tensors"])
    dense, converted = type(model).from_pretrained(tmp_path / "dense"), mx_tensor.from_pretrained(tmp_path / "vllm")
    assert len(values) == 2
    for name, want in values.items():
        assert model.get_parameter(name).format == converted.get_parameter(name).format == "nvfp4"
        assert torch.equal(model.get_parameter(name).dequantize(), want)
        assert torch.equal(dense.get_parameter(name), want)
        torch.testing.assert_close(converted.get_parameter(name).dequantize(), want, rtol=5 * 2.0**-24, atol=0)
    model.save_pretrained(tmp_path / "ours")
    assert_same(mx_tensor.from_pretrained(tmp_path / "ours"), model)


def test_what_cannot_be_joined(tmp_path):
    experts, messages = "model.layers.0.experts", []
    for changes in (
        {f"{experts}.3.up_proj.weight{part}": None for part in ("", "_scale", "_scale_2")},
        {f"{experts}.11.down_proj.weight": torch.zeros(64, 32)},
        {f"{experts}.down_proj": torch.zeros(11, 64, 32)},
    ):
        one_by_one(gemma(), tmp_path)
        edit_tensors(tmp_path, changes)
        messages.append(error_of(tmp_path))
    one_by_one(tiny_moe("GptOss"), tmp_path)
    assert_expected_inline(
        "\n".join([*messages, error_of(tmp_path)]),
        """\
in FOLDER, the experts do not make up the config's stack of (11, 64, 64): see model.layers.0.experts.3.up_proj.weight; correct the config, or fetch it again
in FOLDER, the experts do not make up the config's stack of (11, 64, 32): see model.layers.0.experts.11.down_proj.weight; correct the config, or fetch it again
FOLDER has model.layers.0.experts.down_proj both whole and for each expert; remove the stale one
FOLDER stores experts one by one, as model.layers.0.mlp.experts.0.down_proj.weight, model.layers.0.mlp.experts.1.down_proj.weight, model.layers.0.mlp.experts.2.down_proj.weight and 1 more, and mx_tensor cannot join those of GptOssForCausalLM into its stacks; use the library that wrote it, or quantize the original model""",
    )
    for command in ("convert", "dequantize"):
        with pytest.raises(SystemExit, match="cannot join"):
            main([command, str(tmp_path), str(tmp_path / "out")])
