"""Against the real compressed-tensors package."""

import json

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file, save_file
from tiny_experts import tiny_moe
from tiny_models import assert_same, output, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, quantize_
from mx_tensor.cli import main

peer = pytest.importorskip("compressed_tensors")
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config  # noqa: E402
from compressed_tensors.quantization.utils import calculate_qparams  # noqa: E402

FP4, FP6, FP8 = (MXInferenceConfig(weight=name) for name in ("mxfp4", "mxfp6", "mxfp8"))
CONFIGS = {
    "MXFP4A16": FP4,
    "MXFP4": MXInferenceConfig(weight="mxfp4", activation="mxfp4"),
    "MXFP6A16": FP6,
    "MXFP6A8": MXInferenceConfig(weight="mxfp6", activation="mxfp8"),
    "MXFP8A16": FP8,
    "MXFP8": MXInferenceConfig(weight="mxfp8", activation="mxfp8"),
}
MIXED = {"*.mlp": CONFIGS["MXFP4"], "*.0.self_attn": FP4, "*.o_proj": None, "*": FP8}


def read_by_peer(folder):
    """With its weights decompressed, which happens at the latest on the first call."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, output(model)


def assert_same_values(theirs, ours):
    packed = {name: p for name, p in ours.named_parameters() if isinstance(p, MXTensor)}
    assert len(packed) >= 13
    for name, p in packed.items():
        assert torch.equal(theirs.get_parameter(name), p.dequantize()), name
        activations = theirs.get_submodule(name.removesuffix(".weight")).quantization_scheme.input_activations
        assert (activations and activations.num_bits) == (p._spec.activation and oracle.bits_of(p._spec.activation))


@pytest.mark.parametrize("config", [*CONFIGS.values(), MIXED], ids=[*CONFIGS, "mixed"])
def test_it_reads_what_we_export(config, tmp_path):
    quantize_(model := tiny("Llama"), config)
    mx_tensor.export(model, tmp_path)
    theirs, logits = read_by_peer(tmp_path)
    assert_same_values(theirs, model)
    assert torch.cosine_similarity(logits.flatten().float(), output(model).flatten().float(), 0) > 0.99
    assert_same(mx_tensor.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("preset", CONFIGS)
def test_we_read_what_it_writes(preset, tmp_path):
    model = tiny("Llama")
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            blocks = module.weight.detach().unflatten(1, (-1, 32))
            module.weight_scale.data = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights)[0].bfloat16()
    compressor = peer.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")

    ours = mx_tensor.from_pretrained(tmp_path / "theirs")
    assert_same_values(read_by_peer(tmp_path / "theirs")[0], ours)
    mx_tensor.export(ours, tmp_path / "ours")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("theirs", "ours"))
    assert before.keys() == after.keys()
    for name, t in before.items():
        assert t.dtype == after[name].dtype and torch.equal(t.view(torch.uint8), after[name].view(torch.uint8)), name


def test_the_config_has_what_vllm_asks_for(tmp_path):
    """By vLLM 0.35: these five arguments pick an MX scheme, any unknown one is an error, and a head needs its name."""
    model = tiny("Llama", tie_word_embeddings=False)
    quantize_(
        model, CONFIGS["MXFP6A8"], lambda module, name: isinstance(module, torch.nn.Linear) and ".1.mlp" not in name
    )
    mx_tensor.export(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    QuantizationConfig.model_validate(config)
    assert_expected_inline(
        json.dumps(config),
        """{"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized", "quantization_status": "compressed", "config_groups": {"group_0": {"targets": ["Linear", "lm_head"], "weights": {"type": "float", "strategy": "group", "group_size": 32, "symmetric": true, "scale_dtype": "torch.uint8", "num_bits": 6, "dynamic": false}, "input_activations": {"type": "float", "strategy": "group", "group_size": 32, "symmetric": true, "scale_dtype": "torch.uint8", "num_bits": 8, "dynamic": true}, "output_activations": null, "format": "mxfp6-pack-quantized"}}, "ignore": ["model.embed_tokens", "model.layers.1.mlp.down_proj", "model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"], "kv_cache_scheme": null}""",
    )


@pytest.mark.filterwarnings("ignore:the experts stay dense")
@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe", "GptOss"])
def test_every_dense_matrix_is_ignored_and_no_other(family, tmp_path):
    model, dense = tiny(family) if family == "Llama" else tiny_moe(family, torch.bfloat16), tmp_path / "dense"
    model.save_pretrained(dense)
    tensors = {name: t.clone() for name, t in load_file(dense / "model.safetensors").items()}
    extras = {f"{name}.weight": torch.ones(2, 32) for name in ("mtp.fc", "re:.*", "Linear")}
    save_file(tensors | extras, dense / "model.safetensors")
    skip = [] if family == "Llama" else ["*.experts"]
    options = ["--weight=mxfp4", "--layout=compressed-tensors", *(f"--skip={pattern}" for pattern in skip)]
    main(["quantize", str(dense), str(tmp_path / "command"), *options])
    quantize_(model, dict.fromkeys(skip) | {"*": FP4})
    mx_tensor.export(model, tmp_path / "export")
    for out in (tmp_path / "command", tmp_path / "export"):
        config = QuantizationConfig.model_validate(json.loads((out / "config.json").read_text())["quantization_config"])
        matrices = {name: t for name, t in load_file(out / "model.safetensors").items() if t.ndim > 1}
        assert ("mtp.fc.weight" in matrices) == (out.name == "command") and "lm_head" in config.ignore
        for name, t in matrices.items():
            is_ignored = peer.utils.is_match(name.rpartition(".")[0], torch.nn.Linear(1, 1), config.ignore)
            assert is_ignored == t.is_floating_point(), name
        assert_same(mx_tensor.from_pretrained(out), model)
        if family == "Llama":
            assert_same_values(read_by_peer(out)[0], model)


@pytest.mark.parametrize("config", [FP4, FP8], ids=["mxfp4", "mxfp8"])
def test_an_export_whose_config_was_saved_over_is_refused(config, tmp_path):
    quantize_(model := tiny("Llama"), config)
    mx_tensor.export(model, tmp_path)
    tiny("Llama").config.save_pretrained(tmp_path)
    for load in (mx_tensor.from_pretrained, lambda folder: mx_tensor.load(model, folder)):
        with pytest.raises(ValueError, match="has no quantization_config"):
            load(tmp_path)


def test_what_the_layout_cannot_express_is_refused_before_anything_is_written(tmp_path):
    messages = []
    for model, config in (
        (tiny("Llama"), {"*.1.mlp.up_proj": MXInferenceConfig(weight="mxfp6_e3m2"), "*": FP4}),
        (tiny("Llama"), MXInferenceConfig(activation="mxint8")),
        (tiny("Llama"), MXInferenceConfig(block_size=64)),
        (tiny("Llama", intermediate_size=100), FP4),
        (tiny("Llama"), {"lm_head": FP4}),
        (tiny("GPT2"), FP4),
        (tiny("GPT2"), {"*": None}),
    ):
        quantize_(model, config)
        with pytest.raises(ValueError) as error:
            mx_tensor.export(model, tmp_path / "out")
        messages.append(str(error.value))
    assert not any(tmp_path.iterdir())
    assert_expected_inline(
        "\n".join(messages),
        """\
compressed-tensors cannot hold model.layers.1.mlp.up_proj: it has no mxfp6_e3m2, only mxfp4, mxfp6_e2m3, mxfp8_e4m3, nvfp4. Leave it dense, or use the layout mx_tensor
compressed-tensors cannot hold model.layers.0.self_attn.q_proj: it has no mxint8, only mxfp4, mxfp6_e2m3, mxfp8_e4m3, nvfp4. Leave it dense, or use the layout mx_tensor
compressed-tensors cannot hold model.layers.0.self_attn.q_proj: it has only blocks of 32 along the input features. Leave it dense, or use the layout mx_tensor
compressed-tensors cannot hold model.layers.0.mlp.down_proj: its 100 input features are not a multiple of 32. Leave it dense, or use the layout mx_tensor
compressed-tensors cannot hold model.embed_tokens: it has only the weights of nn.Linear. Leave it dense, or use the layout mx_tensor
compressed-tensors cannot hold transformer.h.0.attn.c_attn: it has only the weights of nn.Linear. Leave it dense, or use the layout mx_tensor
this model has no packed weights; call quantize_ first""",
    )


def test_what_other_readers_would_change_gets_a_warning(tmp_path):
    odd = MXInferenceConfig(weight="mxfp6", activation="mxfp4", rounding="floor")
    quantize_(model := tiny("Llama"), {"*.v_proj": odd, "*": FP4})
    with pytest.warns(UserWarning) as caught:
        mx_tensor.export(model, tmp_path)
    assert_expected_inline(
        "\n".join(str(warning.message) for warning in caught),
        """\
vLLM fuses model.layers.0.self_attn.q_proj with k_proj and v_proj (one of 2 such groups), and needs one config for them all
vLLM serves mxfp6 weights only with mxfp8 activations, or with none
compressed-tensors does not record how activations are rounded, so each reader will use its default""",
    )


def test_checkpoints_that_are_damaged_or_not_mx(tmp_path):
    quantize_(model := tiny("Llama"), CONFIGS["MXFP4"])
    layer, messages = "model.layers.0.mlp.up_proj", []
    for change in (
        lambda tensors, config, group: tensors.pop(f"{layer}.weight_scale"),
        lambda tensors, config, group: tensors.pop(f"{layer}.weight_packed"),
        lambda tensors, config, group: tensors.update({f"{layer}.weight_scale": torch.zeros(96, 1).byte()}),
        lambda tensors, config, group: group["weights"].update(group_size=16),
        lambda tensors, config, group: group["input_activations"].update(scale_dtype=None),
        lambda tensors, config, group: config.update(transform_config={"config_groups": {"u": {}}}),
        lambda tensors, config, group: config.update(config_groups=[]),
        lambda tensors, config, group: config.update(sparsity_config={"format": "sparse-24-bitmask"}),
        lambda tensors, config, group: tensors.update({f"{layer}.weight_packed": torch.zeros(2, 96, 32).byte()}),
    ):
        mx_tensor.export(model, tmp_path)
        tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
        fields = json.loads((tmp_path / "config.json").read_text())
        change(tensors, fields["quantization_config"], fields["quantization_config"]["config_groups"]["group_0"])
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(fields))
        with pytest.raises(ValueError) as error:
            mx_tensor.from_pretrained(tmp_path)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
model.layers.0.mlp.up_proj.weight_scale is missing from the checkpoint; fetch or save it again
model.layers.0.mlp.up_proj.weight_scale has no MX elements beside it; fetch the checkpoint again
model.layers.0.mlp.up_proj.weight_scale, U8 (96, 1), does not fit model.layers.0.mlp.up_proj.weight_packed, U8 (96, 32), in any packed format of the config; fetch the checkpoint again
mx_tensor has no format for the scheme of model.layers.0.mlp.down_proj, model.layers.0.mlp.gate_proj, model.layers.0.mlp.up_proj and 11 more: its weights have the group_size 16, where mxfp4 has 32; load this checkpoint with transformers
mx_tensor has no format for the scheme of model.layers.0.mlp.down_proj, model.layers.0.mlp.gate_proj, model.layers.0.mlp.up_proj and 11 more: its input_activations have the scale_dtype None, where mxfp4 has 'torch.uint8'; load this checkpoint with transformers
the transform_config in config.json is damaged; fetch the checkpoint again
the config_groups in config.json are damaged; fetch the checkpoint again
this checkpoint has a sparsity_config, which mx_tensor cannot apply; load this checkpoint with transformers
model.layers.0.mlp.up_proj.weight_packed is a stack, and mx_tensor reads this layout only with a Linear for each expert""",
    )
