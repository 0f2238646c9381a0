"""What reading a checkpoint refuses, and what it costs."""

import cProfile
import json

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import mx_tensor
from mx_tensor.checkpoint.files import shards
from mx_tensor.checkpoint.layouts import compressed_tensors
from mx_tensor.checkpoint.reading import Checkpoint
from mx_tensor.checkpoint.writing import write_json, write_shards

FLOATS, ONE = torch.ones(2, 32), torch.ones(1)
BYTES, FP8, SCALES = FLOATS.byte(), FLOATS.to(torch.float8_e4m3fn), torch.ones(2, 1).byte()
MXFP8 = compressed_tensors.config_of_schemes({"a": compressed_tensors.Scheme(mx_tensor.Format.mxfp8_e4m3, None)})


def write(folder, tensors, config=None):
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        write_json(folder / "config.json", {"model_type": "llama"} | config)


@pytest.mark.parametrize("config", [None, {}, {"quantization_config": {"quant_method": "mx_tensor", "version": 1}}])
@pytest.mark.parametrize(
    "tensors",
    [
        {"a.weight": FP8, "a.weight_scale": SCALES},
        {"weight": FP8, "weight_scale": ONE},
        {"a.weight_packed": BYTES},
        {"a.weight": FP8, "a.weight_scale_inv": ONE},
        {"a.weight": BYTES, "a.weight_scale_2": ONE},
        {"a.weight": FP8, "a.input_scale": ONE},
        {"a.weight": BYTES, "a.weight_zero_point": SCALES},
        {"a.weight": BYTES, "a.SCB": ONE},
        {"a.weight": BYTES, "a.weight.absmax": ONE},
        {"a.weight": FLOATS.int(), "a.scales": ONE},
        {"a.qweight": FLOATS.int()},
        {"a.experts.down_proj": FP8, "a.experts.down_proj_scale_inv": ONE},
        {"a.experts.down_proj_blocks": BYTES, "a.experts.down_proj_scales": SCALES},
        {"a.mlp1_weight.blocks": BYTES, "a.mlp1_weight.scales": SCALES},
        {"a.weight": BYTES, "a.weight.scale": SCALES},
    ],
    ids=lambda tensors: list(tensors)[-1],
)
def test_parts_that_nothing_would_use_are_refused(tensors, config, tmp_path):
    write(tmp_path, tensors, config)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=r"nothing would use|format is gone|does not say so"):
            Checkpoint(path)


def test_the_refusal_gives_the_cause(tmp_path):
    layer, messages = {"a.weight": FP8, "a.weight_scale": SCALES}, []
    for tensors, config in (
        (layer, None),
        (layer, {}),
        (layer | {"a.weight": FLOATS, "a.weight_scale": ONE}, {}),
        (layer | {"a.input_global_scale": ONE, "a.weight_zero_point": SCALES}, {"quantization_config": MXFP8}),
        (layer | {"a.weight_packed": BYTES}, {"quantization_config": MXFP8}),
        (layer, {"quantization_config": {"quant_method": "mxfp4"}}),
    ):
        write(tmp_path, tensors, config)
        with pytest.raises(ValueError) as error:
            mx_tensor.load(nn.ModuleDict({"a": nn.Linear(32, 2, bias=False)}), tmp_path)
        messages.append(str(error.value).replace(str(tmp_path), "m"))
    assert_expected_inline(
        "\n".join(messages),
        """\
m has a.weight_scale, which nothing would use: it is quantized, but no config.json says how; put the model's own beside it
m has a.weight_scale, which nothing would use: it is quantized, but its config.json has no quantization_config; restore that, or export again
m has a.weight_scale, which nothing would use: it is quantized, but its config.json has no quantization_config; restore that, or export again
m has a.input_global_scale, a.weight_zero_point, which nothing would use: the layout compressed-tensors, which its config.json names, has no such parts; fetch the checkpoint again
the checkpoint has a.weight both dense and packed; remove the stale one
m has a.weight_scale, which nothing would use: the layout gpt-oss, which its config.json names, has no such parts; fetch the checkpoint again""",
    )


def test_a_model_may_have_scales_of_its_own(tmp_path):
    names = ("a.scale", "a.layer_scale", "b.input_scale", "c.global_scale", "c.zero_point", "c.scales")
    write(tmp_path, tensors := {"a.weight": FLOATS, "a.weight_g": ONE} | dict.fromkeys(names, ONE), {})
    assert set(Checkpoint(tmp_path).names) == set(tensors)

    def holding(tensors):
        model = nn.Module()
        for name, t in tensors.items():
            model.register_buffer(name, t.clone())
        return model

    tensors = {"weight": BYTES, "weight_scale": ONE, "zero_point": SCALES}
    write(tmp_path, tensors)
    mx_tensor.save(holding(tensors), ours := tmp_path / "ours.safetensors")
    assert set(Checkpoint(ours).names) == set(tensors)
    for path in (tmp_path, ours):
        mx_tensor.load(model := holding({name: t * 0 for name, t in tensors.items()}), path)
        torch.testing.assert_close(dict(model.state_dict()), tensors)


def test_every_dtype_is_read_as_safetensors_reads_it(tmp_path):
    raw = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {name: raw.view(dtype) for name, dtype in shards.STORED_DTYPES.items()}
    write(tmp_path, tensors | {"scalar": torch.tensor(2.0), "empty": torch.ones(3, 0)})
    ours = shards.Shards(tmp_path)
    assert all(ours.tensors[name].dtype == name for name in tensors)
    with safe_open(tmp_path / "model.safetensors", "pt") as theirs:
        assert list(ours.tensors) == theirs.offset_keys()
        for name in ours.tensors:
            with torch.device("meta"):
                got = ours.read(name)
            want = theirs.get_tensor(name)
            assert (got.dtype, got.shape) == (want.dtype, want.shape) and got.untyped_storage().resizable()
            assert got.untyped_storage().tolist() == want.clone().untyped_storage().tolist()
    write(tmp_path, {"scalar": ONE})
    with pytest.raises(OSError, match="changed while it was being read"):
        ours.read("scalar")


@pytest.mark.parametrize(("named", "found"), [("model.safetensors", {"a", "mtp"}), ("stale.safetensors", {"a"})])
def test_the_single_file_may_be_one_shard_of_an_index(named, found, tmp_path):
    write(tmp_path, {"a": ONE})
    save_file({"mtp": ONE}, tmp_path / "model_mtp.safetensors")
    write_json(tmp_path / shards.INDEX_FILE, {"weight_map": {"a": named, "mtp": "model_mtp.safetensors"}})
    assert set(Checkpoint(tmp_path).names) == found


def test_work_grows_as_the_tensors_do(tmp_path, monkeypatch):
    def calls(count):
        """To load layers whose activations only their names in the config tell apart."""
        weight, fp8 = mx_tensor.to_mx(FLOATS, "mxfp8"), mx_tensor.Format.mxfp8_e4m3
        layers = {str(n): compressed_tensors.Scheme(fp8, fp8 if n % 2 else None) for n in range(count)}
        write_shards(tmp_path, ((f"{name}.weight", weight) for name in layers), compressed_tensors.LAYOUT, 2**30)
        config = {"quantization_config": compressed_tensors.config_of_schemes(layers)}
        (tmp_path / "config.json").write_text(json.dumps(config))
        model = nn.Sequential(*(nn.Linear(32, 2, bias=False) for _ in layers))
        with cProfile.Profile() as profile:
            mx_tensor.load(model, tmp_path)
        assert ["activation" in repr(layer.weight) for layer in model[:4]] == [False, True, False, True]
        return sum(entry.callcount for entry in profile.getstats())

    opened = []
    monkeypatch.setattr(shards, "safe_open", lambda *arguments: opened.append(arguments) or safe_open(*arguments))
    calls(4)
    assert calls(300) < 10.5 * calls(30)
    assert len(opened) == 3
