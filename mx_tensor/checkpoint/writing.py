"""Writing safetensors files and folders, so that a failure leaves what was there before."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..tensor.core import MXTensor
from ..workflow.interrupts import interrupts_deferred
from ..workflow.weights import stored_bytes
from . import compressed_tensors, gpt_oss, native
from .shards import INDEX_FILE, SINGLE_FILE

LAYOUTS: dict[str, Callable[[str, MXTensor], dict[str, torch.Tensor]]] = {
    native.NAME: native.flatten,
    compressed_tensors.NAME: compressed_tensors.flatten,
    gpt_oss.NAME: gpt_oss.flatten,
}
MOST_SHARD_BYTES = 5 * 10**9
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; use one of {', '.join(LAYOUTS)}")


def flattened(tensors: dict[str, torch.Tensor], layout: str) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    for name, t in tensors.items():
        parts = LAYOUTS[layout](name, t) if isinstance(t, MXTensor) else {name: t}
        if clash := parts.keys() & flat.keys():
            raise ValueError(f"two tensors would both be stored as {clash.pop()}; rename the plain one")
        flat |= parts
    return flat


def write_file(
    path: Path, tensors: dict[str, torch.Tensor], layout: str, ties: dict[str, str] | None = None
) -> list[str]:
    """Gives the names in the file."""
    flat, seen = {}, set()
    for name, t in flattened(tensors, layout).items():
        # safetensors refuses tensors that share a storage, even if they do not overlap.
        storage = t.device, t.untyped_storage().data_ptr()
        flat[name] = t.clone(memory_format=torch.contiguous_format) if storage in seen else t.contiguous()
        seen.add(storage)
    is_ours = layout == native.NAME and (ties is not None or any(isinstance(t, MXTensor) for t in tensors.values()))
    # safetensors makes a file that only its owner can read. This one has the mode that the user's umask gives.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(flat, path, native.metadata(tensors, ties) if is_ours else {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"could not write the checkpoint ({error}); is the disk full?") from None
    path.chmod(mode)
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return list(flat)


def write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], layout: str, shard_bytes: int) -> int:
    """Holds one shard at a time. Gives the bytes of all the tensors."""
    written: list[list[str]] = []
    shard: dict[str, torch.Tensor] = {}
    size = total = 0
    for name, t in tensors:
        if shard and size + stored_bytes(t) > shard_bytes:
            written.append(write_file(folder / f"{len(written)}.part", shard, layout))
            shard, size = {}, 0
        shard[name], size, total = t, size + stored_bytes(t), total + stored_bytes(t)
    written.append(write_file(folder / f"{len(written)}.part", shard, layout))

    weight_map: dict[str, str] = {}
    for index, names in enumerate(written):
        file = f"model-{index + 1:05}-of-{len(written):05}.safetensors" if len(written) > 1 else SINGLE_FILE
        (folder / f"{index}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(written) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextlib.contextmanager
def _workspace(beside: Path) -> Iterator[Path]:
    """A place on the same disk, from which a rename is atomic."""
    beside.mkdir(parents=True, exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=".mx_tensor-", dir=beside))
    try:
        yield workspace
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    path = path.expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file's name, such as {path / SINGLE_FILE}")
    with _workspace(path.parent) as workspace:
        yield workspace / path.name
        (workspace / path.name).replace(path)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A new folder appears whole. In an old one, only the files that were written, and stale weights, are replaced."""
    path = path.expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file; give a folder's name")
    exists = path.exists()
    with _workspace(path if exists else path.parent) as workspace:
        staged = workspace / "new"
        staged.mkdir()
        yield staged
        if not exists:
            staged.rename(path)
            return
        with interrupts_deferred():
            _move_into(path, staged)


def _move_into(path: Path, staged: Path) -> None:
    # The old weights go first and the new index last, so that no reader finds a mixture of the two.
    for stale in sorted(path.iterdir(), key=lambda file: file.name != INDEX_FILE):
        if _WEIGHT_FILE.fullmatch(stale.name):
            stale.unlink()
    for file in sorted(staged.rglob("*"), key=lambda file: file.name in (INDEX_FILE, SINGLE_FILE)):
        if file.is_file():
            target = path / file.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
