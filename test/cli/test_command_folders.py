"""What the command reads from a folder, carries over, and leaves alone."""

import io
import json
import logging
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file, save_file
from tiny_experts import tiny_moe
from tiny_models import assert_same, edit_config, tiny

import mx_tensor
from mx_tensor.cli import commands


def quantize(source, out, *options):
    commands.main(["quantize", str(source), str(out), "--weight", "mxfp4", *options])


def fill(folder, files):
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def change(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(Path(folder, "model.safetensors")).items()}
    config = json.loads(Path(folder, "config.json").read_text())
    edit(tensors, config)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config))


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_no_spelling_of_a_path_loses_the_source(tmp_path):
    tiny("Llama").save_pretrained("m")
    fill("m", {"2_Dense/config.json": b"{}", "2_Dense/model.safetensors": b"its own"})
    quantize("m", "packed")
    Path("link").symlink_to("m")
    for name, to in {"near": "m", "far": "near"}.items():
        Path(name).mkdir()
        for file in Path(to).iterdir():
            Path(name, file.name).symlink_to(Path("..", file))
    Path("shares").mkdir()
    Path("shares/2_Dense").symlink_to("../m/2_Dense")
    before = contents(tmp_path)
    spellings = ("~/m", tmp_path / "m", "m/.", "link", "lost/../m", "~/m/2_Dense/..", "m/2_Dense", "shares")
    for command in (
        *(["quantize", source, out, "--weight=mxfp4"] for source in ("~/m", "link") for out in spellings),
        ["quantize", "far", "near", "--weight=mxfp4"],
        ["dequantize", "~/packed", "~/packed"],
        ["dequantize", "~/packed/model.safetensors", "lost/../packed"],
    ):
        for options, message in (([], "is not empty"), (["--overwrite"], "holds the source")):
            with pytest.raises(SystemExit, match=message):
                commands.main([*map(str, command), *options])
    assert contents(tmp_path) == before and not Path("lost").exists()


def test_the_result_may_lie_below_or_above_the_source():
    tiny("Llama").save_pretrained(source := Path("top/m"))
    before = contents(source)
    for out in ("top/m/a", "top/m/b", "top/m/b", "top"):
        quantize(source, out, "--overwrite")
    assert contents(source / "b").keys() == before.keys() and before.items() <= contents(source).items()
    assert {file.name for file in Path("top").iterdir()} == {*before, "m"}
    fill(source, {"m/generation_config.json": b"would land on the source's"})
    with pytest.raises(SystemExit, match="holds the source"):
        quantize(source, "top", "--overwrite")


def test_all_but_the_weights_is_carried_over_and_nothing_is_run(capsys):
    tiny("Llama").save_pretrained("m")
    change("m", lambda _, config: config.update(auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"}))
    names = [
        "README.md",
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "3_Dense/pytorch_model.bin",
        "sparse_linear.pt",
    ]
    kept = dict.fromkeys(names, b"{}") | {"own.py": b"open('ran', 'w')", "2_Dense/model.safetensors": bytes(10**5)}
    left = [".git/config", ".env", "__pycache__/own.pyc", "2_Dense/pytorch_model.bin", "onnx/model.onnx", "m.gguf"]
    left += ["pytorch_model.bin", "pytorch_model.bin.index.json", "model.fp16.safetensors", "tf_model.h5"]
    copies = {"step-5/config.json": Path("m/config.json").read_bytes(), "llama.pth": bytes(10**5)}
    fill("m", kept | dict.fromkeys(left, b"") | copies)
    Path("m/1_Pooling/loop").symlink_to(".")
    Path("m/broken").symlink_to("nothing")
    capsys.readouterr()
    quantize("m", "packed")
    assert_expected_inline(
        capsys.readouterr().err,
        """\
mx-tensor: warning: left out 1_Pooling/loop, broken, llama.pth and 1 more, as a second copy of the model or a broken link; copy to packed any that is needed
""",
    )
    commands.main(["dequantize", "packed", "plain"])
    for found in map(contents, map(Path, ("packed", "plain"))):
        assert json.loads(found.pop("config.json"))["auto_map"]["AutoModel"] == "own.Model"
        assert {name: data for name, data in found.items() if not name.startswith(("model", "generation"))} == kept
        assert "model.fp16.safetensors" not in found
    assert not Path("ran").exists()


def test_a_sentence_transformer_keeps_its_modules():
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
    from tiny_models import transformers

    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"])}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=7, **sizes)).save_pretrained("bert")
    transformers.BertTokenizer(vocabulary).save_pretrained("bert")
    model = library.SentenceTransformer(modules=[Transformer("bert"), Pooling(64, "cls"), Dense(64, 8)], device="cpu")
    model.save("m", create_model_card=False)
    quantize("m", "packed")
    mx_tensor.quantize_(model[0], mx_tensor.MXInferenceConfig(weight="mxfp4"))
    loaded = library.SentenceTransformer("packed", device="cpu", local_files_only=True)
    torch.testing.assert_close(*(each.encode(["a b"], convert_to_tensor=True) for each in (loaded, model)))


def test_a_tensor_that_is_missing_or_misshapen_is_named():
    def without(name):
        return lambda tensors, _: tensors.pop(name)

    def cut(name):
        return lambda tensors, _: tensors.update({name: tensors[name][1:].clone()})

    expert, qkv = "model.layers.1.block_sparse_moe.experts.2.w3.weight", "nomic_bert.encoder.layers.1.attn.Wqkv.weight"
    llama, mixtral, nomic, messages = tiny("Llama"), tiny_moe("Mixtral"), tiny("NomicBert"), []
    for model, damage in (
        (llama, without("model.norm.weight")),
        (llama, without("model.layers.0.mlp.up_proj.weight")),
        (llama, without("model.embed_tokens.weight")),
        (llama, cut("model.norm.weight")),
        (llama, lambda _, config: config.update(tie_word_embeddings=False)),
        (mixtral, without(expert)),
        (mixtral, cut(expert)),
        (mixtral, lambda tensors, _: tensors.update({expert.replace(".2.", ".4."): tensors[expert].clone()})),
        (nomic, without(qkv)),
        (nomic, cut(qkv)),
    ):
        model.save_pretrained("m")
        change("m", damage)
        with pytest.raises(SystemExit) as error:
            quantize("m", "out", "--skip", "*.experts" if model is mixtral else "*.down_proj")
        messages.append(str(error.value).removeprefix("mx-tensor: error: ").partition(";")[0])
    assert not Path("out").exists()
    assert_expected_inline(
        "\n".join(messages),
        """\
m lacks model.norm.weight, which LlamaForCausalLM needs
m lacks model.layers.0.mlp.up_proj.weight, which LlamaForCausalLM needs
m lacks model.embed_tokens.weight, which LlamaForCausalLM needs
model.norm.weight has shape (63,), but config.json gives (64,)
m lacks lm_head.weight, which LlamaForCausalLM needs
m lacks some of the experts, model.layers.1.block_sparse_moe.experts.2.w3.weight, which MixtralForCausalLM needs
model.layers.1.block_sparse_moe.experts.2.w3.weight has shape (95, 64), but config.json gives (96, 64)
config.json has no room for model.layers.1.block_sparse_moe.experts.4.w3.weight
m lacks nomic_bert.encoder.layers.1.attn.Wqkv.weight, which NomicBertForMaskedLM needs
nomic_bert.encoder.layers.1.attn.Wqkv.weight has shape (191, 64), but config.json gives (192, 64)""",
    )


def test_a_head_is_kept_though_the_config_names_no_class():
    (model := tiny("Llama", tie_word_embeddings=False)).save_pretrained("m")
    change("m", lambda _, config: config.pop("architectures"))
    quantize("m", "out")
    mx_tensor.quantize_(model, mx_tensor.MXInferenceConfig(weight="mxfp4"))
    assert_same(mx_tensor.from_pretrained("out"), model)


def test_names_stay_text_in_all_that_is_printed(capsys, monkeypatch):
    tiny("Llama").save_pretrained("m")
    change("m", lambda tensors, _: tensors.update({"é\x1b]0;title\x07": torch.ones(1)}))
    fill(out := "é\x1b[2J", {"\x9b2J.json": b""})
    capsys.readouterr()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    quantize("m", out, "--overwrite")
    commands.main(["inspect", out])
    with pytest.raises(SystemExit, match=r"é\\x1b\[2J is not empty"):
        quantize("m", out)
    with pytest.raises(SystemExit):
        commands.main(["info", out])

    (logger := logging.Logger("another library")).addHandler(logging.StreamHandler())
    monkeypatch.setattr(commands, "describe_machine", lambda _: logger.warning("\x1b[1mUnused\x1b[0m %s", out) or "")
    commands.main(["info"])
    said = printed.getvalue().decode() + capsys.readouterr().err
    assert said.replace("\n", "").isprintable()
    assert all(name in said for name in (r"\xe9\x1b]0;title\x07", r"\x9b2J.json", r"Unused é\x1b[2J"))


def test_a_folder_that_cannot_be_read_gets_the_cure():
    fill("adapter", {"adapter_config.json": b"{}", "adapter_model.safetensors": b""})
    fill("pickled", {"pytorch_model.bin": b""})
    fill("unet", {"diffusion_pytorch_model.safetensors": b""})
    for folder, fields in {
        "text": {"quantization_config": "mx_tensor"},
        "named": {"transformers_weights": "a"},
    }.items():
        tiny("Llama").save_pretrained(folder)
        edit_config(Path(folder), **fields)
    cures = {"adapter": "give its base model", "pickled": "call its save_pretrained", "unet": "such as unet/diffusion"}
    for folder, cure in (cures | {"text": "must be an object", "named": "has transformers read 'a'"}).items():
        with pytest.raises(SystemExit, match=cure):
            quantize(folder, "out")


def test_dequantize_names_a_module_that_stays_packed(capsys):
    tiny("Llama").save_pretrained("m")
    quantize("m", "packed")
    fill("packed", {"2_Dense/config.json": b"{}"})
    save_file({"weight": mx_tensor.to_mx(torch.ones(2, 32), "mxfp4")}, "packed/2_Dense/model.safetensors")
    commands.main(["dequantize", "packed", "plain"])
    assert "copied 2_Dense/model.safetensors still packed" in capsys.readouterr().err
