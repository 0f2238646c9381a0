"""Reading safetensors: one file, or a folder of shards with an index. Nothing here knows of MX."""

import json
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_MOST_JSON_BYTES = 256 * 2**20


class Stored(NamedTuple):
    file: Path
    dtype: str
    """As safetensors names it, such as "U8"."""
    shape: tuple[int, ...]


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_JSON_BYTES >> 20} MiB for a config or an index")
    try:
        found = json.loads(path.read_bytes())  # From bytes, json itself takes a byte-order mark and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); repair it, or fetch the checkpoint again") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(found).__name__}")
    return found


class Shards:
    """The headers of a checkpoint's files. Opening them checks that none is cut short."""

    def __init__(self, path: Path, files: Sequence[Path] | None = None) -> None:
        """`files` are those to read, if another library has already chosen among the folder's."""
        self.tensors: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        index = None if files else _index_of(path)
        for file in files or (
            sorted(set(index.values())) if index else [path / SINGLE_FILE if path.is_dir() else path]
        ):
            self._read_header(file)
        for name, file in (index or {}).items():
            if name not in self.tensors:
                raise ValueError(f"the index puts {name} in {file}, which lacks it; fetch the checkpoint again")

    def _read_header(self, file: Path) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"there is no file {file}; a checkpoint is a safetensors file or a folder of them")
        try:
            with safe_open(file, "pt") as opened:
                self.metadata[file] = opened.metadata() or {}
                for name in opened.offset_keys():
                    if name in self.tensors:
                        raise ValueError(
                            f"{name} is in both {self.tensors[name].file} and {file}; remove the stale one"
                        )
                    part = opened.get_slice(name)
                    self.tensors[name] = Stored(file, part.get_dtype(), tuple(part.get_shape()))
        except SafetensorError as error:
            raise ValueError(f"{file} is cut short or is not safetensors ({error}); fetch or save it again") from None

    def read(self, name: str) -> torch.Tensor:
        """A copy. The file is mapped only meanwhile, so that what has been read does not stay in memory."""
        with safe_open(self.tensors[name].file, "pt") as opened:
            return opened.get_tensor(name).clone()


def _index_of(path: Path) -> dict[str, Path] | None:
    # As in transformers, a single file wins over an index beside it.
    if (path / SINGLE_FILE).is_file():
        return None
    if not (path / INDEX_FILE).is_file():
        if path.is_dir() and any(path.glob("model*-of-*.safetensors")):
            raise FileNotFoundError(f"{path} has shards, but no {INDEX_FILE}; fetch the checkpoint again")
        return None
    weight_map = read_json(path / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{path / INDEX_FILE} has no weight_map; fetch the checkpoint again")
    for name, file in weight_map.items():
        # By name, not by where links lead: in the Hugging Face cache, every shard is a link out of its folder.
        if not isinstance(file, str) or PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise ValueError(f"{path / INDEX_FILE} puts {name} in {file!r}, outside its folder; do not trust it")
    return {name: path / file for name, file in weight_map.items()}
