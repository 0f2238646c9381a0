"""Checkpoints by their names on the Hub, with its client replaced by one that serves a folder."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_same, tiny

import mx_tensor
from mx_tensor.cli import main

client = pytest.importorskip("huggingface_hub")
from huggingface_hub.errors import LocalEntryNotFoundError  # noqa: E402
from huggingface_hub.utils import filter_repo_objects  # noqa: E402

from mx_tensor.integrations.hub import local_folder  # noqa: E402


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


class Hub:
    def __init__(self, root):
        self.repository, self.snapshot = root / "repository", root / "cache/models--us--model/snapshots" / ("a" * 40)
        self.failures = {}
        self.snapshot.mkdir(parents=True)
        (refs := self.snapshot.parents[1] / "refs").mkdir()
        (refs / "main").write_text(self.snapshot.name)

    def add(self, files):
        for name, text in files.items():
            (self.repository / name).parent.mkdir(parents=True, exist_ok=True)
            (self.repository / name).write_text(text)

    def add_model(self, first="model-00001-of-00001.safetensors", subfolder=""):
        (model := tiny("Llama")).save_pretrained(folder := self.repository / subfolder)
        weight_map = dict.fromkeys(load_file(folder / "model.safetensors"), first)
        (folder / "model.safetensors").rename(folder / first)
        save_file({"mtp.fc.weight": torch.ones(2, 32)}, folder / "model_mtp[0].safetensors")
        index = {"metadata": {}, "weight_map": weight_map | {"mtp.fc.weight": "model_mtp[0].safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return model

    def download(self, name, allow_patterns=None, ignore_patterns=None, **_):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        files = set(filter_repo_objects(files_in(self.repository), **patterns))
        for file in files - self.failures.keys():
            (self.snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.repository / file, self.snapshot / file)
        for file in files & self.failures.keys():
            raise self.failures[file]
        return str(self.snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "snapshot_download", (hub := Hub(tmp_path)).download)
    monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return hub


@pytest.mark.parametrize(("first", "subfolder"), [("weights-0.safetensors", "sub"), ("model.safetensors", "")])
def test_the_index_decides_what_is_fetched(first, subfolder, hub):
    model = hub.add_model(first, subfolder)
    wanted = files_in(hub.repository)
    hub.add(dict.fromkeys(["pytorch_model.bin", "model-00001-of-00009.safetensors", "film.mp4"], ""))
    assert_same(mx_tensor.from_pretrained("us/model", subfolder=subfolder), model)
    assert files_in(hub.snapshot) == wanted


def test_an_adapter_is_fetched(hub):
    hub.add(files := dict.fromkeys(["adapter_config.json", "adapter_model.safetensors"], ""))
    assert files_in(local_folder("us/model")) == set(files)
    hub.failures = {"adapter_config.json": LocalEntryNotFoundError("offline")}
    assert local_folder("us/model") == hub.snapshot


@pytest.mark.parametrize("subfolder", ["", "sub"])
def test_a_partial_cache_does_not_hide_why_a_fetch_failed(subfolder, hub):
    hub.add_model(subfolder=subfolder)
    hub.add({(licence := f"{subfolder}/LICENSE".lstrip("/")): ""})
    (error := RuntimeError("the transfer\nfailed")).__cause__ = OSError("No space left on device")
    hub.failures = {f"{subfolder}/model_mtp[0].safetensors".lstrip("/"): error}
    with pytest.raises(FileNotFoundError, match=r"from the Hub: the transfer failed \(No space left on device\)"):
        local_folder("us/model", subfolder)
    hub.failures = {}
    local_folder("us/model", subfolder)
    hub.failures = {licence: LocalEntryNotFoundError("offline")}
    assert local_folder("us/model", subfolder) == hub.snapshot / subfolder
    with pytest.raises(FileNotFoundError, match="offline"):
        local_folder("us/model", subfolder, force_download=True)
    hub.failures = {licence: error}
    with pytest.warns(UserWarning, match="No space left"):
        local_folder("us/model", subfolder)


def test_the_command_fetches_all_but_other_copies_of_the_weights(hub, tmp_path, capsys):
    hub.add_model()
    kept = dict.fromkeys(["README.md", "modeling.py", "1_Pooling/config.json", "2_Dense/model.safetensors"], "{}")
    copies = ["pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth", "step-5/model.safetensors"]
    hub.add(kept | dict.fromkeys(copies, "") | {"step-5/config.json": '{"model_type": "llama"}'})
    command = ["quantize", "us/model", str(out := tmp_path / "out"), "--weight", "mxfp4", "--overwrite"]
    hub.failures = {"modeling.py": OSError("503 from the server")}
    with pytest.raises(SystemExit, match="503 from the server"):
        main(command)
    assert not out.exists()
    hub.failures = {"modeling.py": LocalEntryNotFoundError("modeling.py is not cached")}
    main(command)
    assert "modeling.py is not cached" in capsys.readouterr().err
    hub.failures = {}
    main(command)
    assert files_in(out) == {*kept, "config.json", "generation_config.json", "model.safetensors"}
    assert "mtp.fc.weight" in load_file(out / "model.safetensors") and not files_in(hub.snapshot) & set(copies)
    with pytest.raises(SystemExit, match="holds the source"):
        main([*command[:2], str(hub.snapshot), *command[3:]])
