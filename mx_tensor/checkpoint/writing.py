"""Tensors by name, written as safetensors in any layout."""

import json
import os
import tempfile
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..tensor.core import MXTensor
from .files.shards import INDEX_FILE, SINGLE_FILE
from .files.spool import Spool
from .layouts.layout import Layout, Tensors

MOST_SHARD_BYTES = 5 * 10**9


def flattened(tensors: Tensors, layout: Layout, taken: Container[str] = ()) -> Tensors:
    flat: Tensors = {}
    for name, t in tensors.items():
        parts = layout.flatten(name, t) if isinstance(t, MXTensor) else {name: t}
        if clash := [part for part in parts if part in flat or part in taken]:
            raise ValueError(f"two tensors would both be stored as {clash.pop()}; rename the plain one")
        flat |= parts
    return flat


def unshared(tensors: Tensors) -> Tensors:
    """safetensors refuses tensors that share a storage, even if they do not overlap."""
    own, seen = {}, set()
    for name, t in tensors.items():
        storage = t.device, t.untyped_storage().data_ptr()
        own[name] = t.clone(memory_format=torch.contiguous_format) if storage in seen else t.contiguous()
        seen.add(storage)
    return own


def write_file(path: Path, tensors: Tensors, layout: Layout, ties: dict[str, str] | None = None) -> None:
    flat = unshared(flattened(tensors, layout))
    # safetensors makes a file that only its owner can read. This one has the mode that the user's umask gives.
    path.touch()
    mode = path.stat().st_mode
    save_file(flat, path, {"format": "pt"} | layout.metadata(tensors, ties))
    path.chmod(mode)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], layout: Layout, shard_bytes: int) -> int:
    """Holds one tensor at a time. Gives the bytes of all the tensors."""
    written: list[list[str]] = []
    shard: Tensors = {}
    seen: set[str] = set()
    size = total = 0
    # In the folder, since the system's place for temporary files may be small, or in memory.
    with tempfile.TemporaryFile(dir=folder) as scratch:
        spool = Spool(scratch)

        def finish_shard() -> None:
            metadata = {"format": "pt"} | layout.metadata(shard, None)
            written.append(spool.write(folder / f"{len(written)}.part", metadata))
            shard.clear()

        for name, t in tensors:
            parts = flattened({name: t}, layout, seen)
            seen.update(parts)
            its_size = sum(part.nbytes for part in parts.values())
            if shard and size + its_size > shard_bytes:
                finish_shard()
                size = 0
            for each in parts.items():
                spool.add(*each)
            shard[name], size, total = t.to("meta"), size + its_size, total + its_size
        finish_shard()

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
