"""A checkpoint in any layout, as tensors by name."""

import json
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import torch

from ..common.messages import listed
from ..numerics.formats import DENSE_DTYPES
from .layouts import compressed_tensors, gpt_oss, native
from .layouts.packed import Packed
from .paths import expanded
from .shards import INDEX_FILE, SINGLE_FILE, Shards, hides_newer_shards, read_json
from .strays import strays

CONFIG_FILE = "config.json"


class Checkpoint:
    """Opening one reads only headers, and checks all that can be checked without a model."""

    def __init__(
        self, path: str | os.PathLike[str], files: Sequence[Path] | None = None, wanted: Container[str] = ()
    ) -> None:
        """`wanted` are the names of a model's own tensors, which are not taken for the parts of a quantized weight."""
        self.path = expanded(path)
        self.shards = Shards(self.path, files)
        folder = self.path if self.path.is_dir() else self.path.parent
        # A file of ours stands alone. Another may be the only shard of a model, whose config is beside it.
        is_ours = any(native.NAME in fields for fields in self.shards.metadata.values())
        has_config = (folder / CONFIG_FILE).is_file() and (self.path.is_dir() or not is_ours)
        self.config: dict[str, Any] = read_json(folder / CONFIG_FILE) if has_config else {}
        if not isinstance(quantization := self.config.get("quantization_config") or {}, dict):
            raise ValueError(
                f"the quantization_config of {folder / CONFIG_FILE} must be an object, not {quantization!r}. For "
                f"weights that mx_tensor saved, write {json.dumps(native.quantization_config())}; for dense ones, "
                "remove it"
            )
        method = quantization.get("quant_method")
        named = self.config.get("transformers_weights")
        if self.path.is_dir() and not files and named not in (None, SINGLE_FILE, INDEX_FILE):
            raise ValueError(
                f"{folder / CONFIG_FILE} has transformers read {named!r}, which mx_tensor would not; load the model "
                "with transformers, and call its save_pretrained"
            )

        self.packed: dict[str, Packed]
        self.ties: dict[str, str] = {}
        if method == compressed_tensors.NAME:
            self.packed = compressed_tensors.read(self.shards, quantization, self.dtype)
        elif method == gpt_oss.QUANT_METHOD:
            method, self.packed = gpt_oss.NAME, gpt_oss.read(self.shards, self.dtype)
        elif method is None and self.config and not is_ours and gpt_oss.has_blocks(self.shards):
            raise ValueError(
                f"{self.path} has experts in the gpt-oss layout, but its {CONFIG_FILE} does not say so; "
                'add "quantization_config": {"quant_method": "mxfp4"}'
            )
        elif method in (None, native.NAME):
            native.check_version(quantization.get("version", native.VERSION), folder / CONFIG_FILE)
            self.packed, self.ties = native.read(self.shards)
        else:
            raise ValueError(
                f"{self.path} is quantized by {method!r}; mx_tensor reads its layout, compressed-tensors and gpt-oss"
            )
        if method and not self.packed and (folder / INDEX_FILE).is_file() and (folder / SINGLE_FILE).is_file():
            raise ValueError(f"{folder / SINGLE_FILE} is dense, and hides the quantized shards beside it; remove it")
        if self.path.is_dir() and not files and hides_newer_shards(folder):
            raise ValueError(f"{folder / SINGLE_FILE} hides the newer shards beside it; remove whichever is stale")
        # What we wrote is a model's own state, whatever its names, and native.read has checked it.
        is_native = is_ours and method in (None, native.NAME)
        if not is_native and (unused := list(strays(self.shards, self.packed, wanted, bool(self.config)))):
            raise ValueError(f"{self.path} has {listed(unused)}, which nothing would use: {self._why_unused(method)}")
        self.layout = (method or native.NAME) if self.packed else None
        parts = {part: name for name, packed in self.packed.items() for part in (packed.data_name, packed.scale_name)}
        self.names = list(dict.fromkeys(parts.get(name, name) for name in self.shards.tensors))
        """In the order of the files, and without those that are tied to another."""

    def _why_unused(self, method: str | None) -> str:
        if method:
            return f"the layout {method}, which its {CONFIG_FILE} names, has no such parts; fetch the checkpoint again"
        if self.config:
            return f"it is quantized, but its {CONFIG_FILE} has no quantization_config; restore that, or export again"
        return f"it is quantized, but no {CONFIG_FILE} says how; put the model's own beside it"

    @property
    def dtype(self) -> torch.dtype:
        """The one that the config names."""
        named = f"torch.{self.config.get('dtype') or self.config.get('torch_dtype')}"
        return next((dtype for dtype in DENSE_DTYPES if str(dtype) == named), torch.bfloat16)

    def sources(self) -> dict[str, str]:
        """For every name, tied ones too, the name to read."""
        return {name: name for name in self.names} | self.ties

    def dense_config(self) -> dict[str, Any]:
        return {key: value for key, value in self.config.items() if key != "quantization_config"}

    def shape(self, name: str) -> tuple[int, ...]:
        return self.packed[name].shape if name in self.packed else self.shards.tensors[name].shape

    def read(self, name: str) -> torch.Tensor:
        """An MXTensor if it is packed."""
        if name not in self.packed:
            return self.shards.read(name)
        packed = self.packed[name]
        return packed.assemble(self.shards.read(packed.data_name), self.shards.read(packed.scale_name))
