"""The two ways in: a model in memory, and a checkpoint that is never held whole."""

import copy
import os
from pathlib import PurePath
from typing import Any

import torch
import transformers

from ....checkpoint.files.shards import ADAPTER_CONFIG, CONFIG_FILE, read_json
from ....checkpoint.modules import without_ties
from ....checkpoint.reading import Checkpoint
from ..completeness import check_complete
from ..exporting import check_packed, exportable
from ..names import model_names
from ..pretrained import class_and_config
from .families import Family, family_of
from .names import EMBEDDING, HEAD
from .writing import Source, check_destination, write


def export(model: Any, path: str | os.PathLike[str], tokenizer: Any = None) -> None:
    check_destination(path)
    source = source_of(model := exportable(model))
    check_packed(model)  # Only now, so that nobody quantizes a model that is then refused.
    if tokenizer is None and not model.name_or_path:
        raise ValueError(
            "a GGUF file holds the tokenizer, and this model was not loaded from a folder; give tokenizer="
        )
    write(source, path, model.name_or_path if tokenizer is None else tokenizer)


def source_of(model: Any) -> Source:
    family = family_of(type(model), model.config)
    tensors, ties = without_ties(model.state_dict())
    tensors |= {name: tensors[first] for name, first in ties.items() if (name, first) != (HEAD, EMBEDDING)}
    plain = _plain(family, model.config)
    for name, like in plain.state_dict().items():
        found = tensors.get(ties.get(name, name))
        if found is None or found.shape != like.shape:
            raise ValueError(
                f"the model's config gives it a {name} of shape {tuple(like.shape)}, which it lacks, and llama.cpp "
                "goes by the config; correct that, or use the layout mx_tensor"
            )
    stops = _stops(model.generation_config.eos_token_id, model.config)
    return Source(family, plain, list(tensors), tensors.__getitem__, PurePath(model.name_or_path).name, stops)


def convert(checkpoint: Checkpoint, path: str | os.PathLike[str], tokenizer: Any = None) -> int:
    folder = checkpoint.path
    check_destination(path)
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file; give the model's folder, with its {CONFIG_FILE} and its tokenizer")
    if (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"{folder} also holds an adapter, which GGUF would lose; merge it, or move it away")
    model_class, config = class_and_config(checkpoint)
    family = family_of(model_class, config)
    if not checkpoint.packed:
        raise ValueError(f"{folder} has no packed weights; quantize it first")
    plain = _plain(family, config)
    # Some checkpoints store the rotary frequencies, which follow from the config.
    names = [name for name in checkpoint.sources if not (".rotary_emb." in name and name.endswith("inv_freq"))]
    in_model = model_names(plain, names)
    check_complete(plain, checkpoint, {name: found for name, found in in_model.items() if name not in checkpoint.ties})
    stored = {name if found.is_reshaped else found.name: checkpoint.sources[name] for name, found in in_model.items()}
    # A tied pair may be stored under either name, or under both.
    embedding = stored.setdefault(EMBEDDING, stored.get(HEAD, ""))
    if (head := stored.get(HEAD)) == embedding or (
        head and config.tie_word_embeddings and torch.equal(checkpoint.read(head), checkpoint.read(embedding))
    ):
        del stored[HEAD]

    generation = folder / "generation_config.json"
    stops = _stops(read_json(generation).get("eos_token_id") if generation.is_file() else None, config)
    source = Source(family, plain, list(stored), lambda name: checkpoint.read(stored[name]), folder.name, stops)
    return write(source, path, folder if tokenizer is None else tokenizer)


def _plain(family: Family, config: Any) -> Any:
    with torch.device("meta"):
        return getattr(transformers, family.model_class)(copy.deepcopy(config))


def _stops(of_generation: int | list[int] | None, config: Any) -> list[int]:
    stops = config.eos_token_id if of_generation is None else of_generation
    return [stops] if isinstance(stops, int) else list(stops or ())
