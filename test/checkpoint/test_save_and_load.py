import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, quantize_, to_mx
from mx_tensor.checkpoint import writing

FIXTURES = Path(__file__).parents[1] / "fixtures"
CONFIGS = {fmt: MXInferenceConfig(weight=fmt, activation="mxfp4" if "e" in fmt else None) for fmt in oracle.FORMATS}


class EveryFormat(nn.ModuleDict):
    """Ragged layers, a tie of each kind, and a buffer that no state dict has."""

    def __init__(self):
        super().__init__({name: nn.Linear(70, 3) for name in [*CONFIGS, "twin"]})
        self.twin.weight, self.twin.bias = self.mxfp4.weight, self.mxfp4.bias
        self.register_buffer("gain", torch.full((3,), 2.0), persistent=False)

    def forward(self, x):
        return torch.stack([layer(x) for layer in self.values()]) * self.gain


def quantized():
    quantize_(model := EveryFormat(), CONFIGS)
    return model


def contents(model):
    return {
        name: (repr(t), t._data.tolist(), t._scale.tolist()) if isinstance(t, MXTensor) else t.tolist()
        for name, t in model.state_dict().items()
    }


def test_a_fresh_process_gets_the_same_bytes_and_outputs(tmp_path):
    model, x = quantized(), torch.linspace(-3, 3, 70)
    mx_tensor.save(model, tmp_path / "new" / "model.safetensors")
    script = f"""
from test_save_and_load import *
mx_tensor.load(model := EveryFormat(), {str(tmp_path / "new")!r})
print(repr((contents(model), model(torch.linspace(-3, 3, 70)).tolist())))
"""
    here = Path(__file__).parent
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(str, (here, *here.parents[:2])), os.environ.get("PYTHONPATH", "")])
    }
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == repr(
        (contents(model), model(x).tolist())
    )


@pytest.mark.parametrize("target", ["plain", "quantized", "meta", "quantized on meta", "untied", "compiled"])
def test_loading_into_any_model(target, tmp_path, device):
    model, x = quantized().to(device), torch.randn(2, 70, device=device)
    mx_tensor.save(model, path := tmp_path / "model.safetensors")
    with torch.device("meta" if "meta" in target else device):
        other = EveryFormat()
    if "quantized" in target:
        quantize_(other, MXInferenceConfig(weight="mxfp6", block_size=16))
    if target == "untied":
        other["twin"] = copy.deepcopy(other.twin)
    bias = other.mxint8.bias
    with torch.inference_mode():
        mx_tensor.load(torch.compile(other) if target == "compiled" else other, path, device)
    assert contents(other) == contents(model)
    assert torch.equal(other(x), model(x))
    assert other.twin.weight is other.mxfp4.weight and other.twin.bias is other.mxfp4.bias
    assert (other.twin.weight.requires_grad, other.twin.bias.requires_grad) == (False, True)
    assert (other.mxint8.bias is bias) == ("meta" not in target)


def test_a_plain_file_makes_a_quantized_model_plain(tmp_path):
    plain, model = EveryFormat(), quantized()
    mx_tensor.save(plain, tmp_path / "plain.safetensors")
    mx_tensor.load(model, tmp_path / "plain.safetensors")
    assert contents(model) == contents(plain)
    assert all(p.requires_grad for p in model.parameters())


def test_any_axis_and_view_is_kept(tmp_path):
    t, model = to_mx(torch.randn(2, 40, 3).half(), "mxfp6", axis=1, block_size=16), nn.Module()
    for name, view in {"t": t, "permuted": t.permute(1, 2, 0), "row": t[1], "lazy": t[:, 3:], "empty": t[:0]}.items():
        model.register_buffer(name, view)
    mx_tensor.save(model, tmp_path / "views.safetensors")
    other = copy.deepcopy(model).to("meta")
    mx_tensor.load(other, tmp_path / "views.safetensors")
    for (name, got), want in zip(other.named_buffers(), model.buffers(), strict=True):
        assert torch.equal(got, want) and got.dtype == torch.float16
        assert isinstance(got, MXTensor) == (name != "lazy")


def test_the_file_is_as_documented_and_version_1_still_loads():
    path, model = FIXTURES / "model_v1.safetensors", EveryFormat()
    mx_tensor.load(model, path)
    source, stored = torch.load(FIXTURES / "model_v1_source.pt"), load_file(path)
    for fmt, config in CONFIGS.items():
        data, scale = oracle.quantize(source, fmt, mx_tensor.Format(fmt).best_rounding.value)
        assert torch.equal(stored[f"{fmt}.weight"], data.view(3, 3, -1))
        assert torch.equal(stored[f"{fmt}.weight.scale"], scale)
        assert torch.equal(model[fmt].weight, oracle.dequantize(data, scale, fmt, torch.float32, 70))
        assert ("activation=mxfp4/rne" in repr(model[fmt].weight)) == bool(config.activation)
    assert model.twin.weight is model.mxfp4.weight


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    mx_tensor.save(quantized(), path := tmp_path / "model.safetensors")
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    before = path.read_bytes()
    monkeypatch.setattr(writing, "save_file", fill_the_disk)
    with pytest.raises(OSError):
        mx_tensor.save(quantized(), path)
    assert path.read_bytes() == before
    assert set(tmp_path.iterdir()) == {path, plain}


def test_bad_files_leave_the_model_unchanged(tmp_path):
    mx_tensor.save(quantized(), good := tmp_path / "good.safetensors")
    bad = tmp_path / "bad"
    bad.mkdir()

    def edit(change):
        tensors = load_file(good)
        with safe_open(good, "pt") as opened:
            header = json.loads(opened.metadata()["mx_tensor"])
        change(tensors, header)
        save_file(tensors, bad / "model.safetensors", {"mx_tensor": json.dumps(header)} if header else None)

    def index(file):
        (bad / "model.safetensors").unlink(missing_ok=True)
        (bad / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"gain": file}}))

    model, messages = EveryFormat(), []
    before = contents(model)
    for damage in (
        lambda: None,
        lambda: (bad / "model.safetensors").write_bytes(good.read_bytes()[:-1]),
        lambda: torch.save(model.state_dict(), bad / "model.safetensors"),
        lambda: edit(lambda tensors, _: tensors.pop("mxint8.weight.scale")),
        lambda: edit(lambda tensors, _: tensors.update({"mxint8.weight.scale": torch.zeros(3, 2).byte()})),
        lambda: edit(lambda _, header: header["tensors"]["mxint8.weight"].update(format="mxfp2")),
        lambda: edit(lambda _, header: header["tensors"]["mxint8.weight"].pop("shape")),
        lambda: edit(lambda _, header: header.update(version=4, tensors=None)),
        lambda: edit(lambda _, header: header.clear()),
        lambda: edit(lambda tensors, _: tensors.pop("mxint8.bias")),
        lambda: edit(lambda tensors, _: tensors.update(extra=torch.ones(1))),
        lambda: edit(lambda tensors, _: tensors.update({"mxint8.bias": torch.ones(4)})),
        lambda: index("../good.safetensors"),
        lambda: index("/good.safetensors"),
        lambda: index("model-00001-of-00002.safetensors"),
    ):
        damage()
        with pytest.raises((ValueError, FileNotFoundError)) as error:
            mx_tensor.load(model, bad)
        # What safetensors itself says varies with its version.
        messages.append(
            re.sub(r"safetensors \(.*\);", "safetensors (...);", str(error.value).replace(f"{tmp_path}/", ""))
        )
        assert contents(model) == before
    assert_expected_inline(
        "\n".join(messages),
        """\
there is no file bad/model.safetensors; a checkpoint is a safetensors file or a folder of them
bad/model.safetensors is cut short or is not safetensors (...); fetch or save it again
bad/model.safetensors is cut short or is not safetensors (...); fetch or save it again
mxint8.weight.scale is missing from the checkpoint; fetch or save it again
mxint8.weight.scale must be U8 of shape (3, 3), but is U8 (3, 2); fetch or save it again
cannot read mxint8.weight: unknown MX format 'mxfp2'; use one of mxfp8_e4m3 (or mxfp8), mxfp8_e5m2, mxfp6_e2m3 (or mxfp6), mxfp6_e3m2, mxfp4, mxint8, nvfp4. The file is damaged, or needs a newer mx_tensor
cannot read mxint8.weight: 'shape' is missing or unknown. The file is damaged, or needs a newer mx_tensor
bad/model.safetensors has format version 4, and this mx_tensor reads up to 3; upgrade mx_tensor
mxfp4.weight is packed, but the metadata that gives its format is gone; fetch or save it again
bad does not fit this model, which is unchanged: it lacks mxint8.bias
bad does not fit this model, which is unchanged: the model has no extra
bad does not fit this model, which is unchanged: its mxint8.bias has shape (4,), and the model's (3,)
bad/model.safetensors.index.json puts gain in '../good.safetensors', outside its folder; do not trust it
bad/model.safetensors.index.json puts gain in '/good.safetensors', outside its folder; do not trust it
there is no file bad/model-00001-of-00002.safetensors; a checkpoint is a safetensors file or a folder of them""",
    )


def test_what_cannot_be_saved(tmp_path):
    messages = []
    for model, path in (
        (quantized().to("meta"), tmp_path / "a"),
        (quantized(), tmp_path),
        (quantized().state_dict(), tmp_path / "a"),
    ):
        with pytest.raises((ValueError, TypeError, OSError)) as error:
            mx_tensor.save(model, path)
        messages.append(str(error.value).replace(str(tmp_path), "folder"))
    assert_expected_inline(
        "\n".join(messages),
        """\
mxfp8_e4m3.weight is on the meta device and has no values; load or un-offload the model first
folder is a folder; give a file's name, such as folder/model.safetensors
save takes the model first, as an nn.Module, not OrderedDict""",
    )
    assert not any(tmp_path.iterdir())
