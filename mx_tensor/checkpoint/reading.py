"""A checkpoint in any layout, as tensors by name."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

import torch

from ..common.messages import listed
from .files.paths import expanded
from .files.shards import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, Shards, hides_newer_shards, read_json
from .layouts import LAYOUTS, NATIVE, layout_of_method, native
from .layouts.layout import Contents, Decoded, Json, Layout, Packed, quantization_of
from .strays import strays


class Checkpoint:
    """Opening one reads no weights, and checks all that can be checked without a model."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        files: Sequence[Path] | None = None,
        wanted: Container[str] = (),
        warns: bool = True,
    ) -> None:
        """`wanted` are the names of a model's own tensors, which are not taken for the parts of a quantized weight.

        It `warns` of what it does otherwise than the checkpoint's own engines.
        """
        self.path = expanded(path)
        self.shards = Shards(self.path, files)
        folder = self.shards.folder
        # A file of ours stands alone. Another may be the only shard of a model, whose config is beside it.
        is_ours = NATIVE.recognises(self.shards, {})
        has_config = (folder / CONFIG_FILE).is_file() and (self.path.is_dir() or not is_ours)
        self.config: Json = read_json(folder / CONFIG_FILE) if has_config else {}
        if not isinstance(quantization := quantization_of(self.config), dict):
            raise ValueError(
                f"the quantization_config of {folder / CONFIG_FILE} must be an object, not {quantization!r}. For "
                f"weights that mx_tensor saved, write {json.dumps(native.QUANTIZATION_CONFIG)}; for dense ones, "
                "remove it"
            )
        method = quantization.get("quant_method")
        named = self.config.get("transformers_weights")
        if self.path.is_dir() and not files and named not in (None, SINGLE_FILE, INDEX_FILE):
            raise ValueError(
                f"{folder / CONFIG_FILE} has transformers read {named!r}, which mx_tensor would not; load the model "
                "with transformers, and call its save_pretrained"
            )

        self.layout = self._layout(method)
        weights, self.ties, skipped, caveats = Contents(*self.layout.read(self.shards, self.config))
        self.packed = {name: weight for name, weight in weights.items() if isinstance(weight, Packed)}
        self.decoded = {name: weight for name, weight in weights.items() if isinstance(weight, Decoded)}
        """The quantized weights that are kept dense."""
        if self.decoded and not self.packed and self.path.is_dir():
            raise ValueError(
                f"no weight of {self.path} is in a format of mx_tensor's: {'; '.join(self._why_dense())}. Load it "
                "with the library that wrote it, or quantize the original model"
            )
        parts = {part: name for name, weight in weights.items() for part in weight.parts}
        if method and not self.packed and (folder / INDEX_FILE).is_file() and (folder / SINGLE_FILE).is_file():
            raise ValueError(f"{folder / SINGLE_FILE} is dense, and hides the quantized shards beside it; remove it")
        if self.path.is_dir() and not files and hides_newer_shards(folder):
            raise ValueError(f"{folder / SINGLE_FILE} hides the newer shards beside it; remove whichever is stale")
        # What we wrote is a model's own state, whatever its names, and native.read has checked it.
        is_native = is_ours and self.layout is NATIVE
        if not is_native and (unused := list(strays(self.shards, {*parts, *skipped}, wanted, bool(self.config)))):
            raise ValueError(f"{self.path} has {listed(unused)}, which nothing would use: {self._why_unused(method)}")
        self.names = list(dict.fromkeys(parts.get(name, name) for name in self.shards.tensors if name not in skipped))
        """In the order of the files, and without those that are tied to another."""
        self.sources = {name: name for name in self.names} | self.ties
        """For every name, tied ones too, the name to read."""
        dense = [
            f"{why}; such a weight is kept dense, and any dtype below float32 rounds it" for why in self._why_dense()
        ]
        for caveat in [*dense, *caveats] if warns else ():
            warnings.warn(caveat, stacklevel=2)

    def _why_dense(self) -> list[str]:
        names = defaultdict(list)
        for name, weight in self.decoded.items():
            names[weight.reason].append(name)
        return [f"{listed(some)} {'have' if some[1:] else 'has'} {reason}" for reason, some in names.items()]

    def _layout(self, method: object) -> Layout:
        """A dense checkpoint is in ours."""
        if method is None:
            return next((layout for layout in LAYOUTS if layout.recognises(self.shards, self.config)), NATIVE)
        if (layout := layout_of_method(method)) is None:
            known = ", ".join(layout.name for layout in LAYOUTS)
            raise ValueError(f"{self.path} is quantized by {method!r}; mx_tensor reads the layouts {known}")
        return layout

    def _why_unused(self, method: object) -> str:
        if method or self.layout is not NATIVE:
            name = self.layout.name + (f", which its {CONFIG_FILE} names," if method else "")
            return f"the layout {name} has no such parts; fetch the checkpoint again"
        if self.config:
            return f"it is quantized, but its {CONFIG_FILE} has no quantization_config; restore that, or export again"
        return f"it is quantized, but no {CONFIG_FILE} says how; put the model's own beside it"

    def dense_config(self) -> Json:
        stale = ("quantization_config", *self.layout.own_fields)
        return {key: value for key, value in self.config.items() if key not in stale}

    def shape(self, name: str) -> tuple[int, ...]:
        return (self.packed.get(name) or self.decoded.get(name) or self.shards.tensors[name]).shape

    def read(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An MXTensor if it is packed. One that is decoded is rounded to `dtype`, or else to the config's."""
        if (weight := self.decoded.get(name)) is not None:
            return weight.decode(*map(self.shards.read, weight.parts)).to(dtype or weight.dtype)
        if name not in self.packed:
            return self.shards.read(name)
        return self.packed[name].assemble(*map(self.shards.read, self.packed[name].parts))


def declared_layout(folder: Path) -> Layout | None:
    """By the folder's config alone. Those that we only read are another library's business."""
    quantization = quantization_of(read_json(folder / CONFIG_FILE)) if (folder / CONFIG_FILE).is_file() else {}
    layout = layout_of_method(quantization.get("quant_method")) if isinstance(quantization, dict) else None
    return layout if layout and layout.is_written else None
