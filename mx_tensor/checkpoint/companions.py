"""The files that go with a model's weights: configs, tokenizers, code, licences, and small modules in subfolders."""

import contextlib
import fnmatch
import glob
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .files.shards import CONFIG_FILE, SINGLE_FILE, read_json
from .layouts import LAYOUTS
from .reading import Checkpoint

CONFIGS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.spm", "*.codes", "LICENSE*", "NOTICE*")
"""Those that most models need: configs, tokenizers, chat templates and licences."""

_TENSORS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_OTHER_ENGINES = ("onnx", "onnx[._]data*", "gguf", "h5", "keras", "msgpack", "ot", "tflite", "nemo", "mlmodel")
# As the Hub's client takes patterns: * matches across folders too.
_UNWANTED = (
    *(".*", "*/.*", "*__pycache__/*", "*optimizer.pt", "*optimizer.bin"),
    *(f"*.{suffix}{index}" for suffix in _OTHER_ENGINES for index in ("", ".index.json")),
    *("*.mlpackage/*", "*.mlmodelc/*", "*openvino_model*", "model.ckpt.*"),
    *(
        f"{stem}{suffix}{index}"
        for name in ("model", "pytorch_model", "consolidated", "weights")
        for stem in (name, f"{name}.*", f"{name}-*-of-*", f"original/{name}*", f"metal/{name}")
        for suffix in _TENSORS
        for index in ("", ".index*.json")
    ),
)


class Companions(NamedTuple):
    """Paths within the checkpoint's folder."""

    carried: list[Path]
    doubtful: list[Path]
    """Left behind, though no name says that they should be."""


def unwanted(folder: Path) -> list[str]:
    """Patterns for the weights in any format, and for what tools keep. It needs only the folder's configs."""
    kind = _model_type(folder)
    copies = (file.parent for file in folder.glob(f"*/**/{CONFIG_FILE}") if kind and _model_type(file.parent) == kind)
    return [*_UNWANTED, *(f"{glob.escape(copy.relative_to(folder).as_posix())}/*" for copy in copies)]


def companions_of(source: Checkpoint) -> Companions:
    found, root = Companions([], []), source.path
    if not root.is_dir():
        return found
    kind, values = _model_type(root), sum(math.prod(source.shape(name)) for name in source.names)

    def walk(folder: Path, above: set[Path]) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(root).as_posix() + "/" * path.is_dir()
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in _UNWANTED):
                continue
            # Such as a step of training, an earlier result, or a link that leads round in a circle.
            if path.is_dir() and not (kind and _model_type(path) == kind) and path.resolve() not in above:
                yield from walk(path, above | {path.resolve()})
            else:
                yield path

    # These describe the weights as they were.
    stale = {root / CONFIG_FILE, *(root / name for layout in LAYOUTS for name in layout.own_files)}
    for path in walk(root, {root.resolve(), *root.resolve().parents}):
        has_twin = path.name == "pytorch_model.bin" and path.with_name(SINGLE_FILE).is_file()
        if has_twin or path in source.shards.metadata or path in stale:
            continue
        # With a byte for each of the model's values, it is likely to be the model again.
        is_large = path.suffix in _TENSORS and path.is_file() and path.stat().st_size >= values
        is_module = path.parent != root and any(path.parent.glob("*config.json"))
        is_carried = path.is_file() and (is_module or not is_large)
        (found.carried if is_carried else found.doubtful).append(path.relative_to(root))
    return found


def _model_type(folder: Path) -> object:
    with contextlib.suppress(OSError, ValueError):
        return read_json(folder / CONFIG_FILE).get("model_type")
    return None
