"""The folder of a diffusers model or pipeline, as one checkpoint. Reading it needs no library."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import torch

from .files.shards import CONFIG_FILE, Headers, read_index, read_json
from .layouts import NATIVE
from .reading import Checkpoint

PIPELINE_CONFIG = "model_index.json"
DIFFUSERS_STEM, TRANSFORMERS_STEM = "diffusion_pytorch_model", "model"


class Weights(NamedTuple):
    """How a model's files are named."""

    stem: str
    variant: str = ""
    """With its dot, as ".fp16"."""

    @property
    def index_file(self) -> str:
        return f"{self.stem}.safetensors.index{self.variant}.json"

    def file(self, shard: str = "") -> str:
        return f"{self.stem}{self.variant}{shard}.safetensors"

    def files_in(self, folder: Path) -> set[Path]:
        """The index too, and any that are stale."""
        return {file for name in (self.index_file, self.file(), self.file("-*-of-*")) for file in folder.glob(name)}


def stem_of(folder: Path) -> str:
    """A pipeline has models of both libraries."""
    with contextlib.suppress(OSError, ValueError):
        if "model_type" not in (config := read_json(folder / CONFIG_FILE)) or "_class_name" in config:
            return DIFFUSERS_STEM if "_class_name" in config else ""
        return TRANSFORMERS_STEM
    return ""


def is_diffusers(folder: Path) -> bool:
    return (folder / PIPELINE_CONFIG).is_file() or stem_of(folder) == DIFFUSERS_STEM


def components_of(folder: Path) -> list[str]:
    """Their subfolders, models or not. A model's own folder is its one component, with no name."""
    if not (folder / PIPELINE_CONFIG).is_file():
        return [""]
    entries = read_json(folder / PIPELINE_CONFIG).items()
    # A name is one of the pipeline's arguments, so it cannot lead out of the folder.
    return [name for name, entry in entries if name.isidentifier() and isinstance(entry, list) and any(entry)]


def weights_in(folder: Path) -> Weights | None:
    """The plain ones, or else the only variant. None unless it has a model in safetensors."""
    if not (stem := stem_of(folder)):
        return None
    names = re.compile(rf"{stem}(\.\w+)?\.safetensors|{stem}\.safetensors\.index(\.\w+)?\.json")
    variants = {found[1] or found[2] or "" for file in folder.iterdir() if (found := names.fullmatch(file.name))}
    if len(variants) > 1 and "" not in variants:
        raise ValueError(f"{folder} has the variants {' and '.join(sorted(variants))}; move all but one away")
    return Weights(stem, min(variants)) if variants else None


def _open(folder: Path, weights: Weights) -> Checkpoint:
    if weights == Weights(TRANSFORMERS_STEM):
        return Checkpoint(folder)
    # diffusers prefers an index to a single file beside it.
    is_sharded = (folder / weights.index_file).is_file()
    files = set(read_index(folder, weights.index_file).values()) if is_sharded else {folder / weights.file()}
    return Checkpoint(folder, sorted(files))


def no_safetensors(folder: Path) -> FileNotFoundError:
    if any(folder.glob("*.bin")):
        cure = "pickled weights are never read, so load it with diffusers, and call its save_pretrained"
    else:
        cure = "fetch or save it again"
    return FileNotFoundError(f"{folder} has no model in safetensors; {cure}")


class DiffusersFolder(Checkpoint):
    """In a pipeline, the name of each tensor starts with that of its component."""

    def __init__(self, path: Path) -> None:
        self.path, self.components = path, components_of(path)
        self.config = read_json(path / (CONFIG_FILE if self.components == [""] else PIPELINE_CONFIG))
        self.weights = {name: found for name in self.components if (found := weights_in(path / name))}
        if not self.weights:
            raise no_safetensors(path / next((name for name in self.components if stem_of(path / name)), ""))
        self.models = {name: _open(path / name, weights) for name, weights in self.weights.items()}
        self.layout = next((model.layout for model in self.models.values() if model.packed), NATIVE)
        self.shards = Headers(path, {}, {})  # type: ignore[assignment]
        self.packed, self.decoded, self.ties, self.sources, self.names = {}, {}, {}, {}, []
        for component, model in self.models.items():
            prefix = component and f"{component}."
            self.shards.metadata |= model.shards.metadata
            self.shards.tensors |= {prefix + name: each for name, each in model.shards.tensors.items()}
            self.packed |= {prefix + name: each for name, each in model.packed.items()}
            self.decoded |= {prefix + name: each for name, each in model.decoded.items()}
            self.ties |= {prefix + name: prefix + source for name, source in model.ties.items()}
            self.sources |= {prefix + name: prefix + source for name, source in model.sources.items()}
            self.names += [prefix + name for name in model.names]

    def read(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        component, own_name = ("", name) if "" in self.models else name.split(".", 1)
        return self.models[component].read(own_name, dtype)


def open_path(path: Path) -> Checkpoint:
    return DiffusersFolder(path) if is_diffusers(path) else Checkpoint(path)
