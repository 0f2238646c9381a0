"""Quantizes a transformers checkpoint, a tensor at a time, without ever holding the model."""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...checkpoint.layouts.layout import Export, Json, Layout, Tensors
from ...checkpoint.modules import without_ties
from ...checkpoint.reading import Checkpoint
from ...numerics.formats import DENSE_DTYPES
from ...tensor.convert import cast_like, tensor_scale_of
from ...tensor.core import MXTensor
from ...workflow.layers.holders import layers_of
from ...workflow.layers.siblings import joined_by_engines
from ...workflow.patterns import Configs
from ...workflow.quantize import quantize_
from ...workflow.weights import is_finite
from .internals import revert_weight_conversion
from .names import InModel, arrangement, model_names
from .rewriting import companions_apart_from, model_without_data, rewrite


class Packing(NamedTuple):
    """What a checkpoint would become, found on a model without data."""

    like: dict[str, MXTensor]
    """What each of the source's tensors that is to be packed will be like."""
    in_model: dict[str, InModel]
    arrange: Callable[[Tensors], Tensors]
    quantization: Json
    in_source: Callable[[Tensors], Tensors]
    """From a calibrated model's tensors to the source's that they stand for."""
    left_dense: list[str]
    """The layers that were chosen, but that the source stores in another shape."""


def model_to_quantize(source: Checkpoint, out: Path, configs: Configs, layout: Layout, is_calibrated: bool) -> Any:
    """Without data, for the names of its layers. Raises if the source cannot be quantized to `out`."""
    companions_apart_from(source, out)
    if source.packed:
        raise ValueError(f"{source.path} is already quantized; start from the original, or dequantize it first")
    return model_without_data(source)[0]


def packing_of(source: Checkpoint, configs: Configs, layout: Layout) -> Packing:
    """Chooses layers as quantize_ does, and raises for what the layout cannot hold. Reads no weights."""
    model, in_model = model_without_data(source)
    quantize_(model, configs)
    tensors, ties = without_ties(model.state_dict(keep_vars=True), allow_meta=True)
    tensors = layout.unpacking(model, tensors, "meta")

    plan = {}
    for name, (model_name, is_reshaped) in in_model.items():
        if not is_reshaped and isinstance(like := tensors.get(ties.get(model_name, model_name)), MXTensor):
            plan[name] = like
    planned = {id(like) for like in plan.values()}
    named = {found.name for found in in_model.values()}
    for model_name, pieces in _pieces_of_experts(model, source, tensors, in_model).items():
        plan |= pieces
        # A tensor that transformers splits, as into Inkling's gate_proj and up_proj, goes by the first name alone.
        module = model_name.rpartition(".")[0]
        split_off = [name for name in tensors.keys() - named if name.rpartition(".")[0] == module]
        planned |= {id(tensors[name]) for name in (model_name, *split_off)}
    left_dense = []
    for layer in layers_of(model):
        if isinstance(like := tensors.get(layer.full_name), MXTensor) and id(like) not in planned:
            warnings.warn(f"{layer.name} stays dense: the checkpoint stores it in another shape", stacklevel=2)
            tensors[layer.full_name] = like.dequantize()
            left_dense.append(layer.name)
    if not plan:
        raise ValueError(f"no layer of {source.path} is left to quantize")
    # The source may have tensors that the model does not, such as a head for drafting tokens.
    stored = {name: torch.empty(source.shape(name), device="meta") for name in source.names} | plan
    arrange = arrangement(model, layout)
    quantization = layout.quantization_config(Export(model, tensors, arrange(stored), ties))
    in_source = functools.partial(_in_source, model, source, in_model)
    return Packing(plan, in_model, arrange, quantization, in_source, left_dense)


def left_dense(source: Checkpoint, configs: Configs, layout: Layout) -> list[str]:
    """Without the warnings that writing the checkpoint gives."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return packing_of(source, configs, layout).left_dense


def _in_source(model: Any, source: Checkpoint, in_model: dict[str, InModel], state: Tensors) -> Tensors:
    found = {name: state[each.name] for name, each in in_model.items() if each.name in state and not each.is_reshaped}
    names = {layer.full_name for layer in layers_of(model) if layer.is_experts and layer.kind.inputs}
    stacks: Tensors = {name: t for name, t in state.items() if name in names}
    for pieces in _pieces_of_experts(model, source, stacks, in_model).values():
        found |= pieces
    return found | _joined_vectors(model, source, in_model, state)


def _joined_vectors(model: Any, source: Checkpoint, in_model: dict[str, InModel], state: Tensors) -> Tensors:
    """The source's vectors that transformers splits, as a bias of q, k and v, with the pieces that `state` has."""
    names = [name for name in source.names if in_model[name].is_reshaped and len(source.shape(name)) == 1]
    if not names or not any(t.ndim == 1 for t in state.values()):
        return {}
    # NaN marks what was not tuned.
    vectors = {name: torch.full(t.shape, torch.nan) for name, t in model.state_dict().items() if t.ndim == 1}
    saved = revert_weight_conversion(model, vectors | {name: state[name].float() for name in vectors.keys() & state})
    joined = {each.name: saved[name] for name, each in model_names(model, list(saved)).items()}
    tuned = {name: t for name in names if (t := joined.get(in_model[name].name)) is not None}
    return {name: t.where(~t.isnan(), source.read(name)) for name, t in tuned.items() if t.shape == source.shape(name)}


def quantize_checkpoint(
    source: Checkpoint, out: Path, configs: Configs, layout: Layout, calibrate: Callable[[], Tensors] = dict
) -> tuple[Counter[str], int]:
    """Gives how many weights were packed in each format, and the bytes written.

    `calibrate` gives packed weights and tuned vectors by their names in the model. It is slow, so it is called once all
    else is in order.
    """
    companions = companions_apart_from(source, out)
    plan, in_model, arrange, quantization, in_source, _ = packing_of(source, configs, layout)
    calibrated = functools.cache(lambda: in_source(calibrate()))

    sharing = _sharing_a_tensor_scale(plan, in_model)

    @functools.cache
    def shared_scale(names: tuple[str, ...]) -> torch.Tensor:
        """These are read twice, so that only one is held at a time."""
        scales = (_own_tensor_scale(_checked(name, source.read(name)), plan[name]) for name in names)
        return functools.reduce(torch.maximum, scales)

    def convert(name: str, t: torch.Tensor) -> torch.Tensor:
        if name not in plan:
            return calibrated().get(name, t).to(t.dtype) if t.ndim == 1 else t
        _checked(name, t)
        if (packed := calibrated().get(name)) is not None:
            return packed.to(t.dtype)
        return cast_like(plan[name], t, shared_scale(sharing[name]) if name in sharing else None)

    config = source.config | {"quantization_config": quantization}
    size = rewrite(source, companions, out, layout, config, lambda n, t: arrange({n: convert(n, t)}), "quantizing")
    return Counter(like.format.value for like in plan.values()), size


def _checked(name: str, t: torch.Tensor) -> torch.Tensor:
    if t.dtype not in DENSE_DTYPES:
        raise ValueError(
            f"{name} is {t.dtype}; leave it out with --skip, or if the whole model is, load that with "
            "dtype=torch.bfloat16 and an MXQuantizationConfig, and save it"
        )
    if not is_finite(t):
        raise ValueError(f"{name} holds NaN or Inf; leave it out with --skip")
    return t


def _sharing_a_tensor_scale(plan: dict[str, MXTensor], in_model: dict[str, InModel]) -> dict[str, tuple[str, ...]]:
    """For each of the checkpoint's tensors that quantize_ would give one tensor scale with others, all of them."""
    having = {name: in_model[name] for name, like in plan.items() if like.format.has_tensor_scale}
    whole = {found.name: name for name, found in having.items() if not found.is_reshaped}
    pieces = defaultdict(list)
    for name, found in having.items():
        if found.is_reshaped:
            # The numbers in its name are those of its layer and, unless it is a stack itself, of its expert.
            pieces[found.name, tuple(filter(str.isdecimal, name.split(".")))].append(name)
    groups = [[whole[name] for name in names] for names in joined_by_engines(whole)] + list(pieces.values())
    return {name: tuple(group) for group in groups if len(group) > 1 for name in group}


def _own_tensor_scale(t: torch.Tensor, like: MXTensor) -> torch.Tensor:
    of_matrix = functools.partial(tensor_scale_of, axis=like.axis - like.ndim, hadamard=like.hadamard)
    return torch.stack([of_matrix(matrix) for matrix in t]).view(-1, 1, 1) if t.ndim == 3 else of_matrix(t)


def _pieces_of_experts(
    model: Any, source: Checkpoint, tensors: dict[str, torch.Tensor], in_model: dict[str, InModel]
) -> dict[str, dict[str, MXTensor]]:
    """For each packed stack that the checkpoint splits or transposes, what its tensors there are to be like.

    Splitting the packed stack as transformers would to save it shows where each piece has its blocks. A stack is left
    out unless every piece keeps them whole, since only then does it load packed.
    """
    stacks = {layer.full_name for layer in layers_of(model) if layer.is_experts}
    stacks = {name for name in stacks if isinstance(tensors.get(name), MXTensor)}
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
