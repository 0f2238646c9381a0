"""mx-tensor quantize, dequantize and inspect."""

import json
import re

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file, save_file
from tiny_models import assert_same, tiny

import mx_tensor
from mx_tensor import MXInferenceConfig, dequantize_, quantize_
from mx_tensor.cli import main


def run(*arguments):
    main([str(argument) for argument in arguments])


@pytest.mark.parametrize(
    ("family", "layout"),
    [("Llama", "compressed-tensors"), ("ViT", "compressed-tensors"), ("GPT2", "mx_tensor"), ("ViT", "mx_tensor")],
)
def test_it_gives_what_quantize_gives_and_back(family, layout, tmp_path):
    model, (dense, packed, plain) = tiny(family), (tmp_path / name for name in ("dense", "packed", "plain"))
    model.save_pretrained(dense, max_shard_size="20KB")
    extras = {"tokenizer.json": '{"é": 1}', "chat_template.jinja": "{{ x }}", "LICENSE": "MIT", "code.py": "1 / 0"}
    for name, text in extras.items():
        (dense / name).write_text(text, encoding="utf-8")
    run(
        "quantize", dense, packed, "--weight", "MXFP4", "--activation", "mxfp8", "--skip", "*.1.mlp", "--layout", layout
    )
    quantize_(model, {"*.1.mlp": None, "*": MXInferenceConfig(weight="mxfp4", activation="mxfp8")})
    assert_same(mx_tensor.from_pretrained(packed), model)

    run("dequantize", packed, plain)
    dequantize_(model)
    assert_same(type(model).from_pretrained(plain), model)
    for folder in (packed, plain):
        assert {name: (folder / name).read_text(encoding="utf-8") for name in extras} == extras
        assert (folder / "generation_config.json").exists() == (family != "ViT")
        assert len(list(folder.glob("*.safetensors"))) > 1


def test_inspect_and_dequantize_take_a_file_from_save(tmp_path, capsys):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 2) for name in ("a", "b", "clear\x1b[2J")})
    model.b.weight = model.a.weight
    quantize_(model, {"a": MXInferenceConfig(weight="mxfp6", activation="mxfp8", block_size=16)})
    mx_tensor.save(model, file := tmp_path / "weights.safetensors")
    run("inspect", file)
    assert_expected_inline(
        capsys.readouterr().out.replace(f"{file.stat().st_size:,}", "N"),
        """\
tensor                 shape  stored as                 activations
a.bias                 2      F32
a.weight               2x64   mxfp6_e2m3, blocks of 16  mxfp8_e4m3
b.bias                 2      F32
'clear\\x1b[2J.bias'    2      F32
'clear\\x1b[2J.weight'  2x64   F32
b.weight                      tied                      to a.weight
Layout: mx_tensor. 1 of 5 tensors are packed, 49% of the values. N bytes in 1 file.
""",
    )
    run("dequantize", file, tmp_path / "plain")
    plain = load_file(tmp_path / "plain" / "model.safetensors")
    assert plain.keys() == model.state_dict().keys()
    assert all(torch.equal(plain[name], t) for name, t in model.state_dict().items())


def test_overwriting_replaces_the_checkpoint_and_nothing_else(tmp_path):
    tiny("Llama").save_pretrained(tmp_path / "dense")
    tiny("GPT2").save_pretrained(out := tmp_path / "out", max_shard_size="20KB")
    (out / "notes.md").write_text("mine")
    run("quantize", tmp_path / "dense", out, "--weight", "mxfp6", "--overwrite")
    assert {file.name for file in out.iterdir()} == {
        "notes.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert mx_tensor.from_pretrained(out).model.layers[0].mlp.up_proj.weight.format == "mxfp6_e2m3"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_editors_save_it(encoding, tmp_path):
    (model := tiny("Llama")).save_pretrained(tmp_path / "dense")
    config = tmp_path / "dense" / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    run("quantize", tmp_path / "dense", tmp_path / "out", "--weight", "mxfp8")
    quantize_(model, MXInferenceConfig())
    assert_same(mx_tensor.from_pretrained(tmp_path / "out"), model)


def test_bad_input_ends_in_one_line_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("dense", "nan", "cut", "broken"):
        tiny("Llama").save_pretrained(name)
    tiny("GPT2").save_pretrained("gpt2")
    tensors = {name: t.clone() for name, t in load_file("dense/model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, "nan/model.safetensors")
    (tmp_path / "cut/model.safetensors").write_bytes((tmp_path / "dense/model.safetensors").read_bytes()[:9000])
    (tmp_path / "broken/config.json").write_text(json.dumps([]))
    (tmp_path / "links").mkdir()
    for file in (tmp_path / "dense").iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    run("quantize", "dense", "packed", "--weight", "mxfp4")
    before, messages = sorted(tmp_path.rglob("*")), []
    for command in (
        "quantize dense out",
        "quantize dense out --weight fp5",
        "quantize dense packed --weight mxfp4",
        "quantize dense dense --weight mxfp4 --overwrite",
        "quantize links dense --weight mxfp4 --overwrite",
        "quantize dense/model.safetensors out --weight mxfp4",
        "quantize dense dense/config.json --weight mxfp4",
        "quantize packed out --weight mxfp4",
        "quantize nan out --weight mxfp4",
        "quantize nan packed --weight mxfp4 --overwrite",
        "quantize cut out --weight mxfp4",
        "quantize broken out --weight mxfp4",
        "quantize gpt2 out --weight mxfp4 --layout compressed-tensors",
        "quantize dense out --weight mxfp4 --skip *",
        "dequantize dense out",
        "inspect missing.safetensors",
        "inspect ./no/such/folder",
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit) as error:
            run(*command.split())
        assert error.value.code
        message = error.value.code if isinstance(error.value.code, str) else capsys.readouterr().err.strip()
        # What other libraries say varies with their versions.
        messages.append(re.sub(r"(safetensors \().*(\);)|(Hub: ).*", r"\1\3...\2", message))
    assert sorted(tmp_path.rglob("*")) == before
    assert_expected_inline(
        "\n".join(messages),
        """\
mx-tensor quantize: error: give --weight, --size or --plan (see mx-tensor quantize --help)
mx-tensor: error: unknown MX format 'fp5'; use one of mxfp8_e4m3 (or mxfp8), mxfp8_e5m2, mxfp6_e2m3 (or mxfp6), mxfp6_e3m2, mxfp4, mxint8, nvfp4
mx-tensor: error: packed is not empty; give another folder, or --overwrite
mx-tensor: error: dense holds the source, which would be lost; give another folder
mx-tensor: error: dense holds the source, which would be lost; give another folder
mx-tensor: error: dense/model.safetensors is a file; give the model's folder
mx-tensor: error: dense/config.json is a file; give a folder's name
mx-tensor: error: packed is already quantized; start from the original, or dequantize it first
mx-tensor: error: model.layers.1.mlp.up_proj.weight holds NaN or Inf; leave it out with --skip
mx-tensor: error: model.layers.1.mlp.up_proj.weight holds NaN or Inf; leave it out with --skip
mx-tensor: error: cut/model.safetensors is cut short or is not safetensors (...); fetch or save it again
mx-tensor: error: broken/config.json must hold a JSON object, not a list
mx-tensor: error: compressed-tensors cannot hold transformer.h.0.attn.c_attn: it has only the weights of nn.Linear. Leave it dense, or use the layout mx_tensor
mx-tensor: error: no layer of dense is left to quantize
mx-tensor: error: dense has no packed weights
mx-tensor: error: there is no file missing.safetensors; a checkpoint is a safetensors file or a folder of them
mx-tensor: error: ./no/such/folder is not a folder, and could not be fetched from the Hub: ...""",
    )
