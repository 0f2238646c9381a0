"""The gpt-oss layout, against transformers' own dequantizing loader."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_experts import assert_near, logits, packed_names, tiny_moe
from tiny_models import transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, dequantize_, on_fallback, quantize_
from mx_tensor.cli import main

pytest.importorskip("accelerate")
FP4 = MXInferenceConfig(weight="mxfp4")
DOWN = "model.layers.0.mlp.experts.down_proj"
QUANTIZATION = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}


@pytest.fixture
def folder(tmp_path):
    """Random bytes in the published layout, written without our code. As there, the config names no dtype."""
    model = tiny_moe("GptOss", torch.bfloat16)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        e, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (e, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 123, (e, n, k // 32), dtype=torch.uint8)
    config = model.config.to_diff_dict() | {"architectures": ["GptOssForCausalLM"], "quantization_config": QUANTIZATION}
    config.pop("dtype", None)
    (path := tmp_path / "published").mkdir()
    (path / "config.json").write_text(json.dumps(config))
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def by_transformers(path):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    model, info = transformers.GptOssForCausalLM.from_pretrained(
        path, dtype=torch.bfloat16, output_loading_info=True, **options
    )
    assert not any(info.values())
    return model


def assert_equal_tensors(got, want):
    assert got.keys() == want.keys()
    for name, t in got.items():
        assert t.dtype == want[name].dtype and torch.equal(t.cpu(), want[name]), name


def test_it_loads_packed_and_matches_transformers(folder, device):
    with on_fallback("raise"):
        model = mx_tensor.from_pretrained(folder, device_map=device)
        assert logits(model, device).dtype == torch.bfloat16
    theirs = by_transformers(folder)
    assert len(packed_names(model)) == 4 and model.get_parameter(DOWN).qdata.mT.is_contiguous()
    assert_equal_tensors(model.state_dict(), theirs.state_dict())
    # In bfloat16, a near tie between two experts could go either way.
    assert_near(logits(model.float(), device).cpu(), logits(theirs.float()))


def test_transformers_plans_memory_for_the_packed_size(folder):
    """The dense model takes 392 KB, and would be offloaded to disk."""
    model = mx_tensor.from_pretrained(folder, device_map="sequential", max_memory={"cpu": 300_000})
    assert len(packed_names(model)) == 4 and not any(p.is_meta for p in model.parameters())


def test_the_older_name_for_dtype_and_a_config_that_hides_the_layout(folder):
    assert mx_tensor.from_pretrained(folder, torch_dtype="auto").dtype == torch.bfloat16
    fields = json.loads((folder / "config.json").read_text())
    del fields["quantization_config"]
    (folder / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="does not say so"):
        mx_tensor.from_pretrained(folder)


def test_an_implementation_that_is_asked_for_stays(folder):
    model = mx_tensor.from_pretrained(folder, experts_implementation="grouped_mm")
    assert model.config._experts_implementation == "grouped_mm"


def test_export_gives_back_the_same_bytes(folder, device, tmp_path):
    mx_tensor.export(mx_tensor.from_pretrained(folder, device_map=device), tmp_path / "out", layout="gpt-oss")
    assert_equal_tensors(*(load_file(path / "model.safetensors") for path in (tmp_path / "out", folder)))
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"] == QUANTIZATION


def test_load_inspect_and_dequantize(folder, tmp_path, capsys):
    want = by_transformers(folder).state_dict()
    mx_tensor.load(model := tiny_moe("GptOss", torch.bfloat16), folder)
    assert len(packed_names(model)) == 4
    assert_equal_tensors(model.state_dict(), want)
    main(["inspect", str(folder)])
    shown = " ".join(capsys.readouterr().out.split())
    assert f"{DOWN} 4x96x64 mxfp4" in shown and "Layout: gpt-oss. 4 of" in shown
    main(["dequantize", str(folder), str(tmp_path / "plain")])
    assert_equal_tensors(transformers.GptOssForCausalLM.from_pretrained(tmp_path / "plain").state_dict(), want)


@pytest.mark.parametrize("skipped", [[], ["model.layers.1"]])
def test_transformers_reads_a_fine_tuned_model_that_we_quantize(skipped, folder, tmp_path):
    dequantize_(model := mx_tensor.from_pretrained(folder))
    model.get_parameter(DOWN).data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "tuned", max_shard_size="100KB")
    quantize_(model, dict.fromkeys(skipped) | {"*.experts": FP4})
    mx_tensor.export(model, tmp_path / "export", layout="gpt-oss")
    options = ["--weight", "mxfp4", "--layout", "gpt-oss", *(f"--skip={pattern}" for pattern in skipped)]
    main(["quantize", str(tmp_path / "tuned"), str(tmp_path / "command"), *options])
    for out in (tmp_path / "export", tmp_path / "command"):
        assert_equal_tensors(model.state_dict(), by_transformers(out).state_dict())
        dense = json.loads((out / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
        assert dense[4:] == [f"{layer}.mlp.experts" for layer in skipped]


@pytest.mark.parametrize(
    ("family", "changes", "config", "message"),
    [
        ("GptOss", {}, FP4, r"self_attn.*nothing but experts. Quantize just the experts"),
        ("GptOss", {}, {"*.experts": MXInferenceConfig(weight="mxfp8")}, "only mxfp4"),
        ("GptOss", {}, {"*.experts": MXInferenceConfig(weight="mxfp4", block_size=16)}, "only blocks of 32"),
        ("GptOss", {}, {"*.experts": MXInferenceConfig(weight="mxfp4", activation="mxfp8")}, "activations"),
        ("GptOss", {}, {"*.down_proj": FP4}, "both of a layer's projections"),
        ("GptOss", {"intermediate_size": 48}, {"*.experts": FP4}, "48 input features"),
        ("Mixtral", {}, {"*.experts": FP4}, "only gpt-oss models, not mixtral"),
    ],
)
def test_what_it_cannot_express_is_refused(family, changes, config, message, tmp_path):
    quantize_(model := tiny_moe(family, **changes), config)
    with pytest.raises(ValueError, match=message):
        mx_tensor.export(model, tmp_path / "out", layout="gpt-oss")
    assert not list(tmp_path.iterdir())


def test_the_command_refuses_too(tmp_path):
    tiny_moe("GptOss").save_pretrained(dense := tmp_path / "dense")
    with pytest.raises(SystemExit, match="only mxfp4"):
        main(["quantize", str(dense), str(tmp_path / "out"), "--layout=gpt-oss", "--weight=mxfp6"])
    assert list(tmp_path.iterdir()) == [dense]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: {"_blocks": parts["_blocks"]}, "down_proj_scales is missing"),
        (lambda parts: {"_scales": parts["_scales"]}, "down_proj_blocks is missing"),
        (lambda parts: {}, "lacks model.layers.0.mlp.experts.down_proj"),
        (lambda parts: parts | {"": torch.zeros(4, 96, 64)}, "both dense and packed"),
        (lambda parts: parts | {"_scales": parts["_scales"].float()}, "must be U8"),
        (lambda parts: parts | {"_blocks": parts["_blocks"].flatten(2)}, "must be U8"),
        (lambda parts: {key: part[:3] for key, part in parts.items()}, "down_proj does not fit the config"),
    ],
)
def test_a_damaged_checkpoint(damage, message, folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    parts = damage({key: tensors.pop(DOWN + key) for key in ("_blocks", "_scales")})
    save_file(tensors | {DOWN + key: part for key, part in parts.items()}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        mx_tensor.from_pretrained(folder)
