"""One checkpoint folder written from another, a tensor at a time, with the files that go with it."""

import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.companions import CONFIGS, Companions, companions_of
from ...checkpoint.files.paths import destination, holds_any
from ...checkpoint.files.shards import ADAPTER_CONFIG, CONFIG_FILE
from ...checkpoint.files.staging import staged_folder
from ...checkpoint.layouts.layout import Json, Layout, Tensors, dtype_of
from ...checkpoint.reading import Checkpoint
from ...checkpoint.writing import MOST_SHARD_BYTES, write_json, write_shards
from ...common.messages import listed
from ...common.progress import progress
from .completeness import check_complete
from .names import InModel, model_names
from .pretrained import class_and_config
from .stacking import Stack, read


def empty_model(source: Checkpoint) -> Any:
    model_class, config = class_and_config(source)
    with torch.device("meta"):
        return model_class(config).to(dtype_of(source.config))


def model_without_data(source: Checkpoint) -> tuple[Any, dict[str, InModel]]:
    """Dense and on the meta device, with its name for each of the source's tensors. Raises if any is lacking."""
    if not source.path.is_dir():
        raise ValueError(f"{source.path} is a file; give the model's folder")
    model = empty_model(source)
    in_model = model_names(model, list(source.sources))
    check_complete(model, source, {name: in_model[name] for name in source.names})
    return model, in_model


def companions_apart_from(source: Checkpoint, out: Path) -> Companions:
    """Raises if writing to `out` could replace any file of the source's. It may lie above or below the source."""
    (carried, doubtful), target = companions_of(source), destination(out)
    files = [*source.shards.metadata, source.path / CONFIG_FILE, *(source.path / name for name in carried)]
    if holds_any({target, *((target / name).parent for name in carried)}, filter(Path.exists, files)):
        raise ValueError(f"{out} holds the source, which would be lost; give another folder")
    return Companions(carried, [name for name in doubtful if destination(source.path / name) != target])


def rewrite(
    source: Checkpoint,
    companions: Companions,
    out: Path,
    layout: Layout,
    config: Json,
    convert: Callable[[str, torch.Tensor], Tensors],
    doing: str,
    sources: Mapping[str, str | Stack] | None = None,
    decoded_as: torch.dtype | None = None,
) -> int:
    """`convert` is given the name and the value of each tensor, and gives those to write for it.

    `sources` are what to read, if not the source's own. Weights that are read as dense are in the dtype `decoded_as`,
    or else in the config's.
    """
    to_read = sources or source.sources
    shard_bytes = min(max(file.stat().st_size for file in source.shards.metadata), MOST_SHARD_BYTES)
    if not config:
        shard_bytes = MOST_SHARD_BYTES  # Only a transformers model is likely to have a reader for shards.
    # A plain checkpoint cannot name its ties, so each tied name gets its own copy.
    names = progress(list(to_read), doing)
    tensors = (each for name in names for each in convert(name, read(source, to_read[name], decoded_as)).items())
    with staged_folder(out) as staged:
        # These first, so that one which cannot be read is found before the long work.
        for name in companions.carried:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.path / name, staged / name)
        written = write_shards(staged, tensors, layout, shard_bytes)
        if config:
            write_json(staged / CONFIG_FILE, config)
        new = {ADAPTER_CONFIG, *(file.name for file in staged.iterdir())}  # An adapter has a warning of its own.
    if companions.doubtful:
        warnings.warn(
            f"left out {listed(map(str, companions.doubtful))}, as a second copy of the model or a broken link; "
            f"copy to {out} any that is needed",
            stacklevel=2,
        )
    if left := {file.name for pattern in (*CONFIGS, "*.py") for file in destination(out).glob(pattern)} - new:
        warnings.warn(f"{out} still has its own {listed(left)}; remove what belongs to another model", stacklevel=2)
    return written
