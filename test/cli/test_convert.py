"""mx-tensor convert, and the commands on NVFP4."""

import json

import pytest
import torch
from expecttest import assert_expected_inline
from other_layouts import nvfp4_parts, write
from peer_compressed_tensors import assert_same_bytes, read_by_peer, tensors_in, write_by_peer
from safetensors.torch import save_file
from tiny_experts import tiny_moe
from tiny_models import assert_same, edit_config, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, quantize_
from mx_tensor.checkpoint.reading import Checkpoint
from mx_tensor.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:transformers' own loader")
FP4 = MXInferenceConfig(weight="mxfp4")


def run(*arguments):
    main([str(argument) for argument in arguments])


def model_of(family):
    return tiny(family) if family in ("Llama", "GPT2", "NomicBert", "ViT") else tiny_moe(family, torch.bfloat16)


@pytest.mark.parametrize(("family", "preset"), [("Llama", "MXFP8"), ("Mixtral", "NVFP4"), ("Qwen3Moe", "MXFP4A16")])
def test_to_our_layout_and_back_gives_the_same_bytes(family, preset, tmp_path, capsys):
    write_by_peer(model_of(family), theirs := tmp_path / "theirs", {preset: ["Linear"]})
    (theirs / "tokenizer.json").write_text("{}")
    run("convert", theirs, ours := tmp_path / "ours", "--layout", "mx_tensor")
    assert "weights from compressed-tensors to mx_tensor" in capsys.readouterr().out
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(ours), mx_tensor.from_pretrained(theirs))
    run("convert", ours, back := tmp_path / "back", "--layout", "compressed-tensors")
    assert_same_bytes(tensors_in(back), tensors_in(theirs))
    assert_same(mx_tensor.from_pretrained(back), mx_tensor.from_pretrained(theirs))
    assert (back / "tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize(("family", "layout"), [("GptOss", "gpt-oss"), ("ViT", "compressed-tensors")])
def test_it_gives_what_export_gives(family, layout, tmp_path):
    quantize_(model := model_of(family), {"*.1.mlp.experts": FP4} if family == "GptOss" else FP4)
    mx_tensor.export(model, want := tmp_path / "want", layout)
    run("convert", want, ours := tmp_path / "ours")
    assert_same(mx_tensor.from_pretrained(ours), model)
    run("convert", ours, back := tmp_path / "back", "--layout", layout)
    assert_same_bytes(tensors_in(back), tensors_in(want))
    assert Checkpoint(back).config == Checkpoint(want).config


def test_from_a_layout_that_is_only_read(tmp_path):
    """DeepSeek's fp8 with a head for drafting tokens, which the model does not have."""
    model_of("Llama").save_pretrained(source := tmp_path / "fp8")
    tensors, values = tensors_in(source) | {"mtp.fc_proj.weight": torch.randn(32, 64)}, {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = codes = (100 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"], values[name] = torch.full((1, 1), 0.25), codes.bfloat16() / 4
    save_file(tensors, source / "model.safetensors")
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    edit_config(source, quantization_config=config)
    run("convert", source, tmp_path / "out", "--layout", "compressed-tensors")
    out = Checkpoint(tmp_path / "out")
    assert out.packed.keys() == values.keys() and all(torch.equal(out.read(name), values[name]) for name in values)


@pytest.mark.parametrize("layout", ["mx_tensor", "compressed-tensors"])
def test_from_modelopts_nvfp4(layout, tmp_path):
    def quantize(name, weight):
        data, scale, t, values = nvfp4_parts(weight.shape)
        of_input = {name.replace("weight", "input_scale"): torch.tensor(0.125)}
        return {name: data, f"{name}_scale": scale, f"{name}_scale_2": t} | of_input, values

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    values = write(model_of("Mixtral"), source := tmp_path / "modelopt", quantize, config)
    run("convert", source, tmp_path / "out", "--layout", layout)
    out, before = Checkpoint(tmp_path / "out"), tensors_in(source)
    assert out.packed.keys() == values.keys()
    for name, want in values.items():
        got = out.read(name)
        assert torch.equal(got.qdata, before[name]) and torch.equal(got.scale.float(), before[f"{name}_scale"].float())
        # compressed-tensors holds the reciprocal of a tensor scale.
        tolerance = 0 if layout == "mx_tensor" else 5 * 2.0**-24
        torch.testing.assert_close(got.dequantize(torch.float32), want.float(), rtol=tolerance, atol=0)
    scales = {t.item() for name, t in tensors_in(out.path).items() if name.endswith(("input_global_scale", "on_scale"))}
    assert scales == {0.125 if layout == "mx_tensor" else 8.0}


def test_it_refuses_and_warns_before_it_reads_a_weight(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, family, config in (
        ("e5m2", "Llama", MXInferenceConfig(weight="mxfp8_e5m2")),
        ("per-token", "Llama", MXInferenceConfig(weight="nvfp4", activation="nvfp4")),
        ("conv1d", "GPT2", FP4),
        ("joined", "NomicBert", FP4),
        ("stacks", "GptOss", FP4),
        ("nvfp4-stacks", "GptOss", {"*.experts": MXInferenceConfig(weight="nvfp4")}),
        ("rows", "Llama", MXInferenceConfig(weight="nvfp4")),
    ):
        quantize_(model := model_of(family), config)
        if name == "rows":
            model.model.layers[1].mlp.down_proj.weight._parts.tensor_scale[5] *= 2
        model.save_pretrained(name)
    model_of("Llama").save_pretrained("dense")
    write_by_peer(model_of("Llama"), tmp_path / "apart", {"NVFP4A16": ["Linear"]}, shared=False)
    mx_tensor.save(model, "file.safetensors")

    def read(*_):
        raise OSError("a weight was read")

    monkeypatch.setattr(Checkpoint, "read", read)
    before, messages = sorted(tmp_path.rglob("*")), []
    for command in (
        *(f"{name} out --layout compressed-tensors" for name in ("e5m2", "per-token", "conv1d", "joined", "stacks")),
        *(f"{name} out --layout compressed-tensors" for name in ("rows", "dense", "file.safetensors", "apart")),
        *(f"{name} out --layout gpt-oss" for name in ("e5m2", "stacks", "nvfp4-stacks")),
        "e5m2 e5m2 --overwrite",
        "e5m2 dense",
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit) as error:
            run("convert", *command.split())
        messages.append(capsys.readouterr().err + error.value.code)
    assert sorted(tmp_path.rglob("*")) == before
    assert_expected_inline(
        "\n".join(messages),
        """\
mx-tensor: error: compressed-tensors cannot hold model.layers.0.self_attn.q_proj: it has no mxfp8_e5m2, only mxfp4, mxfp6_e2m3, mxfp8_e4m3, nvfp4. Leave it dense, or use the layout mx_tensor
mx-tensor: error: compressed-tensors cannot hold model.layers.0.self_attn.q_proj: it has nvfp4 activations only with a calibrated input_global_scale, and here each token has its own. Quantize the weights alone, or use the layout mx_tensor
mx-tensor: error: compressed-tensors cannot hold transformer.h.0.attn.c_attn: it has only the weights of nn.Linear. Leave it dense, or use the layout mx_tensor
mx-tensor: error: compressed-tensors cannot hold nomic_bert.layers.0.self_attn.q_proj.weight, nomic_bert.layers.1.self_attn.q_proj.weight: this model's checkpoints join or reshape them. Leave them dense, or use the layout mx_tensor
mx-tensor: error: compressed-tensors cannot hold model.layers.0.mlp.experts.down_proj, model.layers.0.mlp.experts.gate_up_proj, model.layers.1.mlp.experts.down_proj and 1 more: it has a Linear for each expert, and this model's checkpoints have only stacks. Use the layout mx_tensor or gpt-oss, or leave them dense: map the pattern '*.experts' to None, or give it to --skip
mx-tensor: error: compressed-tensors cannot hold model.layers.1.mlp.down_proj: it has one tensor scale for a matrix, and the rows of this one differ in theirs. Leave it dense, or use the layout mx_tensor
mx-tensor: error: dense has no packed weights; to make some, use quantize
mx-tensor: error: file.safetensors is a file; give the model's folder
mx-tensor: warning: vLLM WILL COMPUTE WRONG RESULTS from this checkpoint: it fuses model.layers.0.mlp.gate_proj with up_proj (one of 4 such groups) under one tensor scale, and theirs differ. Quantize the original weights in one call, which gives them the same
mx-tensor: error: a weight was read
mx-tensor: error: the gpt-oss layout holds only gpt-oss models, not llama; use the layout mx_tensor
mx-tensor: error: the gpt-oss layout cannot hold model.layers.0.self_attn.q_proj.weight: it packs nothing but experts. Quantize just the experts (the pattern "*.experts"), to mxfp4 in blocks of 32, or use the layout mx_tensor
mx-tensor: error: the gpt-oss layout cannot hold model.layers.0.mlp.experts.gate_up_proj: it has no nvfp4, only mxfp4. Quantize just the experts (the pattern "*.experts"), to mxfp4 in blocks of 32, or use the layout mx_tensor
mx-tensor: error: e5m2 holds the source, which would be lost; give another folder
mx-tensor: error: dense is not empty; give another folder, or --overwrite""",
    )


@pytest.mark.parametrize(
    ("family", "activation"), [("Llama", "nvfp4"), ("Mixtral", None), ("Qwen2Moe", None), ("GptOss", "nvfp4")]
)
def test_quantize_gives_nvfp4_the_tensor_scales_that_the_loaded_model_gets(family, activation, tmp_path):
    model, config = model_of(family), MXInferenceConfig(weight="nvfp4", activation=activation)
    with torch.no_grad():
        for p in model.parameters():
            p *= 0.5 + torch.rand(len(p), *[1] * (p.ndim - 1))
    model.save_pretrained(tmp_path / "dense", max_shard_size="20KB")
    options = ["--weight=nvfp4", "--skip=*.1.self_attn.k_proj", *([f"--activation={activation}"] if activation else [])]
    run("quantize", tmp_path / "dense", tmp_path / "packed", *options)
    quantize_(model, {"*.1.self_attn.k_proj": None, "*": config})
    assert_same(got := mx_tensor.from_pretrained(tmp_path / "packed"), model)
    for name, p in model.named_parameters():
        if isinstance(p, MXTensor):
            assert torch.equal(got.get_parameter(name).tensor_scale, p.tensor_scale), name


def test_dequantize_and_eval_take_nvfp4(tmp_path, capsys):
    (tokenizer := transformers.ByT5Tokenizer()).save_pretrained(packed := tmp_path / "packed")
    write_by_peer(tiny("Llama", vocab_size=len(tokenizer)), packed, {"NVFP4A16": ["Linear"]})
    run("dequantize", packed, plain := tmp_path / "plain")
    assert_same_bytes(tensors_in(plain), read_by_peer(packed))
    assert "quantization_config" not in json.loads((plain / "config.json").read_text())
    (text := tmp_path / "text.txt").write_text("Many hands make light work. " * 4)
    capsys.readouterr()
    run("eval", packed, "--text", text, "--reference", plain, "--windows=1", "--window-length=64", "--device=cpu")
    # They differ only in that the reference was rounded to bfloat16.
    assert abs(float(capsys.readouterr().out.split("KL ")[1].split()[0])) < 1e-5


def test_what_quantize_cannot_do_with_nvfp4(tmp_path):
    model_of("Llama").save_pretrained(tmp_path / "dense")
    messages = []
    for options in ("--rounding=floor", "--activation=nvfp4 --layout=compressed-tensors"):
        with pytest.raises(SystemExit) as error:
            run("quantize", tmp_path / "dense", tmp_path / "out", "--weight=nvfp4", *options.split())
        messages.append(error.value.code)
    assert not (tmp_path / "out").exists()
    assert_expected_inline(
        "\n".join(messages),
        """\
mx-tensor: error: the rounding floor picks a power of two, and the scales of nvfp4 are always the nearest e4m3; leave rounding out
mx-tensor: error: compressed-tensors cannot hold model.layers.0.self_attn.q_proj: it has nvfp4 activations only with a calibrated input_global_scale, and here each token has its own. Quantize the weights alone, or use the layout mx_tensor""",
    )
