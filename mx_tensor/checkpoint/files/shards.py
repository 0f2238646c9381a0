"""Reading safetensors: one file, or a folder of shards with an index."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy
import torch
from safetensors import SafetensorError, safe_open

CONFIG_FILE = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
_MOST_JSON_BYTES = 256 * 2**20
STORED_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}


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


@dataclasses.dataclass
class Headers:
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[Path, dict[str, str]]

    @property
    def folder(self) -> Path:
        """Where the configs are."""
        return self.path if self.path.is_dir() else self.path.parent

    def header(self, name: str) -> Stored:
        if name not in self.tensors:
            raise ValueError(f"{name} is missing from the checkpoint; fetch or save it again")
        return self.tensors[name]


class Shards(Headers):
    """The headers of a checkpoint's files. Opening them checks that none is cut short.

    Tensors are read by their offsets. safetensors parses a whole header whenever it opens a file, and keeps all that
    it has read in memory until it closes it.
    """

    def __init__(self, path: Path, files: Sequence[Path] | None = None) -> None:
        """`files` are those to read, if another library has already chosen among the folder's."""
        super().__init__(path, {}, {})
        self._spans: dict[str, tuple[int, int]] = {}
        self._versions: dict[Path, tuple[int, int]] = {}
        index = None if files else index_of(path)
        for file in files or (sorted(set(index.values())) if index else [_single_file(path)]):
            self._read_header(file)
        for name, file in (index or {}).items():
            if name not in self.tensors:
                raise ValueError(f"the index puts {name} in {file}, which lacks it; fetch the checkpoint again")

    def _read_header(self, file: Path) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"there is no file {file}; a checkpoint is a safetensors file or a folder of them")
        with file.open("rb") as opened:
            try:
                with safe_open(file, "pt"):  # It checks the header against the format and the file's size.
                    length = int.from_bytes(opened.read(8), "little")
                    header = json.loads(opened.read(length))
            except SafetensorError as error:
                if opened.read(4) == b"GGUF":
                    raise ValueError(
                        f"{file} is a GGUF file, which mx_tensor writes but does not read; give the folder that it "
                        "was made from, or open it with llama.cpp"
                    ) from None
                raise ValueError(
                    f"{file} is cut short or is not safetensors ({error}); fetch or save it again"
                ) from None
            self._versions[file] = _version(opened.fileno())
        self.metadata[file] = header.pop("__metadata__", None) or {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if name in self.tensors:
                raise ValueError(f"{name} is in both {self.tensors[name].file} and {file}; remove the stale one")
            start, end = entry["data_offsets"]
            self.tensors[name] = Stored(file, entry["dtype"], tuple(entry["shape"]))
            self._spans[name] = 8 + length + start, end - start

    def read(self, name: str) -> torch.Tensor:
        """As it is stored, in memory of its own."""
        (file, dtype, shape), (offset, size) = self.tensors[name], self._spans[name]
        if dtype not in STORED_DTYPES:
            raise ValueError(f"{name} is {dtype}, which torch lacks; start from a checkpoint in floats")
        with file.open("rb") as opened:
            data = numpy.fromfile(opened, numpy.uint8, size, offset=offset)
            if _version(opened.fileno()) != self._versions[file]:
                raise OSError(f"{file} changed while it was being read; try again")
        # A tensor on numpy's memory could not be resized.
        raw = torch.empty(size, dtype=torch.uint8, device="cpu").copy_(torch.from_numpy(data))
        shape = (*shape[:-1], shape[-1] // 2) if dtype == "F4" else shape
        return raw.view(STORED_DTYPES[dtype]).view(shape).detach()


def _single_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (file := path / SINGLE_FILE).is_file():
        return file
    if (path / ADAPTER_CONFIG).is_file():
        cure = "that folder holds an adapter, so give its base model, or merge the two and save that"
    elif any(path.glob("pytorch_model*.bin")):
        cure = "pickled weights are never read, so load the model with transformers, and call its save_pretrained"
    elif other := min(path.glob("*.safetensors"), default=None):
        cure = f"for weights under another name, give their file, such as {other}"
    else:
        return file
    raise FileNotFoundError(f"there is no file {file}; {cure}")


def weight_files(folder: Path, variant: str | None = None) -> set[Path]:
    """Those with the names that transformers gives to weights and their index."""
    tag = "" if variant is None else re.escape(f".{variant}")
    names = re.compile(rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json")
    return {file for file in folder.glob("model*") if names.fullmatch(file.name)}


def hides_newer_shards(folder: Path) -> bool:
    """Some writers, such as accelerate, leave an old single file beside their shards, and readers prefer it."""
    single = folder / SINGLE_FILE
    with contextlib.suppress(OSError, ValueError):
        if single.stat().st_mtime_ns < (folder / INDEX_FILE).stat().st_mtime_ns:
            files = set(read_index(folder).values())
            return single not in files and all(file.is_file() for file in files)
    return False


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def index_of(path: Path) -> dict[str, Path] | None:
    """The file of each tensor, if an index says which files make up the checkpoint in this folder."""
    if (path / SINGLE_FILE).is_file():
        # As in transformers, a single file wins over an index beside it, unless that has it as one shard of several.
        with contextlib.suppress(OSError, ValueError):
            if {path / SINGLE_FILE} < set((index := read_index(path)).values()):
                return index
        return None
    if not (path / INDEX_FILE).is_file():
        if path.is_dir() and any(path.glob("model*-of-*.safetensors")):
            raise FileNotFoundError(f"{path} has shards, but no {INDEX_FILE}; fetch the checkpoint again")
        return None
    return read_index(path)


def read_index(path: Path, index: str = INDEX_FILE) -> dict[str, Path]:
    weight_map = read_json(path / index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{path / index} has no weight_map; fetch the checkpoint again")
    for name, file in weight_map.items():
        # By name, not by where links lead: in the Hugging Face cache, every shard is a link out of its folder.
        if not isinstance(file, str) or PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise ValueError(f"{path / index} puts {name} in {file!r}, outside its folder; do not trust it")
    return {name: path / file for name, file in weight_map.items()}
