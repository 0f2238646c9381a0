"""A packed checkpoint in another layout, or as plain tensors, without ever holding the model."""

import warnings
from pathlib import Path

import torch

from ...checkpoint.layouts import NATIVE
from ...checkpoint.layouts.layout import Export, Layout, Packed, Tensors
from ...checkpoint.modules import without_ties
from ...checkpoint.reading import Checkpoint
from ...common.messages import listed
from ...numerics.tensor_scale import compact
from ...tensor.convert import cast
from ...tensor.core import MXTensor
from .loading import are_ours
from .names import arrangement
from .rewriting import companions_apart_from, model_without_data, rewrite


def convert_checkpoint(source: Checkpoint, out: Path, layout: Layout) -> int:
    """Carries the packed bytes over as they are. Gives the bytes written."""
    companions = companions_apart_from(source, out)
    if not source.packed:
        raise ValueError(f"{source.path} has no packed weights; to make some, use quantize")
    model, in_model = model_without_data(source)
    tensors, ties = without_ties(model.state_dict(keep_vars=True), allow_meta=True)
    stored: Tensors = {name: torch.empty(source.shape(first), device="meta") for name, first in source.sources.items()}
    for name, first in source.sources.items():
        if (packed := source.packed.get(first)) is not None:
            stored[name] = like = _without_blocks(packed, _tensor_scales(source, packed))
            model_name = ties.get(in_model[name].name, in_model[name].name)
            if model_name in tensors and not isinstance(whole := tensors[model_name], MXTensor):
                tensors[model_name] = _joined(like, whole) if in_model[name].is_reshaped else like
    arrange = arrangement(model, layout)
    quantization = layout.quantization_config(Export(model, tensors, arrange(stored), ties))
    config = source.dense_config() | {"quantization_config": quantization}
    return rewrite(source, companions, out, layout, config, lambda name, t: arrange({name: t}), "converting")


def _tensor_scales(source: Checkpoint, packed: Packed) -> list[torch.Tensor]:
    """They are small, and whether a layout can hold a weight may depend on their values."""
    if not packed.parts[2:]:
        return []
    shape = tuple(0 if axis == packed.spec.axis else size for axis, size in enumerate(packed.shape))
    nothing, stored = torch.empty(0, dtype=torch.uint8), map(source.shards.read, packed.parts[2:])
    no_columns = packed._replace(shape=shape, arrange_scale=None).assemble(nothing, nothing, *stored)
    return [compact(part).clone().expand(part.shape) for part in no_columns._parts.floats]


def _without_blocks(packed: Packed, tensor_scales: list[torch.Tensor]) -> MXTensor:
    blocks = (torch.empty(*packed.other_axes, n, dtype=torch.uint8, device="meta") for n in packed.lengths)
    parts = [*(part.movedim(-1, packed.spec.axis) for part in blocks), *tensor_scales]
    return MXTensor(parts, packed.spec, packed.dtype, packed.shape)


def _joined(piece: MXTensor, whole: torch.Tensor) -> MXTensor:
    """The model's tensor, which transformers makes from `piece` and others, packed as they are."""
    return cast(whole, piece._spec._replace(axis=max(piece.axis + whole.ndim - piece.ndim, 0)))


def dequantize_checkpoint(source: Checkpoint, out: Path) -> int:
    """Gives the bytes written."""
    companions = companions_apart_from(source, out)
    if not source.packed:
        raise ValueError(f"{source.path} has no packed weights")

    def convert(name: str, t: torch.Tensor) -> Tensors:
        return {name: t.dequantize() if isinstance(t, MXTensor) else t}

    written = rewrite(source, companions, out, NATIVE, source.dense_config(), convert, "dequantizing")
    if packed := [str(name) for name in companions.carried if are_ours([source.path / name])]:
        warnings.warn(f"copied {listed(packed)} still packed; dequantize each such file on its own", stacklevel=2)
    return written
