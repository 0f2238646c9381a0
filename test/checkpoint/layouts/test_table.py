"""A layout is one record in one table, and nothing else knows of it."""

import pytest
import torch
from tiny_models import assert_same, edit_config, tiny

import mx_tensor
from mx_tensor.checkpoint.layouts import LAYOUTS
from mx_tensor.checkpoint.layouts.layout import Layout, Packed, dtype_of, stored_parts
from mx_tensor.cli import main


def flatten(name, t):
    return dict(zip((f"{name}_codes", f"{name}_powers"), stored_parts(t), strict=True))


def read(shards, config):
    spec, packed = mx_tensor.to_mx(torch.ones(1, 32), "mxfp4", "rne")._spec, {}
    for name in (name.removesuffix("_codes") for name in shards.tensors if name.endswith("_codes")):
        rows, blocks = shards.header(f"{name}_powers").shape
        packed[name] = Packed((f"{name}_codes", f"{name}_powers"), spec, dtype_of(config), (rows, blocks * 32))
    return packed, {}


def recognises(shards, config):
    return any("toy" in fields for fields in shards.metadata.values())


@pytest.fixture
def toy():
    layout = Layout(
        name="toy",
        help="is a toy",
        quant_method="toy-method",
        read=read,
        flatten=flatten,
        quantization_config=lambda export: {"quant_method": "toy-method"},
        metadata=lambda tensors, ties: {"toy": "yes"},
        recognises=recognises,
        packs="*.mlp",
    )
    LAYOUTS.append(layout)
    yield
    LAYOUTS.remove(layout)


def test_a_new_layout_is_written_read_and_shown(toy, tmp_path, capsys):
    (model := tiny("Llama")).save_pretrained(tmp_path / "dense")
    main(
        [
            "quantize",
            str(tmp_path / "dense"),
            str(tmp_path / "command"),
            "--weight=mxfp4",
            "--rounding=rne",
            "--layout=toy",
        ]
    )
    mx_tensor.quantize_(model, {"*.mlp": mx_tensor.MXInferenceConfig(weight="mxfp4", rounding="rne")})
    mx_tensor.export(model, tmp_path / "export", layout="toy")
    edit_config(tmp_path / "command", quantization_config=None)  # So that only its metadata tells.
    for out in (tmp_path / "command", tmp_path / "export"):
        assert_same(mx_tensor.from_pretrained(out), model)
        main(["inspect", str(out)])
        assert "Layout: toy. 6 of" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["quantize", "--help"])
    assert "toy is a toy" in " ".join(capsys.readouterr().out.split())
