"""The command on diffusers' folders. What it writes is read by diffusers, and compared with quantize_'s result."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_diffusion import NVFP4, W4A8, assert_same, config_in, diffusers, image, packed_in, tiny, tiny_pipeline

from mx_tensor import dequantize_, from_pretrained, quantize_
from mx_tensor.cli import main

pytest.importorskip("transformers")
FILE = "diffusion_pytorch_model.safetensors"
AS_W4A8 = "--weight mxfp4 --activation mxfp8"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    main(command.split())


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("family", "saving"), [("UNet", {}), ("Flux", {"max_shard_size": "20KB"}), ("Flux", {"variant": "fp16"})]
)
def test_a_models_folder(family, saving, capsys):
    (model := tiny(family)).save_pretrained("m", **saving)
    Path("m/LICENSE").write_text("text")
    run("quantize m packed --weight nvfp4 --skip *.to_out")
    quantize_(model, {"*.to_out": None, "*": NVFP4})
    assert capsys.readouterr().out.startswith(f"Quantized {len(packed_in(model))} weights")
    assert_same(type(model).from_pretrained("packed", variant=saving.get("variant")), model)
    assert "LICENSE" in files_in("packed") and (len(files_in("packed")) > 3) == ("max_shard_size" in saving)
    run("inspect packed")
    assert f"Layout: mx_tensor. {len(packed_in(model))} of {len(model.state_dict())} tensors" in capsys.readouterr().out
    run("dequantize packed plain")
    dequantize_(model)
    assert_same(type(model).from_pretrained("plain", variant=saving.get("variant")), model)
    assert "quantization_config" not in config_in(Path("plain"))


def test_old_shards_do_not_outlive_an_overwrite():
    tiny("Flux").save_pretrained("out", max_shard_size="50KB")
    (model := tiny("Flux")).save_pretrained("m")
    run(f"quantize m out {AS_W4A8} --overwrite")
    quantize_(model, W4A8)
    assert files_in("out") == {"config.json", FILE}
    assert_same(type(model).from_pretrained("out"), model)


def test_a_pipelines_folder(capsys):
    (want := tiny_pipeline()).save_pretrained("p")
    wanted = files_in("p")
    shutil.copyfile(f"p/transformer/{FILE}", "p/flux1-dev.safetensors")
    want.transformer.save_pretrained("p/transformer", variant="fp16")
    run(f"quantize p packed {AS_W4A8} --skip text_encoder --skip transformer.proj_out")
    said = capsys.readouterr()
    assert files_in("packed") == wanted and "warning" not in said.err
    stored = sum(t.nbytes for file in Path("packed").rglob("*.safetensors") for t in raw(file))
    assert f"holds {stored:,} bytes" in said.out
    quantize_(want.transformer, {"proj_out": None, "*": W4A8})
    quantize_(want.text_encoder_2, W4A8)
    models = ("transformer", "text_encoder", "text_encoder_2", "vae")
    loaded = diffusers.DiffusionPipeline.from_pretrained("packed")
    for name in models:
        assert_same(getattr(loaded, name), getattr(want, name))
    assert torch.equal(image(loaded), image(want))

    run("inspect packed")
    rows = [row.split() for row in capsys.readouterr().out.splitlines()]
    assert ["transformer.context_embedder.weight", "32x32", "mxfp4", "mxfp8_e4m3"] in rows
    assert ["vae.quant_conv.bias", "8", "F32"] in rows
    run("dequantize packed plain")
    plain = diffusers.DiffusionPipeline.from_pretrained("plain")
    for name in models:
        dequantize_(getattr(want, name))
        assert_same(getattr(plain, name), getattr(want, name))


def test_formats_by_component(capsys):
    tiny_pipeline().save_pretrained("p")
    run("quantize p out --weight text_encoder=dense --weight text_encoder_2=mxfp8 --weight vae=mxfp6 --weight mxfp4")
    assert "warning" not in capsys.readouterr().err
    found = {
        file.parent.name: config_in(file.parent).get("quantization_config", {}).get("weight_formats")
        for file in Path("out").glob("*/config.json")
    }
    assert found == {
        "text_encoder": None,
        "text_encoder_2": ["mxfp8_e4m3"],
        "vae": ["mxfp6_e2m3"],
        "transformer": ["mxfp4"],
    }
    with pytest.raises(SystemExit, match="no layer matches 'proj_out'"):
        run("quantize p other --weight proj_out=mxfp8")


def raw(file):
    with safe_open(file, "pt") as opened:
        return [opened.get_tensor(name) for name in list(opened.keys())]


def test_a_pipeline_on_the_hub_is_fetched_once_over(monkeypatch):
    import huggingface_hub

    (want := tiny_pipeline()).save_pretrained("hub", max_shard_size="100KB")
    wanted = files_in("hub")
    want.save_pretrained("hub", variant="fp16")
    Path("hub/flux1-dev.safetensors").touch()

    def download(name, allow_patterns=None, **_):
        for file in huggingface_hub.utils.filter_repo_objects(files_in("hub"), allow_patterns=allow_patterns):
            Path("cache", file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path("hub", file), Path("cache", file))
        return "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    run(f"quantize us/flux out {AS_W4A8}")
    assert files_in("cache") == wanted
    quantize_(want.transformer, W4A8)
    assert_same(diffusers.DiffusionPipeline.from_pretrained("out").transformer, want.transformer)


def test_what_is_refused():
    (model := tiny("Flux")).save_pretrained("m")
    model.save_pretrained("pickled", safe_serialization=False)
    state = load_file(f"m/{FILE}")
    weight = state.pop(name := "proj_out.weight")
    changes = {"lacking": {}, "misshapen": {name: weight[1:]}, "nan": {name: weight / 0}}
    for folder, change in (changes | {"float8": {name: weight.to(torch.float8_e4m3fn)}}).items():
        model.save_config(folder)
        save_file(state | change, f"{folder}/{FILE}")
    shutil.copytree("m", "custom")
    Path("custom/config.json").write_text(json.dumps(config_in(Path("m")) | {"_class_name": "MyFlux"}))
    for variant in ("fp16", "ema"):
        model.save_pretrained("variants", variant=variant)
    Path("notes.txt").write_text("Some words. " * 99)
    run(f"quantize m packed {AS_W4A8}")

    messages = []
    sources = ["pickled", "lacking", "misshapen", "nan", "float8", "custom", "variants", "packed"]
    for command in (
        *(f"quantize {source} out {AS_W4A8}" for source in sources),
        *(f"quantize m out {AS_W4A8} {more}" for more in ("--layout compressed-tensors", "--calibration notes.txt")),
        f"quantize m m {AS_W4A8} --overwrite",
        "dequantize m out",
        "convert packed out",
    ):
        with pytest.raises(SystemExit) as error:
            run(command)
        messages.append(str(error.value).removeprefix("mx-tensor: error: "))
    assert not Path("out").exists()
    with pytest.raises(ValueError, match="packed is in diffusers' layout"):
        from_pretrained("packed")
    assert_expected_inline(
        "\n".join(messages),
        """\
pickled has no model in safetensors; pickled weights are never read, so load it with diffusers, and call its save_pretrained
lacking lacks proj_out.weight, which FluxTransformer2DModel needs; fetch or save it again
in misshapen, the shape of proj_out.weight does not fit config.json; correct that
proj_out.weight holds NaN or Inf; leave it out with --skip
proj_out.weight is torch.float8_e4m3fn; leave it out with --skip, or if the whole model is, load that with dtype=torch.bfloat16 and an MXQuantizationConfig, and save it
diffusers has no model 'MyFlux', and code in a checkpoint is never run; upgrade it
variants has the variants .ema and .fp16; move all but one away
packed is already quantized; start from the original, or dequantize it first
diffusers reads only the layout mx_tensor; leave --layout out
a text cannot calibrate a diffusers model; give quantize_ a calibration that runs it
m holds the source, which would be lost; give another folder
m has no packed weights
packed is in diffusers' layout, and this takes a transformers model; load it with diffusers' own from_pretrained, after import mx_tensor""",
    )
