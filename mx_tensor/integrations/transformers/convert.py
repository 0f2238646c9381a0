"""A packed checkpoint in another layout, or as plain tensors, without ever holding the model."""

import contextlib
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
from .names import PIECE, arrangement
from .rewriting import companions_apart_from, empty_model, model_without_data, rewrite
from .stacking import sources_for


def convert_checkpoint(source: Checkpoint, out: Path, layout: Layout) -> int:
    """Carries the packed bytes over as they are, and what is read as dense in float32. Gives the bytes written."""
    companions = companions_apart_from(source, out)
    if not source.packed:
        raise ValueError(f"{source.path} has no packed weights; to make some, use quantize")
    model, in_model = model_without_data(source)
    sources_for(model, source)  # Experts are carried over one by one, but only if they can be joined later.
    tensors, ties = without_ties(model.state_dict(keep_vars=True), allow_meta=True)
    stored: Tensors = {name: torch.empty(source.shape(first), device="meta") for name, first in source.sources.items()}
    for name, first in source.sources.items():
        if (packed := source.packed.get(first)) is not None:
            stored[name] = like = _without_blocks(source, packed)
            model_name = ties.get(in_model[name].name, in_model[name].name)
            if model_name in tensors and not isinstance(whole := tensors[model_name], MXTensor):
                tensors[model_name] = _joined(like, whole) if in_model[name].is_reshaped else like
    arrange = arrangement(model, layout)
    quantization = layout.quantization_config(Export(model, tensors, arrange(stored), ties))
    config = source.dense_config() | {"quantization_config": quantization}
    return rewrite(
        source, companions, out, layout, config, lambda n, t: arrange({n: t}), "converting", decoded_as=torch.float32
    )


def _without_blocks(source: Checkpoint, packed: Packed) -> MXTensor:
    """Its tensor scales are read: they are small, and whether a layout can hold it may depend on their values."""
    blocks = (torch.empty(*packed.other_axes, n, dtype=torch.uint8, device="meta") for n in packed.lengths)
    floats = packed.tensor_scales(*map(source.shards.read, packed.parts[2:]))
    parts = [block.movedim(-1, packed.spec.axis) for block in blocks]
    parts += [compact(part).clone().expand(part.shape) for part in floats]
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

    model = None
    if source.path.is_dir() and any(map(PIECE.fullmatch, source.names)):
        # The model need not be one of transformers', which refuses a config with errors of every type.
        with contextlib.suppress(Exception):
            model = empty_model(source)
    sources = None if model is None else sources_for(model, source)
    written = rewrite(source, companions, out, NATIVE, source.dense_config(), convert, "dequantizing", sources)
    if packed := [str(name) for name in companions.carried if are_ours([source.path / name])]:
        warnings.warn(f"copied {listed(packed)} still packed; dequantize each such file on its own", stacklevel=2)
    return written
