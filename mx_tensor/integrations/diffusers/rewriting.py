"""`mx-tensor quantize` and `dequantize`, for the folder of a diffusers model or pipeline. No model is ever held."""

import functools
import math
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...checkpoint.companions import CONFIGS, Companions, companions_of
from ...checkpoint.diffusers_folders import DIFFUSERS_STEM, DiffusersFolder, Weights, no_safetensors, stem_of
from ...checkpoint.files.paths import destination, holds_any
from ...checkpoint.files.shards import CONFIG_FILE, INDEX_FILE, STORED_DTYPES, read_json, weight_files
from ...checkpoint.files.staging import staged_folder
from ...checkpoint.layouts import NATIVE, native
from ...checkpoint.layouts.layout import Json, Layout, Tensors
from ...checkpoint.reading import Checkpoint
from ...checkpoint.writing import write_json
from ...common.messages import listed
from ...tensor.convert import tensor_scale_of
from ...tensor.core import MXTensor
from ...workflow.config import MXInferenceConfig
from ...workflow.patterns import Configs, Patterns, as_patterns, pattern_for
from ...workflow.quantize import quantize_
from ...workflow.selection import select
from ...workflow.weights import cast_weight
from ..on_load import Plan
from ..safetensors import FOR_LOAD_FILE
from ..transformers import convert, packing
from ..transformers.rewriting import model_without_data, rewrite
from .internals import stored_names

_BY_DEFAULT = re.compile("transformer|unet|text_encoder|^prior$|^decoder$")
"""The components that hold nearly all of a pipeline's linear layers. An autoencoder is small, and easily hurt."""

Writer = Callable[[Path], int]
"""Writes a model to a folder, under transformers' names for files. Gives the bytes of its tensors."""


def model_to_quantize(
    source: DiffusersFolder, out: Path, configs: Configs, layout: Layout, is_calibrated: bool
) -> nn.Module:
    """Without data, for the names of its layers. Raises for options that diffusers cannot take."""
    if layout is not NATIVE:
        raise ValueError(f"diffusers reads only the layout {NATIVE.name}; leave --layout out")
    if is_calibrated:
        raise ValueError("a text cannot calibrate a diffusers model; give quantize_ a calibration that runs it")
    return _whole(_chosen(source, as_patterns(configs))[0])


def quantize_checkpoint(
    source: DiffusersFolder, out: Path, configs: Configs, layout: Layout, calibrate: Callable[[], Any] = dict
) -> tuple[Counter[str], int]:
    """After `model_to_quantize`. Gives how many weights were packed in each format, and the bytes written."""
    models, patterns = _chosen(source, as_patterns(configs))
    counts: Counter[str] = Counter()

    def write(name: str, own: Patterns, folder: Path) -> int:
        if source.weights[name].stem == DIFFUSERS_STEM:
            count, size = _quantize_model(source.models[name], folder, own)
        else:
            count, size = packing.quantize_checkpoint(source.models[name], folder, own, NATIVE)
        counts.update(count)
        return size

    writers: dict[str, Writer] = {
        name: functools.partial(write, name, own) for name, own in _by_component(models, patterns).items()
    }
    if not writers:
        raise ValueError(f"no layer of {source.path} is left to quantize")
    size = _write(source, out, writers)
    return counts, size


def _chosen(source: DiffusersFolder, patterns: Patterns) -> tuple[dict[str, nn.Module], Patterns]:
    """The models to quantize, without data, and the patterns that do not just leave a component out."""
    left = {name for name in source.components if name in patterns and patterns[name] is None}
    patterns = {pattern: config for pattern, config in patterns.items() if pattern not in left}
    named = {"", *(pattern.partition(".")[0] for pattern, config in patterns.items() if config is not None)}
    models = {}
    for name in source.components:
        if name in left or not (name in named or _BY_DEFAULT.search(name)) or not stem_of(source.path / name):
            continue
        if (model := source.models.get(name)) is None:
            raise no_safetensors(source.path / name)
        if model.packed:
            raise ValueError(f"{model.path} is already quantized; start from the original, or dequantize it first")
        is_diffusers = source.weights[name].stem == DIFFUSERS_STEM
        models[name] = (_diffusers_model if is_diffusers else model_without_data)(model)[0]
    return models, patterns


def _whole(models: dict[str, nn.Module]) -> nn.Module:
    return models[""] if "" in models else nn.ModuleDict(models)


def _by_component(models: dict[str, nn.Module], patterns: Patterns) -> dict[str, Patterns]:
    """For each model that has layers to pack, their configs. Patterns see a pipeline's layers as "unet.mid_block"."""
    whole = _whole(models)
    found: dict[str, Patterns] = defaultdict(dict)
    for candidate in select(whole, patterns, None):
        if isinstance(candidate.outcome, MXInferenceConfig):
            name = candidate.layers[0].name
            component, name = ("", name) if "" in models else name.split(".", 1)
            found[component][pattern_for(name)] = candidate.outcome
    quantize_(whole, patterns)  # For its warnings.
    return found


def _diffusers_model(source: Checkpoint) -> tuple[nn.Module, dict[str, str]]:
    """Dense and on the meta device, with the source's name for each of its tensors. Raises if any is lacking."""
    try:
        import accelerate
        import diffusers
    except ImportError:
        raise ImportError("this needs diffusers and accelerate: pip install diffusers accelerate") from None
    model_class: Any = getattr(diffusers, class_name := str(source.config["_class_name"]), None)
    if diffusers.ModelMixin not in getattr(model_class, "__mro__", ()):
        raise ValueError(f"diffusers has no model {class_name!r}, and code in a checkpoint is never run; upgrade it")
    with accelerate.init_empty_weights():
        model = model_class.from_config(source.dense_config())
    model.bfloat16()  # Whether a layer would shrink depends on the dtype, which a config does not give.
    stored = stored_names(model, source.sources)
    state = model.state_dict()
    if lacking := state.keys() - stored.keys():
        raise ValueError(f"{source.path} lacks {listed(lacking)}, which {class_name} needs; fetch or save it again")
    if unfit := [name for name, t in state.items() if source.shape(source.sources[stored[name]]) != t.shape]:
        raise ValueError(f"in {source.path}, the shape of {listed(unfit)} does not fit {CONFIG_FILE}; correct that")
    return model, stored


def _quantize_model(source: Checkpoint, folder: Path, patterns: Patterns) -> tuple[Counter[str], int]:
    model, stored = _diffusers_model(source)
    plan, in_model = Plan.of(model, patterns), {theirs: name for name, theirs in stored.items()}

    def own_scale(name: str) -> torch.Tensor:
        axis, config = plan.weights[name]
        return tensor_scale_of(packing._checked(name, source.read(stored[name])), axis, config.hadamard)

    @functools.cache
    def shared_scale(names: tuple[str, ...]) -> torch.Tensor:
        return functools.reduce(torch.maximum, map(own_scale, names))

    def pack(theirs: str, t: torch.Tensor) -> Tensors:
        if (name := in_model[theirs]) not in plan.weights:
            return {name: t}
        scale = shared_scale(plan.groups[name].names) if name in plan.groups else None
        return {name: cast_weight(packing._checked(name, t), *plan.weights[name], scale)}

    like = {name: cast_weight(model.get_parameter(name), *how) for name, how in plan.weights.items()}
    config = source.config | {"quantization_config": native.quantization_config(like)}
    return Counter(t.format.value for t in like.values()), _rewrite_model(source, config, pack, "quantizing", folder)


def dequantize_checkpoint(source: DiffusersFolder, out: Path) -> int:
    """Gives the bytes written."""
    if not source.packed:
        raise ValueError(f"{source.path} has no packed weights")

    def unpack(name: str, t: torch.Tensor) -> Tensors:
        return {name: t.dequantize() if isinstance(t, MXTensor) else t}

    def write(name: str, folder: Path) -> int:
        model = source.models[name]
        if source.weights[name].stem == DIFFUSERS_STEM:
            return _rewrite_model(model, model.dense_config(), unpack, "dequantizing", folder)
        return convert.dequantize_checkpoint(model, folder)

    return _write(source, out, {name: functools.partial(write, name) for name, m in source.models.items() if m.packed})


def _rewrite_model(
    source: Checkpoint, config: Json, each: Callable[[str, torch.Tensor], Tensors], doing: str, folder: Path
) -> int:
    # The others are the same weights, in other variants and formats.
    companions = (
        [file for file in files if not file.name.startswith(DIFFUSERS_STEM)] for files in companions_of(source)
    )
    return rewrite(source, Companions(*companions), folder, FOR_LOAD_FILE, config, each, doing)


def _write(source: DiffusersFolder, out: Path, writers: dict[str, Writer]) -> int:
    """Components without a writer are copied. A pipeline's folder may hold much else, such as itself in one file."""
    target = destination(out)
    if holds_any({target, *(target / name for name in source.components)}, source.shards.metadata):
        raise ValueError(f"{out} holds the source, which would be lost; give another folder")
    size = sum(_stored_bytes(model) for name, model in source.models.items() if name not in writers)
    with staged_folder(out) as staged:
        size += _fill(staged, source, writers)
        written = {target / file.relative_to(staged) for file in staged.rglob("*")}
    # diffusers would read an old index in preference to a new file.
    for name, weights in source.weights.items():
        for file in weights.files_in(target / name) - written:
            file.unlink()
    return size


def _fill(staged: Path, source: DiffusersFolder, writers: dict[str, Writer]) -> int:
    if "" not in writers:
        files = {file for pattern in (*CONFIGS, "*.md", "*.py") for file in source.path.glob(pattern)}
        files |= {file for name in source.components if name not in writers for file in (source.path / name).rglob("*")}
        for file in filter(Path.is_file, files):
            (copy := staged / file.relative_to(source.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    size = 0
    for name, write in writers.items():
        size += write(staged / name)
        _rename(staged / name, source.weights[name])
    return size


def _rename(folder: Path, weights: Weights) -> None:
    """From transformers' names to the source's, so that the result loads as the source did."""
    files = weight_files(folder) - {folder / INDEX_FILE}
    names = {file.name: weights.file(file.stem.removeprefix("model")) for file in files}
    for old, new in names.items():
        (folder / old).rename(folder / new)
    if (folder / INDEX_FILE).is_file():
        index = read_json(folder / INDEX_FILE)
        (folder / INDEX_FILE).unlink()
        index["weight_map"] = {name: names[file] for name, file in index["weight_map"].items()}
        write_json(folder / weights.index_file, index)


def _stored_bytes(model: Checkpoint) -> int:
    return sum(math.prod(shape) * STORED_DTYPES[dtype].itemsize for _, dtype, shape in model.shards.tensors.values())
