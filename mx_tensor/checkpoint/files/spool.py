"""Writing safetensors a tensor at a time. The library wants all of a file's tensors at once, for its header."""

import json
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from .shards import STORED_DTYPES

_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}
_CHUNK_BYTES = 2**24


class _Entry(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    size: int


class Spool:
    """Keeps the tensors' bytes in the file `scratch`, until their header is known."""

    def __init__(self, scratch: BinaryIO) -> None:
        self._scratch = scratch
        self._entries: dict[str, _Entry] = {}

    def add(self, name: str, t: torch.Tensor) -> None:
        if t.dtype not in _NAMES:
            raise ValueError(f"{name} is {t.dtype}, which safetensors lacks; convert it")
        shape = list(t.shape)
        if _NAMES[t.dtype] == "F4":  # The format counts values, and torch pairs of them.
            shape[-1] *= 2
        self._entries[name] = _Entry(t.dtype, shape, self._scratch.tell(), t.nbytes)
        if t.numel():
            # A tensor of one element counts as contiguous, whatever its stride.
            values = t.detach().cpu().contiguous().as_strided([t.numel()], [1])
            self._scratch.write(values.view(torch.uint8).numpy().data)

    def write(self, path: Path, metadata: dict[str, str]) -> list[str]:
        """Empties the spool into a file. Gives the names in it."""
        # With the widest first, each is aligned for a reader that maps the file.
        entries = dict(sorted(self._entries.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))
        header: dict[str, object] = {"__metadata__": metadata}
        end = 0
        for name, (dtype, shape, _, size) in entries.items():
            header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, _, start, size in entries.values():
                self._scratch.seek(start)
                for done in range(0, size, _CHUNK_BYTES):
                    file.write(self._scratch.read(min(_CHUNK_BYTES, size - done)))
            file.flush()
            os.fsync(file.fileno())
        self._entries = {}
        self._scratch.seek(0)
        return list(entries)
