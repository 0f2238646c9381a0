"""Converts a transformers checkpoint to another, a tensor at a time, without ever holding the model."""

import functools
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.companions import CONFIGS, Companions, companions_of
from ...checkpoint.files.paths import destination, holds_any
from ...checkpoint.files.shards import ADAPTER_CONFIG, CONFIG_FILE
from ...checkpoint.files.staging import staged_folder
from ...checkpoint.layouts import NATIVE
from ...checkpoint.layouts.layout import Export, Json, Layout, dtype_of
from ...checkpoint.modules import without_ties
from ...checkpoint.reading import Checkpoint
from ...checkpoint.writing import MOST_SHARD_BYTES, write_json, write_shards
from ...common.messages import listed
from ...common.progress import progress
from ...numerics.formats import DENSE_DTYPES
from ...tensor.convert import cast_like
from ...tensor.core import MXTensor
from ...workflow.layers.holders import layers_of
from ...workflow.patterns import Configs
from ...workflow.quantize import quantize_
from ...workflow.weights import is_finite
from .completeness import check_complete
from .internals import revert_weight_conversion
from .loading import are_ours
from .names import InModel, model_names
from .pretrained import class_and_config


def quantize_checkpoint(
    source: Checkpoint, out: Path, configs: Configs, layout: Layout, calibrate: Callable[[], dict[str, MXTensor]] = dict
) -> tuple[int, int]:
    """Chooses layers as quantize_ does, on a model without data. Gives the weights packed and the bytes written.

    `calibrate` gives packed weights by their names in the model. It is slow, so it is called once all else is in order.
    """
    companions = _companions_apart_from(source, out)
    if not source.path.is_dir():
        raise ValueError(f"{source.path} is a file; give the model's folder")
    if source.packed:
        raise ValueError(f"{source.path} is already quantized; start from the original, or dequantize it first")
    model_class, config = class_and_config(source)
    with torch.device("meta"):
        model = model_class(config).to(dtype_of(source.config))
    in_model = model_names(model, source.names)
    check_complete(model, source, in_model)
    quantize_(model, configs)
    tensors, ties = without_ties(model.state_dict(keep_vars=True), allow_meta=True)

    plan = {}
    for name, (model_name, is_reshaped) in in_model.items():
        if not is_reshaped and isinstance(like := tensors.get(ties.get(model_name, model_name)), MXTensor):
            plan[name] = like
    planned = {id(like) for like in plan.values()}
    for model_name, pieces in _pieces_of_experts(model, source, tensors, in_model).items():
        plan |= pieces
        planned.add(id(tensors[model_name]))
    for layer in layers_of(model):
        if isinstance(like := tensors.get(layer.full_name), MXTensor) and id(like) not in planned:
            warnings.warn(f"{layer.name} stays dense: the checkpoint stores it in another shape", stacklevel=2)
            tensors[layer.full_name] = like.dequantize()
    if not plan:
        raise ValueError(f"no layer of {source.path} is left to quantize")
    # The source may have tensors that the model does not, such as a head for drafting tokens.
    stored = {name: torch.empty(source.shape(name), device="meta") for name in source.names} | plan
    fields = source.config | {"quantization_config": layout.quantization_config(Export(model, tensors, stored, ties))}

    calibrated = functools.cache(calibrate)

    def convert(name: str, t: torch.Tensor) -> torch.Tensor:
        if name not in plan:
            return t
        if t.dtype not in DENSE_DTYPES or not is_finite(t):
            problem = "holds NaN or Inf" if t.dtype in DENSE_DTYPES else f"is {t.dtype}"
            raise ValueError(f"{name} {problem}; leave it out with --skip")
        packed = None if in_model[name].is_reshaped else calibrated().get(in_model[name].name)
        return cast_like(plan[name], t) if packed is None else packed.to(t.dtype)

    return len(plan), _rewrite(source, companions, out, layout, fields, convert)


def _pieces_of_experts(
    model: Any, source: Checkpoint, tensors: dict[str, torch.Tensor], in_model: dict[str, InModel]
) -> dict[str, dict[str, MXTensor]]:
    """For each packed stack that the checkpoint splits or transposes, what its tensors there are to be like.

    Splitting the packed stack as transformers would to save it shows where each piece has its blocks. A stack is left
    out unless every piece keeps them whole, since only then does it load packed.
    """
    stacks = {layer.full_name for layer in layers_of(model) if layer.is_experts and isinstance(layer.tensor, MXTensor)}
    names = [name for name, found in in_model.items() if found.is_reshaped and found.name in stacks]
    prefix = f"{model.base_model_prefix}."
    saved = revert_weight_conversion(model, dict(tensors)) if names else {}
    saved = {name.removeprefix(prefix): t for name, t in saved.items()}
    pieces: dict[str, dict[str, Any]] = {}
    for name in names:
        like = saved.get(name.removeprefix(prefix))
        if like is not None and like.shape != source.shape(name):
            # Some models take a stack either way round, and tell by its shape.
            like = like.mT
        fits = isinstance(like, MXTensor) and like._spec.window is None and like.shape == source.shape(name)
        pieces.setdefault(in_model[name].name, {})[name] = like if fits else None
    return {stack: own for stack, own in pieces.items() if all(like is not None for like in own.values())}


def dequantize_checkpoint(source: Checkpoint, out: Path) -> int:
    """Gives the bytes written."""
    companions = _companions_apart_from(source, out)
    if not source.packed:
        raise ValueError(f"{source.path} has no packed weights")

    def convert(_: str, t: torch.Tensor) -> torch.Tensor:
        return t.dequantize() if isinstance(t, MXTensor) else t

    written = _rewrite(source, companions, out, NATIVE, source.dense_config(), convert)
    if packed := [str(name) for name in companions.carried if are_ours([source.path / name])]:
        warnings.warn(f"copied {listed(packed)} still packed; dequantize each such file on its own", stacklevel=2)
    return written


def _companions_apart_from(source: Checkpoint, out: Path) -> Companions:
    """Raises if writing to `out` could replace any file of the source's. It may lie above or below the source."""
    (carried, doubtful), target = companions_of(source), destination(out)
    files = [*source.shards.metadata, source.path / CONFIG_FILE, *(source.path / name for name in carried)]
    if holds_any({target, *((target / name).parent for name in carried)}, filter(Path.exists, files)):
        raise ValueError(f"{out} holds the source, which would be lost; give another folder")
    return Companions(carried, [name for name in doubtful if destination(source.path / name) != target])


def _rewrite(
    source: Checkpoint, companions: Companions, out: Path, layout: Layout, config: Json, convert: Callable[..., Any]
) -> int:
    """`convert` is given the name and the value of each tensor."""
    shard_bytes = min(max(file.stat().st_size for file in source.shards.metadata), MOST_SHARD_BYTES)
    if not config:
        shard_bytes = MOST_SHARD_BYTES  # Only a transformers model is likely to have a reader for shards.
    # A plain checkpoint cannot name its ties, so each tied name gets its own copy.
    sources, doing = source.sources, "dequantizing" if source.packed else "quantizing"
    tensors = ((name, convert(name, source.read(sources[name]))) for name in progress(list(sources), doing))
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
