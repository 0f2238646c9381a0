"""A write lands where it was meant to, whole or not at all, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mx_tensor.checkpoint.files.staging import staged_folder

INDEX = "model.safetensors.index.json"
OLD = {INDEX: json.dumps({"weight_map": {"a": "model_mtp.safetensors"}}), "model_mtp.safetensors": "", "notes": "old"}
NEW = {"model.safetensors": "new", "notes": "new", "part/config.json": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("new", "kept"), [(NEW, {}), ({"adapter_model.safetensors": ""}, OLD)], ids=["model", "adapter"]
)
def test_weights_replace_all_the_old_weights(new, kept, tmp_path):
    fill(tmp_path, OLD)
    with staged_folder(tmp_path) as staged:
        fill(staged, new)
    assert contents(tmp_path) == kept | new


@pytest.mark.parametrize("failing", range(len(OLD) + len(NEW)))
def test_a_move_that_fails_is_undone(failing, tmp_path, monkeypatch):
    moves, replace = iter(range(99)), Path.replace

    def move(source, target):
        if next(moves) == failing:
            raise PermissionError
        replace(source, target)

    fill(tmp_path, OLD)
    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(PermissionError), staged_folder(tmp_path) as staged:
        fill(staged, NEW)
    assert contents(tmp_path) == OLD


@pytest.mark.parametrize(
    ("given", "meant"),
    [("~/m", "home/m"), ("./~/m", "~/m"), ("lost/../m", "m"), ("link", "linked"), ("~no one", "~no one")],
)
def test_a_path_means_what_it_would_to_a_shell(given, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("link").symlink_to("linked")
    with staged_folder(given) as staged:
        fill(staged, {"file": ""})
    assert contents(tmp_path) == {f"{meant}/file": ""} and not Path("lost").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals")
def test_a_process_that_is_told_to_end_cleans_up_first(tmp_path):
    script = """
import os, signal, sys
from pathlib import Path
from mx_tensor.checkpoint.files.staging import staged_folder

def status(name, number, handler, while_moving=False):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.signal(number, handler)
    replace = Path.replace
    Path.replace = lambda *paths: (replace(*paths), signal.raise_signal(number))
    with staged_folder(Path(sys.argv[1], name)) as staged:
        (staged / "model.safetensors").write_text("new")
        if not while_moving:
            signal.raise_signal(number)
    os._exit(signal.getsignal(number) != handler)

for number in (signal.SIGTERM, signal.SIGHUP):
    print(*(status(name, number, signal.SIG_DFL) for name in ("new", "old")))
    print(status(number.name, number, signal.SIG_DFL, while_moving=True))
print(status("nohup", signal.SIGHUP, signal.SIG_IGN))
"""
    fill(tmp_path, {f"{name}/model.safetensors": "old" for name in ("old", "SIGTERM", "SIGHUP")})
    said = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], text=True)
    assert list(map(int, said.split())) == [-signal.SIGTERM] * 3 + [-signal.SIGHUP] * 3 + [0]
    found = {name.removesuffix("/model.safetensors"): text for name, text in contents(tmp_path).items()}
    assert {found.pop("SIGTERM"), found.pop("SIGHUP")} <= {"old", "new"}
    assert found == {"old": "old", "nohup": "new"}
    assert not list(tmp_path.rglob(".*"))
