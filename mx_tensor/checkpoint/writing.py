"""Writing safetensors files and folders, so that a failure leaves what was there before."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..common.interrupts import interrupts_deferred
from ..tensor.core import MXTensor
from ..workflow.weights import stored_bytes
from .layouts import compressed_tensors, gpt_oss, native
from .paths import destination
from .shards import ADAPTER_CONFIG, INDEX_FILE, SINGLE_FILE, index_of
from .workspace import workspace_in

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
def staged_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    if (target := destination(path)).is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file's name, such as {Path(path, SINGLE_FILE)}")
    with workspace_in(target.parent) as workspace:
        yield workspace / target.name
        (workspace / target.name).replace(target)


@contextlib.contextmanager
def staged_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A new folder appears whole. In an old one, only the files that were written, and stale weights, are replaced."""
    target = destination(path)
    if (exists := target.exists()) and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file; give a folder's name")
    with workspace_in(target if exists else target.parent) as workspace:
        staged = workspace / "new"
        staged.mkdir()
        yield staged
        if not exists:
            staged.rename(target)
            return
        written = {file.name for file in staged.iterdir()}
        with interrupts_deferred():
            _move_into(target, staged, workspace / "old")
    # It may be the only copy of a training run, so it stays.
    if written & {SINGLE_FILE, INDEX_FILE} and ADAPTER_CONFIG not in written and (target / ADAPTER_CONFIG).is_file():
        warnings.warn(
            f"{path} also holds an adapter, which a load will add to the new weights; if it is merged into them or "
            f"is another model's, move its {ADAPTER_CONFIG} away",
            stacklevel=2,
        )


def _move_into(folder: Path, staged: Path, aside: Path) -> None:
    """What is replaced is first put aside, so that it can be put back if a move fails."""
    new = {folder / file.relative_to(staged): file for file in staged.rglob("*") if file.is_file()}
    for target in new:
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder, where a file belongs; remove it, or write elsewhere")
        target.parent.mkdir(parents=True, exist_ok=True)
    # An adapter or a variant is written beside the weights, and does not replace them.
    entries = (folder / INDEX_FILE, folder / SINGLE_FILE)
    stale = _weight_files(folder) if any(entry in new for entry in entries) else set()
    old = [file for file in stale | new.keys() if file.is_file() or file.is_symlink()]
    # The old index goes first and the new one last, so that no reader finds a mixture of the two.
    moves = [(file, aside / str(n)) for n, file in enumerate(sorted(old, key=lambda file: file not in entries))]
    moves += [(new[target], target) for target in sorted(new, key=lambda file: file in entries)]
    aside.mkdir()
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def _weight_files(folder: Path) -> set[Path]:
    files = {file for file in folder.iterdir() if _WEIGHT_FILE.fullmatch(file.name)}
    with contextlib.suppress(OSError, ValueError):  # A damaged checkpoint can be replaced too.
        named = set((index_of(folder) or {}).values())
        files |= {file for file in named if file.parent == folder and file.suffix == ".safetensors"}
    return files
